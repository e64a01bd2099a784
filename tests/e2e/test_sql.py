"""The objects in sql/: writing events, reading one's own writes, and the inbox."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from stack import ROOT, Process, assert_remains_true, wait_until

ID = "00000000-0000-4000-8000-000000000001"
SELECT_LOCK_WAITS = (
    "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)
EMIT_FUNCTIONS = ["emit", "emit_transient", "emit_message"]


def apply_sql_files(db, *names):
    for name in names:
        db.run_sql((ROOT / "sql" / f"{name}.sql").read_text())


@pytest.mark.parametrize("layout", [[], ["--partition-by-day"]], ids=["plain", "by_day"])
def test_all_emit_functions_produce_the_same_record(empty_outbox, layout):
    outbox = empty_outbox
    outbox.call("init", "--create-table", "--messages=outbox", *layout)
    payloads = ['{"name": "Zoë \\"\\n", "total": 1.10}', "[]", '"text"', "null", None]
    with outbox.db.connect() as db:
        for payload in payloads:
            for function in EMIT_FUNCTIONS:
                emit = f"SELECT outbox_{function}('order', 'k', 'Placed', %s, %s)"
                with db.transaction(force_rollback=True):
                    db.execute(emit, ["{}", ID])
                assert str(db.execute(emit, [payload, ID]).fetchone()[0]) == ID
                assert db.execute("DELETE FROM outbox").rowcount == (function == "emit")

    records = outbox.drain("--messages", "outbox")
    assert [record.value for record in records] == [
        payload and payload.encode() for payload in payloads for _ in EMIT_FUNCTIONS
    ]
    for record in records:
        assert (record.topic, record.key) == (outbox.get_topic(), b"k")
        assert record.headers == [("id", ID.encode()), ("type", b"Placed")]


def test_the_message_function_is_installed_only_for_a_relay_that_sends_messages(empty_outbox):
    outbox = empty_outbox
    assert "emit_message" not in outbox.call("init", "--create-table", "--print").output
    outbox.call("init", "--create-table")
    emit = "SELECT outbox_emit_message('order', 'k', 'Placed', '{}')::text"
    with pytest.raises(psycopg.errors.UndefinedFunction):
        outbox.db.run_sql(emit)
    apply_sql_files(outbox.db, "outbox_messages")
    event_id = outbox.db.query_value(emit)
    assert [record.id for record in outbox.drain("--messages=outbox")] == [event_id]


def test_any_name_and_search_path_work_with_the_callers_privileges(empty_outbox, name):
    outbox, db = empty_outbox, empty_outbox.db
    schema, table = '"Ten\'ant $$"', 'my.""box""\n-- $1'
    db.run_sql(f"CREATE SCHEMA {schema}; CREATE ROLE {name} LOGIN")
    flags = ["--table", f'{schema}."{table}"']
    outbox.call("init", "--create-table", "--partition-by-day", *flags)
    db.run_sql(f"GRANT USAGE ON SCHEMA {schema} TO {name}")

    emit = f"""SELECT {schema}."{table}_emit"('order', 'k', NULL, '1')"""
    with db.connect(user=name, options="-c search_path=") as writer:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            writer.execute(emit)
        db.run_sql(f'GRANT INSERT ON {schema}."{table}" TO {name}')
        event_id = writer.execute(emit).fetchone()[0]
        assert writer.execute(f"""SELECT {schema}."{table}_delivered"('0/1')""").fetchone()[0]
    assert [record.id for record in outbox.drain(*flags)] == [str(event_id)]
    assert db.query_value("SELECT count(*) FROM pg_proc WHERE prosecdef AND oid > 16383") == 0


def test_a_name_too_long_for_its_functions_is_refused(empty_outbox):
    result = empty_outbox.call("init", "--create-table", "--table", "x" * 49, code=64)
    assert "at most 48 bytes" in result.log


def test_an_application_can_wait_for_its_own_writes(empty_outbox):
    outbox, db = empty_outbox, empty_outbox.db
    outbox.call("init", "--create-table")
    outbox.start(proxied=True)
    outbox.kafka.drop_traffic()
    db.run_sql("SELECT outbox_emit('order', 'k', 'Placed', '{}')")
    lsn = db.query_value("SELECT pg_current_wal_insert_lsn()")

    def is_delivered():
        return db.query_value("SELECT outbox_delivered(%s)", [lsn])

    assert_remains_true(lambda: is_delivered() is False, 0.5)
    outbox.kafka.restore()
    wait_until(is_delivered)
    assert len(outbox.read()) == 1

    db.run_sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [f"{outbox.name}_2"])
    lsn = db.query_value(
        "SELECT outbox_emit('order', 'k', 'Paid', '{}'); COMMIT; SELECT pg_current_wal_lsn()"
    )
    wait_until(is_delivered)
    two_slot_query = "SELECT outbox_delivered(%s, %s, %s)"
    assert db.query_value(two_slot_query, [lsn, f"{outbox.name}_2", outbox.name]) is False
    with pytest.raises(psycopg.errors.UndefinedObject, match="missing or invalidated"):
        db.query_value(two_slot_query, [lsn, outbox.name, "other"])


def test_rotation_drops_old_days_and_loses_no_event(empty_outbox):
    outbox, db = empty_outbox, empty_outbox.db
    outbox.call("init", "--create-table", "--partition-by-day")
    db.run_sql("""
        CREATE TABLE old PARTITION OF outbox FOR VALUES FROM ('2020-01-01') TO ('2020-01-02');
        INSERT INTO outbox (aggregate_type, aggregate_id, payload, created_at) VALUES
            ('order', 'k', '1', '2020-01-01 12:00'), ('order', 'k', '2', '2021-01-01'),
            ('order', 'k', '3', now()), ('order', 'k', '4', now() + '10 days');
        SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'German';
        SELECT outbox_rotate('2 days', days_ahead => 12)""")
    rows = db.run_sql(
        "SELECT payload, tableoid = 'outbox_default'::regclass FROM outbox ORDER BY seq"
    )
    assert rows == [(3, False), (4, True)]
    assert db.query_value("SELECT to_regclass('old')") is None
    assert db.query_value("SELECT count(*) FROM pg_partition_tree('outbox') WHERE isleaf") >= 13
    assert [record.value for record in outbox.drain()] == [b"1", b"2", b"3", b"4"]


def test_the_sql_files_apply_unmodified_and_are_idempotent(db):
    apply_sql_files(db, *["outbox", "outbox_functions", "outbox_messages", "inbox"] * 2)
    db.run_sql("SELECT outbox_emit('order', NULL, NULL, NULL)")
    assert db.query_value("SELECT count(*) FROM outbox") == 1
    with pytest.raises(psycopg.errors.NotNullViolation):
        db.run_sql("SELECT outbox_emit_message(NULL, 'k', 'Placed', '{}')")


@pytest.mark.parametrize("outcome", ["commit", "rollback"])
def test_a_concurrent_claim_waits_for_the_first(db, outcome):
    apply_sql_files(db, "inbox")
    claim = "SELECT claim_event('billing', 'e1')"
    with ThreadPoolExecutor(1) as pool, db.connect(autocommit=False) as first:
        assert first.execute(claim).fetchone()[0]
        concurrent_claim = pool.submit(db.query_value, claim)
        wait_until(lambda: db.run_sql(SELECT_LOCK_WAITS))
        getattr(first, outcome)()
        assert concurrent_claim.result() is (outcome == "rollback")
    assert db.query_value("SELECT claim_event('shipping', 'e1')")


def test_pruning_deletes_only_old_claims(db):
    apply_sql_files(db, "inbox")
    db.run_sql("SELECT claim_event('c', n::text) FROM generate_series(1, 5) n")
    db.run_sql(
        "UPDATE processed_events SET processed_at = now() - interval '9 days' WHERE event_id < '4'"
    )
    pruned = [db.query_value("SELECT prune_processed_events('7 days', 2)") for _ in range(3)]
    assert pruned == [2, 1, 0]
    assert db.run_sql("SELECT event_id FROM processed_events ORDER BY 1") == [("4",), ("5",)]


def test_the_example_consumer_applies_each_event_once(outbox, new_database, enter_context):
    inbox = new_database()
    apply_sql_files(inbox, "inbox")
    outbox.kafka.create_topics(outbox.get_topic(), partitions=1)
    outbox.insert_events(300, keys=3)
    outbox.drain()
    outbox.call("replay", "--order-by", "id")
    outbox.insert_event(1, key="last")
    assert len(outbox.drain()) == 601

    def start_consumer():
        servers = ["--postgres", inbox.get_conninfo(), "--brokers", outbox.kafka.bootstrap]
        group = ["--group", outbox.name, "-X", "group.instance.id=one"]
        command = [
            sys.executable,
            ROOT / "deploy/consumer.py",
            *servers,
            *group,
            outbox.get_topic(),
        ]
        return enter_context(Process(command))

    # The first consumer is killed between a claim and its effect.
    inbox.run_sql("CREATE TABLE event_counts (key bytea PRIMARY KEY, events bigint)")
    with inbox.connect(autocommit=False) as blocker:
        blocker.execute("INSERT INTO event_counts VALUES ('k0', 0)")
        first = start_consumer()
        first.wait_for(
            lambda: inbox.run_sql(SELECT_LOCK_WAITS),
            "the consumer to wait for a lock",
        )
        first.kill()
    second = start_consumer()
    second.wait_for(
        lambda: inbox.run_sql("SELECT 1 FROM event_counts WHERE key = 'last'"), "the last event"
    )
    assert second.stop() == 0
    counts = dict(inbox.run_sql("SELECT * FROM event_counts"))
    assert counts == {b"k0": 100, b"k1": 100, b"k2": 100, b"last": 1}
