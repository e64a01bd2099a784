"""Bad events: which are dead-lettered, and how they are listed, requeued and discarded."""

import json
import random

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import ConfigResource

from stack import ROOT, assert_remains_true, wait_until
from stack.commands import list_dead_letters

MODES = pytest.mark.parametrize("exactly_once", [False, True], ids=["default", "exactly-once"])

TABLE = "CREATE TABLE outbox (id bigint, aggregate_type text, aggregate_id text, payload bytea)"


@pytest.fixture
def outbox(empty_outbox, name):
    empty_outbox.dead_letter_topic = f"{name}-dead-letters"
    empty_outbox.env["WALPOST_DEAD_LETTER_TOPIC"] = empty_outbox.dead_letter_topic
    empty_outbox.env["WALPOST_CHECKPOINT_TOPIC"] = f"{name}-checkpoints"
    return empty_outbox.create(TABLE)


def get_mode_flags(exactly_once):
    return ["--exactly-once"] if exactly_once else []


def generate_random_bytes(size):
    return random.Random(size).randbytes(size)


def commit_events(outbox, *events):
    """Commit (id, aggregate type, payload) tuples with one key in one transaction."""
    ids, types, payloads = map(list, zip(*events, strict=True))
    outbox.db.run_sql(
        "INSERT INTO outbox SELECT i, t, 'k', p"
        " FROM unnest(%s::bigint[], %s::text[], %s::bytea[]) AS e(i, t, p)",
        [ids, types, payloads],
    )
    return outbox.db.get_lsn()


def get_ids(records):
    return [int(item["id"] if isinstance(item, dict) else item.id) for item in records]


def get_unique_ids(records):
    return list(dict.fromkeys(get_ids(records)))


def read_live_keys(outbox):
    latest_values = {
        record.key: record.value for record in outbox.kafka.read(outbox.dead_letter_topic)
    }
    return [key for key, value in latest_values.items() if value is not None]


def fetch_topic_config(kafka, topic):
    (future,) = kafka.admin.describe_configs([ConfigResource("topic", topic)]).values()
    return {name: entry.value for name, entry in future.result().items()}


def set_max_message_bytes(kafka, topic, size, **extra_config):
    expected = {"max.message.bytes": str(size), **extra_config}
    (future,) = kafka.admin.alter_configs([ConfigResource("topic", topic, expected)]).values()
    future.result()
    wait_until(lambda: fetch_topic_config(kafka, topic)["max.message.bytes"] == str(size))


def produce_records(outbox, *records):
    """Produce (key, value) pairs to the dead-letter topic."""
    producer = Producer({"bootstrap.servers": outbox.kafka.bootstrap, "max.in.flight": 1})
    for key, value in records:
        producer.produce(outbox.dead_letter_topic, value, key, partition=0)
    assert producer.flush(60) == 0


@MODES
def test_a_bad_event_is_dead_lettered_intact_and_requeued_with_new_flags(outbox, exactly_once):
    secret = b"\x00\xffconfidential"
    commit_events(
        outbox, (1, "order", b"a"), (2, "not legal", secret), (3, None, None), (4, "order", b"")
    )
    outbox.db.run_sql("DELETE FROM outbox")
    assert get_ids(outbox.drain(*get_mode_flags(exactly_once))) == [1, 4]
    assert fetch_topic_config(outbox.kafka, outbox.dead_letter_topic)["cleanup.policy"] == "compact"

    dead_letters = list_dead_letters(outbox)
    assert get_ids(dead_letters) == [2, 3]
    assert dead_letters[0]["table"] == "public.outbox"
    assert dead_letters[0]["position"].endswith(":2")
    records = outbox.kafka.read(outbox.dead_letter_topic)
    assert [r.get_header("reason").decode() for r in records] == [
        item["reason"] for item in dead_letters
    ]
    assert "event 2 in public.outbox" in outbox.call("dead-letters", "list").output

    requeue_command = ["dead-letters", "requeue", "--topic", outbox.get_topic("requeued")]
    assert outbox.call(*requeue_command).output == "requeued 2, still bad 0\n"
    assert outbox.call(*requeue_command).output == "requeued 0, still bad 0\n"
    requeued = outbox.kafka.read(outbox.get_topic("requeued"))
    assert [(r.id, r.key, r.value) for r in requeued] == [("2", b"k", secret), ("3", b"k", None)]
    assert outbox.call("dead-letters", "list").output == "no dead letters\n"
    for relay in outbox.relays:
        assert "confidential" not in relay.log + relay.output
        assert secret.hex() not in relay.log + relay.output


