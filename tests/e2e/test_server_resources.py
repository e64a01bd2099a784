"""walpost leaves no backend behind, writes no unbounded temporary file, and delays no writer."""

import re
import threading

import pytest

from stack import wait_until
from test_catch_up import CATCH_UP_FLAGS, STREAMING_MESSAGE, intercept_postgres, write_backlog

INSERT_EVENTS = """INSERT INTO outbox (aggregate_type, aggregate_id, payload)
    SELECT 'order', 'k', to_jsonb(n) FROM generate_series(1, %s) n"""
WALPOST_BACKENDS = """SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'walpost'"""
# About 12 MB of WAL, which decodes to 1 GB.
INSERT_COMPRESSED_EVENTS = """DO $$ BEGIN FOR i IN 1 .. 100 LOOP
    INSERT INTO outbox SELECT nextval('event_ids'), 'order', 'k', payload
    FROM compressed, generate_series(1, 100);
    COMMIT;
END LOOP; END $$"""
DELETE = ("--after-publish", "delete")


def get_backend_pids(outbox, condition="true"):
    return {pid for (pid,) in outbox.db.run_sql(f"{WALPOST_BACKENDS} AND {condition}")}


def wait_for_blocked_backends(outbox):
    def get_blocked_pids():
        return get_backend_pids(outbox, "wait_event_type = 'Lock'")

    wait_until(get_blocked_pids, "a backend to wait for a lock")
    return get_blocked_pids()


def wait_for_backends_to_end(outbox):
    wait_until(lambda: not get_backend_pids(outbox), "every backend of walpost to end")


def count_rows(outbox):
    return outbox.db.query_value("SELECT count(*) FROM outbox")


def invalidate_connection_check(connection, is_request, data):
    """Make client_connection_check_interval invalid, as any value but 0 is on Windows."""
    return re.sub(rb"(?<=SET client_connection_check_interval = )[1-9]", b"-", data)


def get_temp_file_sizes(server):
    return [int(size) for size in re.findall(r"temporary file: .* size (\d+)", server.log)]


@pytest.mark.parametrize("flags", [(), DELETE], ids=["keep", "delete"])
@pytest.mark.parametrize("layout", [(), ("--partition-by-day",)], ids=["plain", "partitioned"])
def test_delivery_continues_while_a_migration_locks_the_outbox(empty_outbox, layout, flags):
    outbox = empty_outbox
    outbox.call("init", "--create-table", *layout)
    outbox.db.run_sql(INSERT_EVENTS, [2])
    with outbox.db.connect(autocommit=False) as migration:
        migration.execute("LOCK outbox")
        relay = outbox.start(*flags)
        assert len(outbox.read(2)) == 2

        # The next migration is granted the lock as this one commits an event.
        migration.execute(INSERT_EVENTS, [1])
        with outbox.db.connect(autocommit=False) as next_migration:
            locking = threading.Thread(target=next_migration.execute, args=["LOCK outbox"])
            locking.start()
            blocked = "SELECT cardinality(pg_blocking_pids(%s))"
            pid = next_migration.info.backend_pid
            wait_until(lambda: outbox.db.query_value(blocked, [pid]), "the next migration to wait")
            migration.commit()
            locking.join()
            assert len(outbox.read(3)) == 3
            assert relay.get_metric("postgres_reconnects_total") == 0
            outbox.call("check", *flags)
    wait_until(lambda: count_rows(outbox) == (0 if flags else 3), "the cleanup")
    assert relay.stop() == 0
    wait_for_backends_to_end(outbox)


@pytest.mark.parametrize(
    ("blocker", "command"),
    [
        ("LOCK outbox", ("replay", "--order-by", "id")),
        ("LOCK outbox", ("init", "--slot", "second", "--existing-rows", "skip")),
        ("SELECT pg_current_xact_id()", ("init", "--slot", "second")),
        ("LOCK pg_publication", ("run",)),
    ],
    ids=["scan", "ddl", "slot", "catalog"],
)
def test_a_killed_command_leaves_no_backend_waiting_for_a_lock(outbox, blocker, command):
    with outbox.db.connect(autocommit=False) as session:
        session.execute(blocker)
        relay = outbox.spawn(*command)
        wait_for_blocked_backends(outbox)
        relay.kill()
        wait_for_backends_to_end(outbox)


def test_a_timeout_cancels_the_statement_on_a_server_with_no_connection_check(
    new_outbox, enter_context
):
    starting, running = new_outbox(), new_outbox()
    running.call(
        "init",
        *intercept_postgres(running, enter_context, invalidate_connection_check),
        "--slot",
        running.name + "b",
    )
    running.start(*intercept_postgres(running, enter_context, invalidate_connection_check))
    with (
        starting.db.connect(autocommit=False) as first,
        running.db.connect(autocommit=False) as second,
    ):
        for session in (first, second):
            session.execute("LOCK pg_publication")
        starting.spawn(
            "run", *intercept_postgres(starting, enter_context, invalidate_connection_check)
        )
        blocked = [(outbox, wait_for_blocked_backends(outbox)) for outbox in (starting, running)]
        wait_until(
            lambda: not any(pids & get_backend_pids(outbox) for outbox, pids in blocked),
            "the backends that timed out to end",
        )
    for outbox in (starting, running):
        outbox.insert_event(1)
        assert outbox.read_ids(1) == [1]


