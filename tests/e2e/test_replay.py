"""Sending the rows that are in the table: `walpost replay` and `init --existing-rows send`."""

import os
import pty
import subprocess

import pytest

from stack import Writers, check_delivery, get_walpost_binary, wait_until
from stack.outbox import TABLE
from stack.relay import build_relay_environment

ORDER_BY_ID = ("--order-by", "id")
BACKFILL_COMMAND = ("init", "--existing-rows", "send", *ORDER_BY_ID)
EVENT_COLUMNS = "aggregate_type text DEFAULT 'order', aggregate_id text DEFAULT 'k', payload jsonb"


def get_contents(records):
    return [(r.topic, r.partition, r.key, r.value, r.headers) for r in records]


def drop_slot_and_publication(outbox):
    outbox.db.run_sql("SELECT pg_drop_replication_slot(%s)", [outbox.name])
    outbox.db.run_sql(f"DROP PUBLICATION {outbox.name}")
    return outbox


def list_slots(outbox):
    query = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
    return [row[0] for row in outbox.db.run_sql(query)]


def start_throttled(outbox, *args):
    """Return once Kafka has a record. The broker's proxy adds latency until kafka.restore()."""
    outbox.kafka.brokers[0].proxy.delay(0.1)
    command = outbox.spawn(*args, "--max-buffer", "64kB", proxied=True)
    outbox.read(1)
    return command


def test_a_slow_query_is_not_reported_as_a_kafka_stall(outbox):
    outbox.insert_events(600)
    outbox.db.run_sql("CREATE INDEX ON outbox (id)")
    outbox.db.run_sql(f"ALTER DATABASE {outbox.name} SET enable_sort = off")
    slow_predicate = "payload->>'n' <> '500' OR pg_sleep(7) IS NOT NULL"
    assert (
        "not acknowledged" not in outbox.call("replay", *ORDER_BY_ID, "--where", slow_predicate).log
    )
    outbox.wait_complete()


def test_replay_produces_the_same_records_as_run(empty_outbox):
    outbox = empty_outbox.create("""
        CREATE DOMAIN blob AS bytea;
        CREATE TABLE outbox (
            id bigserial, aggregate_type text, aggregate_id text, payload blob, gone int,
            at timestamptz, flag boolean, ratio float8, padded char(4))""")
    outbox.db.run_sql(rf"""
        ALTER TABLE outbox DROP gone;
        ALTER DATABASE {outbox.name} SET DateStyle = 'German';
        ALTER DATABASE {outbox.name} SET TimeZone = 'Asia/Tokyo';
        ALTER DATABASE {outbox.name} SET bytea_output = 'escape';
        INSERT INTO outbox VALUES
            (1, 'order', E'tab\t\n\r\\N é', '\x00095c0a', now(), true, 0.1, 'a'),
            (2, 'order', '\N', '', NULL, false, 'NaN', ''),
            (3, 'order', '', NULL, '2020-01-01', NULL, NULL, NULL),
            (4, 'order', '\.', convert_to(repeat('big', 100000), 'UTF8'), NULL, NULL, 1e9, '')""")
    outbox.kafka.create_topics(outbox.get_topic(), partitions=1)
    flags = [f"--header={column}={column}" for column in ("at", "flag", "ratio", "padded")]
    streamed = get_contents(outbox.drain(*flags))
    assert len(streamed) == 4
    confirmed = outbox.get_slot().confirmed
    assert "sent 4 rows" in outbox.call("replay", *flags).log
    assert get_contents(outbox.read()) == streamed * 2
    assert outbox.get_slot().confirmed == confirmed


def test_replay_applies_the_publications_row_filter_and_column_list(new_postgres, new_outbox):
    outbox = new_outbox(new_postgres(at_least=15))
    outbox.db.run_sql(f"""
        ALTER TABLE outbox ADD event_type text DEFAULT 'secret', ADD n serial;
        ALTER PUBLICATION {outbox.name}
            SET TABLE outbox (id, aggregate_type, aggregate_id, payload) WHERE (id <> 2);
        SELECT insert_event(3), insert_event(2), insert_event(1)""")
    assert '"event_type" of table "public.outbox" is not' in outbox.call("replay", code=78).log
    outbox.call("replay", "--type-column=none")
    assert [record.headers for record in outbox.read()] == [[("id", b"3")], [("id", b"1")]]


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ("n bigint GENERATED ALWAYS AS IDENTITY", '"n" (the table\'s sequence)'),
        (
            '"CreatedAt" timestamp DEFAULT clock_timestamp()',
            '"CreatedAt", "id" (the table\'s creation',
        ),
    ],
    ids=["sequence", "time"],
)
def test_the_default_order_uses_a_sequence_or_creation_time_column(
    outbox, columns, expected_message
):
    outbox.db.run_sql(f"ALTER TABLE outbox ADD {columns}")
    for number in (3, 1, 2):
        outbox.insert_event(number)
    outbox.db.run_sql("UPDATE outbox SET id = id WHERE id = 3")
    assert expected_message in outbox.call("replay").log
    assert [record.id for record in outbox.read()] == ["3", "1", "2"]


