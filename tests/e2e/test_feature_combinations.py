"""Combinations of features that other files test individually."""

import json
import re
import signal

import pytest

from stack.commands import list_dead_letters
from test_catch_up import start_catch_up

COLUMNS = "id bigint PRIMARY KEY, aggregate_type text, aggregate_id text, payload jsonb"

CREATE_EMIT_FUNCTION = """
CREATE FUNCTION emit(i bigint, t text DEFAULT 'order') RETURNS pg_lsn LANGUAGE sql AS $$
    SELECT pg_logical_emit_message(true, 'outbox', json_build_object(
        'id', i, 'aggregate_type', t, 'aggregate_id', 'k', 'payload', i)::text)
$$"""


def get_contents(records):
    return [(r.partition, r.key, r.value, r.headers) for r in records]


def list_dead_letter_ids(outbox):
    return [int(entry["id"]) for entry in list_dead_letters(outbox)]


def test_all_delivery_features_work_together_across_two_takeovers(empty_outbox):
    """Exactly-once, dead letters, cleanup, messages, two tables, new topics and standbys."""
    outbox = empty_outbox.set_exactly_once()
    outbox.db.run_sql(
        f"CREATE TABLE a ({COLUMNS}); CREATE TABLE b ({COLUMNS}); {CREATE_EMIT_FUNCTION}"
    )
    outbox.env |= {
        "WALPOST_TABLE": "a,b",
        "WALPOST_MESSAGES": "outbox",
        "WALPOST_AFTER_PUBLISH": "delete",
        "WALPOST_DEAD_LETTER_TOPIC": f"{outbox.name}-dead-letters",
        "WALPOST_CREATE_TOPICS": "true",
        "WALPOST_PARTITIONS": "2",
        "WALPOST_INIT": "true",
    }
    valid_ids, invalid_ids = [], []

    def commit_events():
        n = len(valid_ids) + len(invalid_ids)
        outbox.db.run_sql(f"""
            INSERT INTO a VALUES ({n}, 'order', 'k', '1'), ({n + 1}, 'no good', 'k', '1');
            SELECT emit({n + 2}), emit({n + 3}, 'no good');
            INSERT INTO b VALUES ({n + 4}, 'order', 'k', '1')""")
        valid_ids.extend([n, n + 2, n + 4])
        invalid_ids.extend([n + 1, n + 3])

    relay = outbox.start().wait_state("streaming")
    for stop_signal in (signal.SIGKILL, signal.SIGTERM):
        standby = outbox.start().wait_state("standby")
        commit_events()
        outbox.read(len(valid_ids))
        for _ in range(5):
            commit_events()
        relay.signal(stop_signal)
        commit_events()
        relay = standby.wait_state("streaming")
    outbox.wait_confirmed()

    assert outbox.read_ids() == valid_ids
    assert list_dead_letter_ids(outbox) == invalid_ids
    assert len(outbox.kafka.read(f"{outbox.name}-dead-letters")) == len(invalid_ids)
    assert not outbox.db.run_sql("TABLE a UNION ALL TABLE b")
    assert len(outbox.kafka.fetch_metadata().topics[outbox.get_topic()].partitions) == 2

    outbox.call("dead-letters", "requeue", "--topic", outbox.get_topic())
    assert outbox.read_ids() == valid_ids + invalid_ids
    assert list_dead_letter_ids(outbox) == []
    assert relay.stop() == 0


FORMAT_FLAGS = {
    "converters": "--key-converter json-schema --value-converter json-schema --tombstones",
    "envelope": "--value-converter json --expand-json --envelope at=at --headers-column extra",
    "protobuf": "--format protobuf --header at=at --partitioner fnv1a",
    "cloudevents": "--format cloudevents --timestamp at --partition-column part",
}


def parse_tail_line(line):
    def decode_bytes(text):
        if isinstance(text, dict):
            return bytes.fromhex(text["hex"])
        return text if text is None else text.encode()

    return (
        decode_bytes(line["key"]),
        decode_bytes(line["value"]),
        [(k, decode_bytes(v)) for k, v in line["headers"]],
    )


def strip_commit_fields(record, record_format):
    """A row in a table has no position or commit time."""
    partition, key, value, headers = record
    if record_format == "protobuf":
        # Fields 8 and 9: a varint, and a message after its length.
        match = re.search(rb"application/json(\x40[\x80-\xff]*[\0-\x7f]\x4a(.))", value, re.DOTALL)
        value = value[: match.start(1)] + value[match.end(1) + ord(match[2]) :]
    return partition, key, value, [header for header in headers if header[0] != "ce_time"]