def test_no_backend_waits_for_an_absent_synchronous_standby(new_outbox, new_postgres):
    server = new_postgres()
    outbox = new_outbox(postgres=server, create=False)
    server.configure(synchronous_standby_names="absent")
    outbox.call("init", "--create-table")
    with outbox.db.connect(options="-c synchronous_commit=local") as writer:
        writer.execute(INSERT_EVENTS, [3])
    relay = outbox.start(*DELETE)
    wait_until(lambda: count_rows(outbox) == 0, "the cleanup to commit")
    relay.kill()
    wait_for_backends_to_end(outbox)


def test_peeking_at_a_slot_writes_no_temporary_file(new_outbox, new_postgres):
    server = new_postgres({"log_temp_files": 0})
    outbox = new_outbox(postgres=server, create=False)
    outbox.call("init", "--create-table")
    outbox.db.run_sql(INSERT_EVENTS, [10_000])
    outbox.env["PGOPTIONS"] = "-c work_mem=256kB"
    slot = outbox.get_slot()
    assert "holds undelivered events" in outbox.call("drop", code=78).log
    outbox.call("init", "--new-slot")
    assert outbox.get_slot() == slot
    assert get_temp_file_sizes(server) == []


def test_compressed_payloads_do_not_fill_the_disk_in_a_catch_up(new_outbox, new_postgres):
    server = new_postgres({"log_temp_files": 0})
    outbox = new_outbox(postgres=server)
    outbox.db.run_sql("CREATE ROLE relay LOGIN REPLICATION")
    outbox.db.run_sql("CREATE TABLE compressed AS SELECT to_jsonb(repeat('x', 100000)) AS payload")
    outbox.kafka.create_topics(outbox.get_topic())
    flags = (*CATCH_UP_FLAGS, "--postgres", outbox.db.get_conninfo(user="relay"))

    # Bulk reads may not start, or may end for another reason, which is inconclusive.
    for attempt in range(5):
        write_backlog(outbox, 3000 << min(attempt, 2))
        small_events_end = outbox.db.get_lsn()
        outbox.db.run_sql(INSERT_COMPRESSED_EVENTS)
        relay = outbox.start(*flags, ready=False)
        relay.wait_for(
            lambda relay=relay, lsn=small_events_end: (
                STREAMING_MESSAGE in relay.log or outbox.get_slot().confirmed > lsn
            ),
            "the relay to reach the compressed events",
        )
        relay.kill()
        wait_for_backends_to_end(outbox)
        assert max(get_temp_file_sizes(server), default=0) < 500 << 20
        if "temporary files and tables grew" in relay.log:
            return
        outbox.drop_slot()
        outbox.create_slot()
    pytest.fail("no bulk read reached the compressed events")


def start_stalled_scan(outbox, *command):
    """Start a command whose scan blocks: Kafka is unreachable and the rows fill every buffer."""
    outbox.kafka.create_topics(outbox.get_topic())
    outbox.db.run_sql("""INSERT INTO outbox (aggregate_type, aggregate_id, payload)
        SELECT 'order', 'k', to_jsonb(repeat('x', 10000)) FROM generate_series(1, 3000)""")
    expected_ids = [id_ for (id_,) in outbox.db.run_sql("SELECT id::text FROM outbox ORDER BY seq")]
    outbox.kafka.drop_traffic()
    relay = outbox.spawn(*command, "--max-buffer", "256kB", proxied=True)
    copying = "wait_event = 'ClientWrite'"
    wait_until(lambda: get_backend_pids(outbox, copying), "the scan to stall")
    return relay, expected_ids


@pytest.mark.parametrize(
    "command",
    [("replay", *DELETE), ("init", "--new-slot", "--existing-rows", "send")],
    ids=["replay", "init"],
)
def test_a_scan_releases_its_lock_to_a_migration_and_resumes(empty_outbox, command):
    outbox = empty_outbox
    outbox.call("init", "--create-table", "--partition-by-day")
    outbox.drop_slot()
    relay, expected_ids = start_stalled_scan(outbox, *command)
    outbox.db.run_sql("SET lock_timeout = '15s'; ALTER TABLE outbox ADD note text")
    outbox.db.run_sql(INSERT_EVENTS, [1])
    outbox.kafka.restore()
    assert relay.wait() == 0
    assert [record.id for record in outbox.read()] == expected_ids
    assert count_rows(outbox) == (1 if command[0] == "replay" else len(expected_ids) + 1)


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TABLE outbox ALTER seq TYPE integer",
        "ALTER TABLE outbox DETACH PARTITION outbox_default",
        "ALTER TABLE outbox RENAME TO previous; CREATE TABLE outbox (LIKE previous)",
    ],
    ids=["rewrite", "detach", "replace"],
)
def test_a_scan_fails_if_a_migration_hides_rows_from_its_snapshot(empty_outbox, migration):
    outbox = empty_outbox
    outbox.call("init", "--create-table", "--partition-by-day")
    relay, _ = start_stalled_scan(outbox, "replay")
    outbox.db.run_sql(f"SET lock_timeout = '15s'; {migration}")
    outbox.kafka.restore()
    assert relay.wait() == 69
    assert "another session rewrote, truncated or replaced it" in relay.log