@MODES
def test_only_the_oversized_events_of_a_batch_are_dead_lettered(outbox, exactly_once):
    outbox.kafka.create_topics(outbox.get_topic(), config={"max.message.bytes": 20_000})
    sizes = dict.fromkeys(range(1, 42), 100) | {21: 50_000}
    commit_events(outbox, *[(i, "order", generate_random_bytes(size)) for i, size in sizes.items()])
    commit_events(outbox, *[(i, "order", generate_random_bytes(1000)) for i in range(100, 2100)])
    commit_events(
        outbox, (5000, "order", generate_random_bytes(2_000_000)), (5001, "order", b"last")
    )

    records = outbox.drain(*get_mode_flags(exactly_once))
    expected_ids = [*range(1, 21), *range(22, 42), *range(100, 2100), 5001]
    assert (get_ids(records) if exactly_once else get_unique_ids(records)) == expected_ids
    assert get_ids(list_dead_letters(outbox)) == [21, 5000]
    assert len(read_live_keys(outbox)) > 4

    set_max_message_bytes(outbox.kafka, outbox.get_topic(), 100_000)
    partial_requeue = outbox.call("dead-letters", "requeue", code=65)
    assert partial_requeue.output == "requeued 1, still bad 1\n"
    assert "too large" in partial_requeue.log
    assert get_ids(list_dead_letters(outbox)) == [5000]

    set_max_message_bytes(outbox.kafka, outbox.get_topic(), 3_000_000)
    outbox.call("dead-letters", "requeue", "5000")
    values = {record.id: record.value for record in outbox.read()}
    assert values["21"] == generate_random_bytes(50_000)
    assert values["5000"] == generate_random_bytes(2_000_000)
    assert read_live_keys(outbox) == []


@MODES
def test_an_oversized_event_blocks_the_slot_without_a_dead_letter_topic(outbox, exactly_once):
    del outbox.env["WALPOST_DEAD_LETTER_TOPIC"]
    outbox.kafka.create_topics(outbox.get_topic(), config={"max.message.bytes": 20_000})
    commit_events(outbox, (1, "order", b"a"))
    lsn = commit_events(outbox, (2, "order", generate_random_bytes(50_000)), (3, "order", b"c"))
    assert 'event "2"' in outbox.call("run", *get_mode_flags(exactly_once), code=65).log
    assert get_unique_ids(outbox.read()) == [1]
    assert outbox.get_slot().confirmed < lsn


def test_an_event_that_fits_its_topic_is_sent_however_large(outbox):
    outbox.kafka.create_topics(outbox.get_topic(), config={"max.message.bytes": 8_000_000})
    commit_events(outbox, (1, "order", generate_random_bytes(6_000_000)))
    assert [record.value for record in outbox.drain()] == [generate_random_bytes(6_000_000)]
    assert list_dead_letters(outbox) == []


