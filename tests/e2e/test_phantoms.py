"""Postgres decodes a commit before its synchronous standbys have it. The relay must defer it."""

import contextlib

import pytest

from stack import Outbox, assert_remains_true, wait_until


@contextlib.contextmanager
def hold_commit(outbox, statement):
    """Run `statement` until it waits for the standby and its commit is sent to the relay."""
    with contextlib.closing(outbox.db.connect()) as session:
        session.pgconn.send_query(statement.encode())
        waiting_query = "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'SyncRep'"
        pid = session.info.backend_pid
        wait_until(
            lambda: outbox.db.query_value(f"SELECT EXISTS ({waiting_query})", [pid]), "the commit"
        )
        outbox.wait_sent(outbox.db.get_lsn())
        yield


@pytest.fixture
def replicated_outbox(new_postgres, kafka, name, enter_context):
    """An outbox streamed by a role with only REPLICATION, on a server in xid epoch 3."""
    primary = new_postgres(initdb=["--wal-segsize=1"])
    primary.stop()
    primary.run_tool("pg_resetwal", "--epoch", 3, primary.data)
    primary.start()
    outbox = Outbox(primary.create_database(name), kafka, name).create()
    primary.run_sql("CREATE ROLE relay LOGIN REPLICATION")
    outbox.env["WALPOST_POSTGRES"] = outbox.db.get_conninfo(user="relay")
    enter_context(primary.create_standby({"wal_retrieve_retry_interval": "100ms"}))
    return outbox


def test_an_event_waits_until_its_commit_is_replicated(replicated_outbox, exactly_once):
    outbox, primary = replicated_outbox.set_exactly_once(exactly_once), replicated_outbox.db.server
    assert outbox.db.query_value("SELECT pg_current_xact_id()::text::bigint >> 32") == 3
    relay = outbox.start("--messages", "events")
    primary.configure(synchronous_standby_names="standby")
    relay.wait_for(lambda: relay.get_metric("postgres_reconnects_total"), "the setting to be seen")
    outbox.wait_confirmed(outbox.insert_event(1))

    primary.proxy.drop_traffic()
    with hold_commit(outbox, "BEGIN; SAVEPOINT s; SELECT insert_event(2); RELEASE s; COMMIT"):
        lsn = outbox.db.get_lsn()
        outbox.db.run_sql("SET LOCAL synchronous_commit = local; SELECT insert_event(3)")
        relay.wait_reason("synchronous standby")
        assert outbox.read_ids() == [1]
        assert outbox.get_slot().confirmed < lsn
        primary.proxy.restore()
        assert outbox.read_ids(3) == [1, 2, 3]
    relay.wait_ready()

    outbox.db.run_sql("BEGIN; SELECT insert_event(4); PREPARE TRANSACTION 'later'")
    primary.proxy.drop_traffic()
    with hold_commit(outbox, "COMMIT PREPARED 'later'"):
        assert relay.stop() == 0
        relay = outbox.start(ready=False).wait_state("streaming")
        assert_remains_true(
            lambda: outbox.read_ids() == [1, 2, 3], 1, "a new relay defers the event too"
        )
        primary.crash()
    assert relay.stop() == 0
    assert outbox.read_ids() == [1, 2, 3]


def test_walpost_never_acts_as_a_synchronous_standby(replicated_outbox):
    outbox, primary = replicated_outbox, replicated_outbox.db.server
    relay = outbox.start()
    for number, names in enumerate(["*", 'FIRST 1 ("WalPost", standby)']):
        primary.configure(synchronous_standby_names=names)
        relay.wait_reason("synchronous_standby_names")
        outbox.wait_slot_inactive()
        outbox.insert_event(number)
        assert_remains_true(lambda: not outbox.get_slot().pid, 0.5, "walpost does not stream")
        primary.configure(synchronous_standby_names="standby")
        assert outbox.read_ids(number + 1) == list(range(number + 1))
        relay.wait_ready()
    assert "ALTER SYSTEM SET synchronous_standby_names" in relay.log
