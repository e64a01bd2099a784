"""The primary fails and a standby is promoted, with both hosts in --postgres."""

import contextlib

import psycopg
import pytest

from stack import Database, Writers, assert_remains_true, wait_until


class ReplicatedCluster:
    """A primary and its standby. Replication goes through `primary.proxy`."""

    def __init__(self, primary, standby):
        self.primary, self.standby, self.outboxes = primary, standby, []

    def add_outbox(self, outbox):
        hosts, ports = "127.0.0.1,127.0.0.1", f"{self.primary.port},{self.standby.port}"
        outbox.env["WALPOST_POSTGRES"] = outbox.db.get_conninfo(host=hosts, port=ports)
        self.outboxes.append(outbox)
        return outbox

    def add_outbox_with_failover_slot(self, outbox):
        outbox.drop_slot()
        create = "SELECT pg_create_logical_replication_slot(%s, 'pgoutput', failover => true)"
        outbox.db.run_sql(create, [outbox.name])
        return self.add_outbox(outbox)

    def add_outbox_on_standby(self, outbox):
        outbox.drop_slot()
        self.wait_replayed()
        outbox.db = Database(self.standby, outbox.db.name)
        outbox.env["WALPOST_POSTGRES"] = outbox.db.get_conninfo()
        init = outbox.spawn("init", "--new-slot")
        snapshot = "SELECT pg_log_standby_snapshot()"
        wait_until(lambda: self.primary.run_sql(snapshot) and not init.running, "the slot")
        assert init.exit_code == 0
        return outbox

    def wait_replayed(self):
        lsn = Database(self.primary, "postgres").get_lsn()
        query = "SELECT pg_last_wal_replay_lsn() - '0/0' >= %s"
        wait_until(lambda: self.standby.query_value(query, [lsn]), "the standby to catch up")

    def sync_slots(self):
        """Do what sync_replication_slots does periodically. The relays must be running."""

        def are_slots_synced():
            self.primary.run_sql("SELECT pg_log_standby_snapshot()")
            self.wait_replayed()
            self.standby.run_sql("SELECT pg_sync_replication_slots()")
            count_query = "SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary"
            return self.standby.query_value(count_query) == len(self.outboxes)

        wait_until(are_slots_synced, "the slots to be synced")

    def fail_over(self):
        self.primary.crash()
        self.standby.promote()
        for outbox in self.outboxes:
            outbox.db = Database(self.standby, outbox.db.name)


@pytest.fixture
def new_cluster(new_postgres, enter_context):
    def factory(at_least=None):
        settings = {"hot_standby_feedback": "on", "autovacuum": "off"}
        primary = new_postgres(settings, at_least=at_least, initdb=["--wal-segsize=1"])
        return ReplicatedCluster(primary, enter_context(primary.create_standby()))

    return factory


def test_failover_with_a_synced_slot_causes_no_loss_or_duplicate(
    new_cluster, new_outbox, kafka, enter_context
):
    cluster = new_cluster(at_least=17)
    cluster.primary.configure(synchronized_standby_slots="standby")
    plain, exactly_once_outbox, disconnected = (
        cluster.add_outbox_with_failover_slot(new_outbox(cluster.primary)) for _ in "123"
    )
    relays = [
        plain.start(),
        exactly_once_outbox.set_exactly_once().start(),
        disconnected.start(proxied=True),
    ]
    cluster.sync_slots()
    conninfos = (outbox.env["WALPOST_POSTGRES"] for outbox in cluster.outboxes)
    writers = [
        enter_context(Writers(f"{conninfo} target_session_attrs=primary", threads=2, rate=50))
        for conninfo in conninfos
    ]
    for outbox in cluster.outboxes:
        outbox.read(20)
    kafka.drop_traffic()
    writers[2].wait_commits(10)
    cluster.primary.proxy.drop_traffic()  # these last commits are lost with the primary
    writers[0].wait_commits(10)

    cluster.fail_over()
    for outbox_writers in writers:
        outbox_writers.wait_commits(10)
        outbox_writers.close()
    kafka.restore()
    for outbox, relay in zip(cluster.outboxes, relays, strict=True):
        assert outbox.wait_complete().duplicates == 0
        assert relay.wait_ready().stop() == 0


def test_failover_without_a_synced_slot_is_a_gap(new_cluster, new_outbox):
    cluster = new_cluster()
    outbox = cluster.add_outbox(new_outbox(cluster.primary))
    relay = outbox.start(proxied=True)
    outbox.kafka.drop_traffic()
    outbox.insert_event(1)
    cluster.wait_replayed()
    cluster.fail_over()
    outbox.insert_event(2)
    assert relay.wait() == 66
    assert outbox.name in relay.wait_for_log("events may be missing")
    assert outbox.db.get_slot(outbox.name) is None
    outbox.call("init", "--new-slot", "--existing-rows", "send", "--order-by", "id")
    outbox.insert_event(3)
    outbox.drain()
    assert outbox.read_ids() == [1, 2, 3]