def test_where_and_order_by_choose_the_rows_even_with_no_slot(outbox):
    drop_slot_and_publication(outbox).db.run_sql(
        "SELECT insert_event(n) FROM generate_series(1, 5) n"
    )
    outbox.call("replay", "--where", "id = 1 OR id > 3 -- why", "--order-by", "id DESC -- why")
    assert [record.id for record in outbox.read()] == ["5", "4", "1"]
    assert "sent 0 rows" in outbox.call("replay", "--where", "false", *ORDER_BY_ID).log


@pytest.mark.parametrize(
    ("flags", "code", "expected_message"),
    [
        ([], 64, "Pass --order-by"),
        (["--order-by", "nothing"], 64, '"nothing" does not exist'),
        (["--where", "id =", *ORDER_BY_ID], 64, "syntax error"),
        (["--where", "insert_event(9) IS NOT NULL", *ORDER_BY_ID], 64, "read-only"),
        (["--where", "payload::text::int > 0", *ORDER_BY_ID], 64, "SQLSTATE 22P02"),
        (["--table", "absent", *ORDER_BY_ID], 78, "absent"),
        (["--payload-column", "body", "--dead-letter-topic", "dead", *ORDER_BY_ID], 78, "body"),
    ],
    ids=["no_order", "order", "syntax", "write", "value", "table", "column"],
)
def test_invalid_flags_are_reported_and_nothing_is_sent(outbox, flags, code, expected_message):
    outbox.insert_event(1)
    log = outbox.call("replay", *flags, code=code).log
    assert expected_message in log
    assert '{"n"' not in log
    assert outbox.read() == []
    assert outbox.db.query_value("SELECT count(*) FROM outbox") == 1


def test_row_security_is_an_error_without_bypassrls(outbox, name):
    outbox.db.run_sql(f"""
        SELECT insert_event(1), insert_event(2); CREATE ROLE {name} LOGIN REPLICATION;
        GRANT SELECT ON outbox TO {name};
        ALTER TABLE outbox ENABLE ROW LEVEL SECURITY; CREATE POLICY one ON outbox USING (id = 1)""")
    flags = ["--postgres", outbox.db.get_conninfo(user=name), *ORDER_BY_ID]
    assert "BYPASSRLS" in outbox.call("replay", *flags, code=78).log
    outbox.db.run_sql(f"ALTER ROLE {name} BYPASSRLS")
    outbox.call("replay", *flags)
    assert [record.id for record in outbox.read()] == ["1", "2"]


def test_a_killed_replay_has_cleaned_up_only_what_kafka_has(outbox):
    outbox.insert_events(20_000)
    committed = outbox.get_committed_events()
    flags = ("replay", *ORDER_BY_ID, "--after-publish", "delete")
    replay = start_throttled(outbox, *flags)
    wait_until(lambda: outbox.db.query_value("SELECT count(*) < 20000 FROM outbox"))
    replay.kill()
    assert outbox.get_committed_events()
    outbox.kafka.restore()
    outbox.call(*flags)
    assert outbox.get_committed_events() == []
    check_delivery(outbox.read(), committed).assert_complete()


@pytest.mark.parametrize(
    "command", [("replay", *ORDER_BY_ID), BACKFILL_COMMAND], ids=["replay", "backfill"]
)
def test_a_recovery_rescans_in_the_same_snapshot(outbox, command):
    """Kafka refuses one record, while Postgres is still in the middle of the table."""
    drop_slot_and_publication(outbox)
    dead_letter_topic = f"{outbox.name}_dead"
    outbox.kafka.create_topics(outbox.get_topic(), config={"max.message.bytes": 100_000})
    outbox.db.run_sql("""
        INSERT INTO outbox SELECT n, 'order', 'k' || n % 7, to_jsonb(repeat('x', 1000))
        FROM generate_series(1, 30000) n;
        UPDATE outbox SET payload = (
            SELECT jsonb_agg(gen_random_uuid()) FROM generate_series(1, 10000)) WHERE id = 500""")
    committed = [event for event in outbox.get_committed_events() if event.id != "500"]
    cancel_count = outbox.db.server.log.count("canceling statement due to user request")
    flags = [
        "-X",
        "compression.type=lz4",
        "--dead-letter-topic",
        dead_letter_topic,
        "--after-publish",
        "delete",
    ]
    outbox.call(*command, *flags)
    assert outbox.db.server.log.count("canceling statement due to user request") > cancel_count
    check_delivery(outbox.read(), committed).assert_complete()
    assert outbox.kafka.read(dead_letter_topic)
    assert outbox.get_committed_events() == []