@pytest.mark.parametrize("record_format", FORMAT_FLAGS)
def test_every_command_produces_the_same_records_as_run(empty_outbox, record_format):
    outbox = empty_outbox.create("""
        CREATE TYPE kind AS ENUM ('Placed', 'Paid');
        CREATE DOMAIN moment AS timestamptz(3);
        CREATE TABLE outbox (
            id bigserial, aggregate_type text DEFAULT 'order', aggregate_id kind NOT NULL
            DEFAULT 'Paid', event_type kind DEFAULT 'Placed', payload json, at moment DEFAULT now(),
            extra jsonb, part int DEFAULT 1, nowhere text)""")
    outbox.db.run_sql("""INSERT INTO outbox (payload, extra)
        VALUES ('{"total": 1.50, "note": "é"}', '{"tenant": "acme"}'), (NULL, NULL)""")
    outbox.env["WALPOST_DEAD_LETTER_TOPIC"] = f"{outbox.name}-dead-letters"
    outbox.kafka.create_topics(outbox.get_topic())
    copy = f"{outbox.name}_copy"
    outbox.db.run_sql("SELECT pg_copy_logical_replication_slot(%s, %s)", [outbox.name, copy])
    flags = FORMAT_FLAGS[record_format].split()

    def run_and_read(*command):
        before = len(outbox.read())
        outbox.call(*command, *flags)
        return get_contents(outbox.read()[before:])

    lines = outbox.call("tail", "--until-caught-up", *flags).output.splitlines()
    streamed = run_and_read("run", "--until-caught-up")
    assert len(streamed) == 2
    assert [parse_tail_line(json.loads(line)) for line in lines] == [
        record[1:] for record in streamed
    ]

    copy_flags = ["--slot", copy, "--publication", outbox.name]
    outbox.call("run", "--until-caught-up", *copy_flags, "--topic", "{nowhere}")
    assert run_and_read("dead-letters", "requeue", *copy_flags) == streamed

    replayed = run_and_read("replay")
    assert (
        run_and_read("init", "--slot", f"{outbox.name}_new", "--existing-rows", "send") == replayed
    )
    assert replayed == [strip_commit_fields(record, record_format) for record in streamed]


def write_mixed_backlog(outbox, commit_count):
    """Each commit has a row that is sent, a message, and rows that the filter excludes."""
    outbox.db.run_sql(f"""DO $$ BEGIN
        SET synchronous_commit = off;
        FOR i IN 1 .. {commit_count} LOOP
            PERFORM insert_event(nextval('event_ids')), emit(nextval('event_ids'));
            PERFORM insert_event(nextval('event_ids'), 'private'),
                    insert_event(nextval('event_ids'), 'private');
            PERFORM pg_logical_emit_message(true, 'another', 'x');
            INSERT INTO unrelated SELECT 'x' FROM generate_series(1, 100);
            COMMIT;
        END LOOP; END $$""")
    outbox.db.run_sql("SET synchronous_commit = local; INSERT INTO unrelated VALUES ('flushed')")


def test_a_bulk_read_applies_the_row_filter_and_the_message_prefix(new_postgres, new_outbox):
    outbox = new_outbox(new_postgres(at_least=15)).set_exactly_once()
    row_filter = "aggregate_type <> 'private'"
    outbox.db.run_sql(
        f"ALTER PUBLICATION {outbox.name} SET TABLE outbox WHERE ({row_filter});"
        f" {CREATE_EMIT_FUNCTION}"
    )
    flags = ["--row-filter", row_filter, "--messages", "outbox", "--after-publish", "delete"]
    start_catch_up(outbox, *flags, write=write_mixed_backlog)
    outbox.wait_confirmed()
    first, last = outbox.db.run_sql("SELECT start_value, last_value FROM pg_sequences")[0]
    assert outbox.read_ids() == [n for n in range(first, last + 1) if (n - first) % 4 < 2]
    assert outbox.db.run_sql("SELECT DISTINCT aggregate_type FROM outbox") == [("private",)]


def test_run_init_waits_for_postgres_backfills_and_streams_exactly_once(empty_outbox):
    outbox = empty_outbox.set_exactly_once()
    outbox.db.run_sql(f"CREATE TABLE outbox ({COLUMNS}, sent timestamptz)")
    insert = "INSERT INTO outbox VALUES (%s, 'order', 'k')"
    outbox.db.run_sql(insert, [1])
    flags = ["--init", "--existing-rows=send", "--order-by=id", "--after-publish=mark:sent"]
    outbox.db.server.stop()
    relay = outbox.start(*flags, ready=False)
    relay.wait_for_log("could not connect")
    assert relay.get("/healthz")[0] == 200
    assert relay.get("/readyz") == (503, "init has not finished\n")
    assert relay.is_in_state("connecting")
    outbox.db.server.start()
    relay.wait_ready()
    outbox.db.run_sql(insert, [2])
    outbox.wait_confirmed()
    relay.kill()
    outbox.db.run_sql(insert, [3])
    outbox.drain(*flags)
    assert outbox.read_ids() == [1, 2, 3]
    assert not outbox.db.run_sql("SELECT FROM outbox WHERE sent IS NULL")


def test_the_hint_recovers_an_exactly_once_relay_from_a_lost_slot(outbox):
    outbox.set_exactly_once().insert_event(1)
    outbox.drain()
    outbox.insert_event(2)
    outbox.drop_slot()
    hint = outbox.call("run", code=66).log
    outbox.call("init", "--new-slot", "--existing-rows=send", "--where=id > 1", "--order-by=id")
    outbox.insert_event(3)
    outbox.call("run", "--retire-checkpoint")
    outbox.drain()
    assert outbox.read_ids() == [1, 2, 3]
    assert hint.index("init --new-slot") < hint.index("run --retire-checkpoint")


def test_events_of_a_table_added_before_the_relay_restarts_are_delivered(
    empty_outbox, exactly_once
):
    outbox = empty_outbox.set_exactly_once(exactly_once)
    outbox.db.run_sql(f"CREATE TABLE a ({COLUMNS}); CREATE TABLE b ({COLUMNS})")
    old = outbox.start("--init", "--table=a")
    outbox.call("init", "--table=a,b")
    outbox.db.run_sql("INSERT INTO b VALUES (1, 'order', 'k')")
    assert old.wait() == 78
    assert "also carries table public.b" in old.log
    outbox.call("run", "--table=none", "--messages=outbox", code=78)
    outbox.drain("--table=a,b")
    assert outbox.read_ids() == [1]

    hint = outbox.call("check", "--table=a", code=78).log
    outbox.db.run_sql(re.search("ALTER PUBLICATION .*;", hint)[0])
    outbox.drain("--table=a")