def test_only_events_sent_after_the_timeline_switch_point_are_reported(new_cluster, new_outbox):
    """The position comes from memory, or from the checkpoint of a relay that was restarted."""
    cluster = new_cluster(at_least=17)
    idle, sent, idle_exactly_once, sent_exactly_once = (
        cluster.add_outbox_with_failover_slot(new_outbox(cluster.primary)) for _ in range(4)
    )
    idle_exactly_once.set_exactly_once(), sent_exactly_once.set_exactly_once()
    relays = {outbox: outbox.start() for outbox in cluster.outboxes}
    for outbox in cluster.outboxes:
        outbox.insert_event(1)
    cluster.sync_slots()
    cluster.primary.proxy.drop_traffic()
    sent.insert_event(2), sent_exactly_once.insert_event(2)
    old_end_lsn = idle.write_unrelated_wal(4000)
    for outbox in cluster.outboxes:
        outbox.wait_confirmed(old_end_lsn)
    assert relays[idle_exactly_once].stop() == relays[sent_exactly_once].stop() == 0

    cluster.fail_over()
    assert max(outbox.insert_event(3) for outbox in cluster.outboxes) < old_end_lsn
    assert idle.read_ids(2) == [1, 3]
    assert relays[idle].wait_ready().stop() == 0
    idle_exactly_once.call("check")
    idle_exactly_once.drain()
    assert idle_exactly_once.read_ids() == [1, 3]

    relays[sent].wait_state("halted").wait_reason("the database has lost")
    for command in ("check", "run"):
        assert "the database has lost" in sent_exactly_once.call(command, code=66).log
    assert_remains_true(
        lambda: sent.read_ids() == sent_exactly_once.read_ids() == [1, 2], 0.3, "nothing is sent"
    )
    assert relays[sent].stop() == 66
    assert "the database has lost" in sent.call("run", code=66).log
    sent.call("init", "--accept-gap")
    sent_exactly_once.call("run", "--retire-checkpoint")
    for outbox in (sent, sent_exactly_once):
        outbox.drain()
        assert [number for number in outbox.read_ids() if number != 1] == [2, 3]


def test_a_relay_that_reads_from_a_standby_survives_its_promotion(
    new_cluster, new_outbox, exactly_once
):
    cluster = new_cluster(at_least=16)
    outbox = cluster.add_outbox_on_standby(
        new_outbox(cluster.primary).set_exactly_once(exactly_once)
    )
    relay = outbox.start()
    Database(cluster.primary, outbox.db.name).run_sql("SELECT insert_event(1)")
    assert outbox.read_ids(1) == [1]
    cluster.primary.crash()
    outbox.db.run_sql("SELECT pg_promote(wait => false)")

    def try_insert():
        with contextlib.suppress(psycopg.errors.ReadOnlySqlTransaction):
            return outbox.insert_event(2)

    outbox.wait_confirmed(wait_until(try_insert, "the promotion"))
    outbox.db.run_sql("SELECT pg_terminate_backend(%s)", [outbox.get_slot().pid])
    outbox.wait_confirmed(outbox.insert_event(3))
    assert relay.stop() == 0
    outbox.insert_event(4)
    outbox.drain()
    assert outbox.read_ids() == [1, 2, 3, 4]


@pytest.mark.parametrize("recovery", ["reconnect", "reconnect exactly once", "kill exactly once"])
def test_an_undetected_promotion_reports_no_gap(new_cluster, new_outbox, recovery):
    cluster = new_cluster(at_least=16)
    outbox = cluster.add_outbox_on_standby(
        new_outbox(cluster.primary).set_exactly_once("once" in recovery)
    )
    proxy, dropped = cluster.standby.proxy, []
    relay = outbox.start("--postgres", outbox.db.get_conninfo(port=proxy.port))
    Database(cluster.primary, outbox.db.name).run_sql("SELECT insert_event(1)")
    assert outbox.read_ids(1) == [1]

    def drop_next_status_query(connection, is_request, data):
        if is_request and b"EXECUTE walpost_poll" in data:
            connection.drop_requests = True
            dropped.append(connection)
        return data

    proxy.interceptor = drop_next_status_query
    relay.wait_for(lambda: dropped, "a slot status query")
    cluster.fail_over()
    outbox.wait_sent(outbox.insert_event(2))
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: outbox.read_ids() == [1, 2], timeout=1)  # lets it send early

    if "kill" in recovery:
        relay.kill()
    proxy.restore()
    if "kill" in recovery:
        relay = outbox.start()
    lsn = outbox.insert_event(3)
    relay.wait_for(
        lambda: outbox.get_slot().confirmed >= lsn or relay.is_in_state("halted"), "the outcome"
    )
    assert relay.stop() == 0
    assert outbox.read_ids() == [1, 2, 3]