def test_a_failed_requeue_does_not_block_other_dead_letters(outbox):
    outbox.kafka.create_topics(outbox.get_topic(), config={"max.message.bytes": 20_000})
    events = [
        (1, "order", generate_random_bytes(90_000)),
        (2, "a b", b""),
        (3, "order", generate_random_bytes(30_000)),
    ]
    commit_events(
        outbox,
        *events,
        (4, "order", generate_random_bytes(91_000)),
        (5, "order", generate_random_bytes(31_000)),
    )
    outbox.drain()
    set_max_message_bytes(outbox.kafka, outbox.get_topic(), 50_000)
    assert outbox.call("dead-letters", "requeue", code=65).output == "requeued 2, still bad 3\n"
    assert get_unique_ids(outbox.read()) == [3, 5]
    assert get_ids(list_dead_letters(outbox)) == [1, 2, 4]

    outbox.call("dead-letters", "discard", code=64)
    assert outbox.call("dead-letters", "discard", "2", "4").output == "discarded 2\n"
    assert get_ids(list_dead_letters(outbox)) == [1]


def test_the_slot_waits_for_the_dead_letter(outbox):
    outbox.start(proxied=True)
    outbox.wait_confirmed(commit_events(outbox, (1, "a b", b"")))
    outbox.kafka.drop_traffic()
    lsn = commit_events(outbox, (2, "a b", b""))
    assert_remains_true(lambda: outbox.get_slot().confirmed < lsn, 1.5)
    outbox.kafka.restore()
    outbox.wait_confirmed(lsn)
    assert get_ids(list_dead_letters(outbox)) == [1, 2]


def test_a_dead_letter_is_kept_until_its_event_is_acknowledged(outbox):
    commit_events(outbox, (1, "a b", b"x"))
    outbox.drain()
    requeued = outbox.get_topic("requeued")
    flags = ["--topic", requeued, "-X", "allow.auto.create.topics=false"]
    requeue = outbox.spawn("dead-letters", "requeue", *flags)
    requeue.wait_for_log("does not exist")
    assert get_ids(list_dead_letters(outbox)) == [1]
    outbox.kafka.create_topics(requeued)
    assert requeue.wait() == 0
    assert get_ids(outbox.read()) == [1]
    assert list_dead_letters(outbox) == []


def test_attempts_with_different_chunk_sizes_form_one_dead_letter(outbox):
    compact = {"cleanup.policy": "compact"}
    outbox.kafka.create_topics(
        outbox.dead_letter_topic, config={**compact, "max.message.bytes": 3000}
    )
    commit_events(outbox, (1, "a b", generate_random_bytes(20_000)))
    outbox.db.run_sql(
        f"SELECT pg_copy_logical_replication_slot('{outbox.name}', '{outbox.name}_c')"
    )
    outbox.drain()
    small_chunks = outbox.kafka.read(outbox.dead_letter_topic)

    # As after a crash before the confirmation: the event is resent, with another size limit.
    wait_until(lambda: outbox.get_slot().pid is None)
    outbox.db.run_sql(f"SELECT pg_drop_replication_slot('{outbox.name}')")
    outbox.db.run_sql(
        f"SELECT pg_copy_logical_replication_slot('{outbox.name}_c', '{outbox.name}')"
    )
    set_max_message_bytes(outbox.kafka, outbox.dead_letter_topic, 9000, **compact)
    outbox.drain()
    # A suspended relay resumes, and rewrites the first chunk of the first attempt.
    produce_records(outbox, (small_chunks[0].key, small_chunks[0].value))

    assert get_ids(list_dead_letters(outbox)) == [1]
    outbox.call("dead-letters", "requeue", "--topic", outbox.get_topic())
    assert [record.value for record in outbox.read()] == [generate_random_bytes(20_000)]
    assert read_live_keys(outbox) == []

    # The chunks may belong to a write in progress, so requeue keeps them...
    produce_records(outbox, *[(record.key, record.value) for record in small_chunks[:2]])
    assert "unfinished" in outbox.call("dead-letters", "requeue", code=65).log
    # ...unless one of them already has a tombstone.
    produce_records(outbox, (small_chunks[0].key, None))
    assert list_dead_letters(outbox) == []
    outbox.call("dead-letters", "requeue")
    assert read_live_keys(outbox) == []


