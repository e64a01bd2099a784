"""If events may be missing, walpost reports the gap and how to resend, and stops confirming."""

import shutil
import subprocess

import pytest

from stack import Outbox, Proxy, assert_remains_true, wait_until

RESEND_COMMAND = ["init", "--new-slot", "--existing-rows", "send", "--order-by", "id"]


def assert_gap(relay, *fragments):
    assert relay.wait() == 66
    line = relay.wait_for_log("events may be missing")
    assert "walpost replay" in line or "--existing-rows send" in line, "no way to resend"
    for fragment in fragments:
        assert fragment in line


def test_a_dropped_slot_is_not_recreated(outbox):
    outbox.insert_event(1)
    outbox.drain()
    outbox.drop_slot()
    outbox.insert_event(2)
    assert_gap(outbox.spawn("run"), outbox.name)
    assert outbox.call("run", "--init", "--existing-rows", "skip", code=None).exit_code in (66, 78)
    assert outbox.db.get_slot(outbox.name) is None
    outbox.call(*RESEND_COMMAND, "--where", "id > 1")
    outbox.insert_event(3)
    outbox.drain()
    assert outbox.read_ids() == [1, 2, 3]


@pytest.mark.parametrize("recreated", [False, True], ids=["dropped", "recreated"])
def test_a_slot_dropped_while_the_relay_is_disconnected_is_reported(outbox, recreated):
    proxy = outbox.db.server.proxy
    relay = outbox.start("--postgres", outbox.db.get_conninfo(port=proxy.port))
    outbox.wait_confirmed(outbox.insert_event(1))
    proxy.refuse()
    outbox.drop_slot()
    outbox.insert_event(2)
    if recreated:
        outbox.create_slot()
    proxy.restore()
    assert_gap(relay, outbox.name)


def test_an_invalidated_slot_is_not_retried(new_postgres, new_outbox):
    server = new_postgres(initdb=["--wal-segsize=1"])
    stopped, running = new_outbox(server), new_outbox(server)
    relay = running.start(proxied=True)
    running.kafka.drop_traffic()
    stopped.insert_event(1)
    running.wait_sent(running.insert_event(1))
    server.configure(max_slot_wal_keep_size="1MB")

    def are_both_invalidated():
        stopped.write_unrelated_wal(2000)
        server.run_sql("SELECT pg_switch_wal(); CHECKPOINT")
        return stopped.get_slot().wal_status == running.get_slot().wal_status == "lost"

    wait_until(are_both_invalidated, "the slots to be invalidated")
    assert_gap(relay, running.name)
    assert_gap(stopped.spawn("run"), stopped.name, "max_slot_wal_keep_size")
    assert stopped.get_slot().wal_status == "lost"
    server.configure(max_slot_wal_keep_size=-1)
    stopped.call(*RESEND_COMMAND)
    stopped.insert_event(2)
    stopped.drain()
    assert stopped.read_ids() == [1, 2]


def create_publication(outbox):
    outbox.db.run_sql(
        f"CREATE PUBLICATION {outbox.name} FOR TABLE outbox WITH (publish = 'insert')"
    )


def test_a_publication_created_after_its_slot_is_a_gap(outbox):
    outbox.db.run_sql(f"DROP PUBLICATION {outbox.name}")
    outbox.drop_slot()
    outbox.create_slot()
    lsn = outbox.insert_event(1)
    create_publication(outbox)
    outbox.insert_event(2)
    assert_gap(outbox.spawn("run"), "after the slot")
    assert outbox.get_slot().confirmed < lsn
    outbox.call(*RESEND_COMMAND)
    outbox.insert_event(3)
    outbox.drain()
    assert outbox.read_ids() == [1, 2, 3]


def test_a_misspelt_publication_does_not_advance_the_slot(outbox):
    lsn = outbox.insert_event(1)
    assert_gap(outbox.spawn("run", "--publication", "misspelt"), "misspelt", "--publication")
    assert outbox.get_slot().confirmed < lsn
    outbox.drain()
    assert outbox.read_ids() == [1]


def test_a_missing_publication_is_a_gap_when_postgres_only_warns(new_postgres, new_outbox):
    server = new_postgres({"client_min_messages": "error"}, at_least=18)
    for running in (True, False):
        outbox = new_outbox(server)
        relay = outbox.start() if running else None
        outbox.db.run_sql(f"DROP PUBLICATION {outbox.name}")
        lsn = outbox.insert_event(1)
        create_publication(outbox)
        outbox.insert_event(2)
        assert_gap(relay or outbox.spawn("run"), "publication")
        assert_gap(outbox.spawn("run"), "publication")
        assert outbox.get_slot().confirmed < lsn
        assert outbox.read_ids() == []


NEW_TABLE = "CREATE TABLE outbox (id bigint, aggregate_type text, aggregate_id text, payload jsonb)"

UNPUBLISHING_CHANGES = {
    "table recreated": f"DROP TABLE outbox; {NEW_TABLE}",
    "table replaced": f"ALTER TABLE outbox RENAME TO old; {NEW_TABLE}",
    "table removed": "ALTER PUBLICATION {} DROP TABLE outbox",
    "inserts off": "ALTER PUBLICATION {} SET (publish = 'update')",
    "row filter": "ALTER PUBLICATION {} SET TABLE outbox WHERE (id < 0)",
    "publication dropped": "DROP PUBLICATION {}",
}