def test_a_disconnect_during_the_scan_is_an_error(outbox):
    outbox.db.run_sql(
        "INSERT INTO outbox SELECT n, 'order', 'k', to_jsonb(repeat('x', 1000))"
        " FROM generate_series(1, 30000) n"
    )
    replay = start_throttled(outbox, "replay", *ORDER_BY_ID)
    outbox.db.run_sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE datname = current_database() AND query LIKE 'COPY%'"
    )
    outbox.kafka.restore()
    assert replay.wait() == 69


def test_memory_is_bounded(outbox, release):
    outbox.db.run_sql(
        "INSERT INTO outbox SELECT n, 'order', 'k' || n, to_jsonb(repeat('x', 20000))"
        " FROM generate_series(1, 10000) n"
    )
    replay = outbox.call("replay", *ORDER_BY_ID, "--max-buffer", "4MB", binary=release)
    assert "sent 10000 rows" in replay.log
    assert 0 < replay.get_peak_rss() < 60e6
    outbox.kafka.delete_topics(outbox.get_topic())


def test_a_terminal_shows_progress(outbox):
    outbox.insert_events(100)
    master_fd, terminal_fd = pty.openpty()
    with open(master_fd, "rb", buffering=0) as output:
        env = {**build_relay_environment(), **outbox.env}
        subprocess.run(
            [get_walpost_binary(), "replay", *ORDER_BY_ID], env=env, stderr=terminal_fd, check=True
        )
        assert b" of 100 rows (" in output.read(4096)
        os.close(terminal_fd)
    assert "\r" not in outbox.call("replay", *ORDER_BY_ID).log_file.read_bytes().decode()


@pytest.mark.parametrize("mode", [(), ("--exactly-once",)], ids=["plain", "exactly_once"])
def test_the_backfill_has_no_gap_or_overlap_under_writers(outbox, mode):
    drop_slot_and_publication(outbox).insert_events(2000)
    with Writers(outbox.db.get_conninfo(), rate=400) as writers:
        writers.wait_commits(20)
        outbox.call(*BACKFILL_COMMAND, *mode)
        writers.wait_commits(20)
    assert list_slots(outbox) == [outbox.name]
    outbox.drain(*mode)
    assert outbox.wait_complete().duplicates == 0


def test_a_killed_backfill_leaves_no_slot_and_is_run_again(outbox):
    drop_slot_and_publication(outbox).insert_events(20_000)
    with Writers(outbox.db.get_conninfo()) as writers:
        init = start_throttled(outbox, *BACKFILL_COMMAND)
        assert outbox.name not in list_slots(outbox)
        init.kill()
        wait_until(lambda: list_slots(outbox) == [], "the temporary slot to be dropped")
        outbox.kafka.restore()
        writers.wait_commits(10)
        outbox.call(*BACKFILL_COMMAND)
        writers.wait_commits(10)
    sent_count = len(outbox.drain())
    outbox.wait_complete()
    outbox.call(*BACKFILL_COMMAND)
    assert len(outbox.read()) == sent_count


def test_a_bad_event_stops_the_backfill_before_there_is_a_slot(outbox):
    drop_slot_and_publication(outbox).db.run_sql("SELECT insert_event(1), insert_event(2, NULL)")
    assert 'event "2"' in outbox.call(*BACKFILL_COMMAND, code=65).log
    wait_until(lambda: list_slots(outbox) == [])


def test_a_backfill_migrates_from_a_polling_relay(empty_outbox):
    outbox = empty_outbox
    outbox.db.run_sql(f"""
        CREATE TABLE outbox (id bigserial PRIMARY KEY, {EVENT_COLUMNS}, published_at timestamptz);
        INSERT INTO outbox (published_at) VALUES ('2020-01-01'), (NULL), (NULL)""")
    mark_flags = ("--after-publish", "mark:published_at")
    outbox.call("init", "--existing-rows", "send", "--where", "published_at IS NULL", *mark_flags)
    outbox.db.run_sql("INSERT INTO outbox DEFAULT VALUES")
    assert [record.id for record in outbox.drain(*mark_flags)] == ["2", "3", "4"]
    marked = outbox.db.run_sql("SELECT published_at > '2021-01-01' FROM outbox ORDER BY id")
    assert marked == [(False,), (True,), (True,), (True,)]


def test_the_backfill_makes_a_failover_slot(new_postgres, new_outbox):
    outbox = new_outbox(new_postgres({"max_replication_slots": 2}, at_least=17), create=False)
    outbox.db.run_sql(f"{TABLE}; INSERT INTO outbox VALUES (1, 'order', 'k', '1')")
    outbox.db.run_sql("SELECT pg_create_physical_replication_slot('other')")
    assert "two free replication slots" in outbox.call(*BACKFILL_COMMAND, code=78).log
    outbox.db.run_sql("SELECT pg_drop_replication_slot('other')")
    outbox.call(*BACKFILL_COMMAND)
    assert outbox.db.run_sql("SELECT failover, temporary FROM pg_replication_slots") == [
        (True, False)
    ]
    assert len(outbox.drain()) == 1