def test_requeue_skips_the_dead_letters_of_other_slots(outbox, new_outbox):
    other = new_outbox()
    other.insert_event(7, "a b")
    other.drain("--dead-letter-topic", outbox.dead_letter_topic)
    commit_events(outbox, (7, "a b", b"mine"))
    outbox.drain()
    produce_records(outbox, (b"stray", b"not protobuf"))

    outbox.call("dead-letters", "requeue", "7", "--topic", outbox.get_topic())
    outbox.call("dead-letters", "requeue", "--topic", outbox.get_topic())
    assert [record.value for record in outbox.read()] == [b"mine"]
    other_slot_entry, unreadable_entry = list_dead_letters(outbox)
    assert other_slot_entry["origin"].endswith(other.name)
    assert (unreadable_entry["name"], unreadable_entry["readable"]) == ("stray", False)

    # The same slot name is not enough: it is `walpost` in most databases.
    other_database = outbox.call("dead-letters", "requeue", "--slot", other.name)
    assert other_database.output == "requeued 0, still bad 0\n"


def test_replaying_a_bad_row_twice_creates_one_dead_letter(outbox):
    commit_events(outbox, (1, "a b", b"x"), (2, "a b", b"x"))
    outbox.call("replay", "--where", "true", "--order-by", "id")
    outbox.call("replay", "--where", "true", "--order-by", "id")
    assert [(item["id"], item["position"]) for item in list_dead_letters(outbox)] == [
        ("1", None),
        ("2", None),
    ]
    outbox.call("dead-letters", "requeue", "--topic", outbox.get_topic())
    assert get_ids(outbox.read()) == [1, 2]


@pytest.mark.parametrize("policy", ["delete", "compact,delete"])
def test_a_dead_letter_topic_with_time_based_retention_is_rejected(outbox, policy):
    topic_config = {"cleanup.policy": policy, "retention.ms": "604800000"}
    outbox.kafka.create_topics(outbox.dead_letter_topic, config=topic_config)
    for command in ("run", "check"):
        result = outbox.call(command, code=78)
        assert "must be compacted and never expire" in result.log + result.output
        assert "--add-config cleanup.policy=compact" in result.log + result.output


def test_a_stored_dead_letter_can_be_requeued(outbox):
    """The fixture is what release 0.1.0 wrote. Add others beside it; never change it."""
    stored = json.loads((ROOT / "tests/e2e/stored/dead-letters-1.json").read_text())
    outbox.kafka.create_topics(outbox.dead_letter_topic, config={"cleanup.policy": "compact"})
    produce_records(outbox, *[(item["key"], bytes.fromhex(item["value"])) for item in stored])
    assert get_ids(list_dead_letters(outbox)) == [1, 2]
    outbox.call(
        "dead-letters",
        "requeue",
        list_dead_letters(outbox)[0]["origin"],
        "--topic",
        outbox.get_topic(),
    )
    assert [(r.id, r.key, r.value) for r in outbox.read()] == [
        ("1", b"k", b"\x00\xffsmall"),
        ("2", b"k", b"large" * 200),
    ]


def test_a_logical_message_is_listed_by_its_prefix(outbox):
    outbox.db.run_sql("SELECT pg_logical_emit_message(true, 'events', 'not JSON')")
    outbox.call("run", "--until-caught-up", "--messages=events")
    [dead_letter] = list_dead_letters(outbox)
    assert (dead_letter["id"], dead_letter["table"], dead_letter["prefix"]) == (
        None,
        None,
        "events",
    )
    heading = "event with no id in a logical message with prefix events, committed "
    assert outbox.call("dead-letters", "list").output.startswith(heading + dead_letter["committed"])
    log = outbox.call("dead-letters", "requeue", code=65).log
    assert "could not requeue dead letter" in log and ": the message's content" in log
