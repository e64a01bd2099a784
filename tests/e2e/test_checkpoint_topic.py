"""Finding one relay's checkpoint in a topic that others write to as well."""

import pytest
from confluent_kafka import Producer

from stack import assert_remains_true


@pytest.fixture
def outbox(outbox, name):
    outbox.checkpoint_topic = f"{name}-checkpoints"
    outbox.env["WALPOST_CHECKPOINT_TOPIC"] = outbox.checkpoint_topic
    outbox.env["WALPOST_EXACTLY_ONCE"] = "true"
    outbox.db.run_sql(f"SELECT pg_copy_logical_replication_slot('{name}', '{name}_start')")
    return outbox


def rewind_slot(outbox):
    """Simulate a Postgres crash. Only the checkpoint now prevents duplicates."""
    outbox.db.run_sql(f"SELECT pg_drop_replication_slot('{outbox.name}')")
    outbox.db.run_sql(
        f"SELECT pg_copy_logical_replication_slot('{outbox.name}_start', '{outbox.name}')"
    )


def begin_transaction(outbox, records):
    """Simulate another relay: return a producer with `records` in an open transaction."""
    producer = Producer(
        {"bootstrap.servers": outbox.kafka.bootstrap, "transactional.id": outbox.name}
    )
    producer.list_topics(outbox.checkpoint_topic, timeout=60)
    producer.init_transactions()
    producer.begin_transaction()
    for key, value in records:
        producer.produce(outbox.checkpoint_topic, value, key, partition=0)
    assert producer.flush(60) == 0
    return producer


def test_a_checkpoint_is_found_behind_many_others_and_an_aborted_tombstone(outbox):
    outbox.insert_event(1)
    outbox.drain()
    key = outbox.kafka.read(outbox.checkpoint_topic)[-1].key
    begin_transaction(outbox, [(key + b"2", b"theirs")] * 50_000).commit_transaction()
    begin_transaction(outbox, [(key, None)]).abort_transaction()
    rewind_slot(outbox)
    outbox.insert_event(2)
    assert [record.id for record in outbox.drain()] == ["1", "2"]


def test_run_waits_for_an_open_transaction_instead_of_using_a_stale_checkpoint(outbox):
    outbox.insert_event(1)
    relay = outbox.start()
    outbox.wait_confirmed()
    producer = begin_transaction(outbox, [(b"other", b"theirs")])
    outbox.wait_confirmed(outbox.insert_event(2))
    assert relay.stop() == 0
    rewind_slot(outbox)

    relay = outbox.start(ready=False)
    outbox.insert_event(3)
    assert_remains_true(lambda: not relay.is_ready(), 2)
    producer.commit_transaction()
    assert outbox.wait_complete().duplicates == 0


def test_check_neither_waits_for_an_open_transaction_nor_uses_a_stale_checkpoint(outbox):
    relay = outbox.start()
    outbox.wait_confirmed(outbox.insert_event(1))
    producer = begin_transaction(outbox, [(b"other", b"theirs")])
    outbox.wait_confirmed(outbox.insert_event(2))
    assert relay.stop() == 0
    line = outbox.call("check").wait_for_log("the checkpoint was not checked")
    assert "warning" in line and "a transaction is open" in line
    producer.commit_transaction()
    assert "not checked" not in outbox.call("check").log


def test_an_open_transaction_far_from_the_end_offset_is_reported(outbox):
    outbox.drain()
    producer = begin_transaction(outbox, [(b"other", b"theirs")] * 1000)
    relay = outbox.start(ready=False)
    relay.wait_for_log("a transaction is open")
    producer.abort_transaction()
    relay.wait_ready()


def test_an_unreadable_checkpoint_is_an_error(outbox):
    outbox.insert_event(1)
    outbox.drain()
    key = outbox.kafka.read(outbox.checkpoint_topic)[-1].key
    begin_transaction(outbox, [(key, b"\x08\x02")]).commit_transaction()
    for command in ("check", "run"):
        assert "it has format version 2" in outbox.call(command, code=78).log