@pytest.mark.parametrize("change", UNPUBLISHING_CHANGES)
def test_unpublishing_the_inserts_is_a_gap(outbox, change):
    if change == "row filter" and outbox.db.server.version < 15:
        pytest.skip("row filters need Postgres 15")
    relay = outbox.start()
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.db.run_sql(UNPUBLISHING_CHANGES[change].format(outbox.name))
    lsn = outbox.insert_event(2)
    assert_gap(relay, "publication")
    assert_gap(outbox.spawn("run"), "publication")
    assert outbox.get_slot().confirmed < lsn


def assert_halted(outbox, relay, reason):
    """The relay keeps running, since a new process could not detect the gap."""
    relay.wait_state("halted").wait_reason(reason)
    assert "hint" in relay.wait_for_log(reason)
    sent, lsn = outbox.read_ids(), outbox.insert_event(100)
    outbox.write_unrelated_wal(6000)
    outbox.insert_event(101)
    assert_remains_true(lambda: relay.is_in_state("halted"), 4, "walpost is halted")
    assert relay.get("/healthz")[0] == 200
    assert outbox.read_ids() == sent
    assert outbox.get_slot().confirmed < lsn


def test_a_temporarily_unpublished_table_is_a_gap(outbox):
    proxy = outbox.db.server.proxy
    relay = outbox.start("--postgres", outbox.db.get_conninfo(port=proxy.port))
    proxy.refuse()
    outbox.db.run_sql(f"ALTER PUBLICATION {outbox.name} DROP TABLE outbox")
    outbox.insert_event(1)
    outbox.db.run_sql(f"ALTER PUBLICATION {outbox.name} ADD TABLE outbox")
    proxy.restore()
    assert_gap(relay, "public.outbox", "--accept-gap")


def test_temporarily_unpublished_inserts_are_a_gap(outbox):
    proxy = outbox.db.server.proxy
    relay = outbox.start("--postgres", outbox.db.get_conninfo(port=proxy.port))
    proxy.refuse()
    outbox.db.run_sql(f"ALTER PUBLICATION {outbox.name} SET (publish = 'update')")
    outbox.db.run_sql(f"ALTER PUBLICATION {outbox.name} SET (publish = 'insert')")
    proxy.restore()
    assert_gap(relay, outbox.name, "--accept-gap")


def test_harmless_publication_changes_report_no_gap(outbox):
    relay = outbox.start()
    changes = [
        "ALTER PUBLICATION {} ADD TABLE unrelated",
        "ALTER PUBLICATION {} DROP TABLE unrelated",
        f"ALTER TABLE outbox RENAME TO old; {NEW_TABLE}; ALTER PUBLICATION {{}} SET TABLE outbox",
    ]
    for number, change in enumerate(changes):
        outbox.db.run_sql(change.format(outbox.name))
        outbox.wait_confirmed(outbox.insert_event(number))
    assert outbox.read_ids() == [0, 1, 2]
    assert relay.stop() == 0


def test_another_cluster_at_the_same_address_halts_the_relay(outbox, new_postgres, enter_context):
    other = new_postgres()
    other_outbox = Outbox(other.create_database(outbox.db.name), outbox.kafka, outbox.name).create()
    proxy = enter_context(Proxy(outbox.db.server.port))
    relay = outbox.start("--postgres", outbox.db.get_conninfo(port=proxy.port))
    outbox.wait_confirmed(outbox.insert_event(1))
    proxy.target_port = other.port
    proxy.disconnect()
    assert_halted(other_outbox, relay, "another cluster")

    proxy.target_port = outbox.db.server.port
    outbox.wait_confirmed(outbox.insert_event(2))
    assert outbox.read_ids() == [1, 2]
    relay.wait_ready()


def test_a_restored_disk_snapshot_is_a_gap(new_postgres, new_outbox):
    """It has the same system identifier and timeline, and its WAL soon grows past the old end."""
    server = new_postgres(initdb=["--wal-segsize=1"])
    plain, exactly_once_outbox = new_outbox(server), new_outbox(server).set_exactly_once()
    snapshot = server.dir / "snapshot"
    server.stop()
    subprocess.run(["cp", "-a", server.data, snapshot], check=True)
    server.start()
    relay = plain.start()
    plain.write_unrelated_wal(2000)
    plain.wait_confirmed(plain.insert_event(1))
    exactly_once_outbox.insert_event(1)
    exactly_once_outbox.drain()
    server.crash()
    shutil.rmtree(server.data)
    snapshot.rename(server.data)
    server.start()

    exactly_once_outbox.insert_event(2)
    assert_gap(exactly_once_outbox.spawn("run"), "rewound")
    assert_halted(plain, relay, "rewound")
    assert_gap(exactly_once_outbox.spawn("run"), "rewound")

    assert relay.stop() == 66
    assert_gap(plain.spawn("run"), "rewound")
    plain.call("init", "--accept-gap")
    plain.drain()
    assert list(dict.fromkeys(plain.read_ids())) == [1, 100, 101]
    exactly_once_outbox.call("run", "--retire-checkpoint")
    exactly_once_outbox.drain()
    assert exactly_once_outbox.read_ids() == [1, 2]
