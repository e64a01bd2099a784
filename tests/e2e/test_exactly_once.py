"""--exactly-once, as a read_committed consumer sees it. See also the `exactly_once` fixture."""

import pytest

from stack import Proxy, assert_remains_true
from stack.interceptors import drop_traffic_at

END_TXN = 26


@pytest.fixture
def outbox(outbox):
    return outbox.set_exactly_once()


def wait_for_uncommitted_records(outbox, count):
    """Wait until the topics hold `count` records, committed or not."""
    with outbox.kafka.create_reader(
        prefix=outbox.prefix, isolation_level="read_uncommitted"
    ) as reader:
        reader.read_until(lambda records: len(records) >= count, f"{count} uncommitted records")


def test_a_transaction_is_atomic_across_topics(outbox):
    drop_traffic_at(outbox.kafka, b'{"n": 600}')
    relay = outbox.start("--max-buffer", "32kB", proxied=True)
    outbox.wait_confirmed(outbox.insert_event(0))
    outbox.db.run_sql(
        "SELECT insert_event(n, 'type' || n % 3, n::text) FROM generate_series(1, 600) n"
    )
    lsn = outbox.db.get_lsn()
    wait_for_uncommitted_records(outbox, 500)
    assert outbox.read_ids() == [0]
    relay.kill()
    assert outbox.get_slot().confirmed < lsn
    outbox.drain()
    assert outbox.wait_complete().duplicates == 0


def test_small_transactions_are_batched_in_one_kafka_transaction(outbox):
    outbox.db.run_sql(
        "DO $$ BEGIN FOR n IN 1..2000 LOOP PERFORM insert_event(n); COMMIT; END LOOP; END $$"
    )
    relay = outbox.start()
    assert outbox.wait_complete().duplicates == 0
    assert 0 < relay.get_metric("kafka_transactions_total") < 200


def test_a_transaction_too_long_for_kafka_is_split_and_resumed(outbox):
    outbox.kafka.create_topics(outbox.get_topic())
    outbox.kafka.brokers[0].proxy.delay(0.03)
    flags = ["-X", "transaction.timeout.ms=3000", "--max-buffer", "4kB"]
    outbox.insert_events(5000)
    lsn = outbox.db.get_lsn()
    relay = outbox.start(*flags, proxied=True)
    relay.wait_for_log("is split")
    assert len(outbox.read(1)) < 5000
    relay.kill()
    assert outbox.get_slot().confirmed < lsn

    assert "inside a transaction" in outbox.call("run", "--messages", "events", code=78).log
    outbox.drain()
    assert outbox.wait_complete().duplicates == 0


def test_a_transaction_whose_rows_fit_the_buffer_alone_is_not_split(outbox):
    # Until the first cleanup, the buffer has capacity for the entries of about 445 rows.
    for rows in (50, 420, 50, 420):
        outbox.insert_events(rows)
    committed = outbox.get_committed_events()
    flags = ["--after-publish", "delete", "--max-buffer", "64kB"]
    assert "is split" not in outbox.call("run", "--until-caught-up", *flags).log
    assert outbox.wait_complete(committed).duplicates == 0


def test_an_outage_longer_than_the_transaction_timeout_splits_nothing(outbox):
    outbox.kafka.create_topics(outbox.get_topic())
    drop_traffic_at(outbox.kafka, b'{"n": 300}')
    flags = ["-X", "transaction.timeout.ms=8000", "--max-buffer", "32kB"]
    relay = outbox.start(*flags, proxied=True)
    outbox.insert_events(600)
    relay.wait_not_ready()
    outbox.kafka.restore()
    assert len(outbox.read(1)) > 0
    assert outbox.wait_complete().duplicates == 0
    assert "is split" not in relay.log


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_sigkill_during_a_commit_causes_no_loss_or_duplicate(outbox, lost):
    sent, commits = [], []

    def drop_commit(connection, is_request, data):
        if is_request and b'{"n": 2}' in data:
            sent.append(connection)
        elif is_request and sent and int.from_bytes(data[4:6], "big") == END_TXN:
            connection.drop_replies, connection.drop_requests = True, lost == "request"
            commits.append(connection)
        return data

    outbox.set_sender_timeout(4)
    relay = outbox.start(proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    walsender_pid = outbox.get_slot().pid
    outbox.kafka.brokers[0].proxy.interceptor = drop_commit
    lsn = outbox.insert_event(2)
    relay.wait_for(lambda: commits, "the commit")
    if lost == "reply":
        assert outbox.read_ids(2) == [1, 2]
    else:
        relay.wait_reason("commit")
        assert outbox.get_slot().pid == walsender_pid, "status updates stopped during the commit"
    # The next transaction is written meanwhile, but must not be committed before this one.
    outbox.insert_event(3)
    wait_for_uncommitted_records(outbox, 3)
    assert_remains_true(lambda: 3 not in outbox.read_ids(), 1, "the next commit to wait")
    assert outbox.get_slot().confirmed < lsn
    relay.kill()
    outbox.insert_event(4)
    outbox.drain()
    assert outbox.read_ids(4) == [1, 2, 3, 4]


def test_a_replaced_relay_is_fenced(outbox, enter_context):
    proxy = enter_context(Proxy(outbox.db.server.port))
    old = outbox.start("--postgres", outbox.db.get_conninfo(port=proxy.port), proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    new = outbox.start().wait_state("standby")
    outbox.kafka.drop_traffic()
    outbox.insert_event(2)
    old.wait_for(lambda: old.get_metric("buffer_bytes"), "the event to be queued")
    proxy.black_hole()
    outbox.db.run_sql("SELECT pg_terminate_backend(%s)", [outbox.get_slot().pid])
    assert outbox.read_ids(2) == [1, 2]

    outbox.kafka.restore()
    old.wait_state("standby").wait_ready()
    outbox.wait_confirmed(outbox.insert_event(3))
    assert outbox.read_ids(3) == [1, 2, 3]
    assert new.get_metric("kafka_recoveries_total") == 0


def test_a_bad_event_blocks_its_whole_transaction(outbox):
    outbox.insert_event(1)
    outbox.db.run_sql("SELECT insert_event(2), insert_event(3, 'not legal!'), insert_event(4)")
    lsn = outbox.db.get_lsn()
    outbox.insert_event(5)
    for _ in range(2):
        assert 'event "3"' in outbox.call("run", code=65).log
        assert outbox.read_ids(1) == [1]
        assert outbox.get_slot().confirmed < lsn
    outbox.drain("--topic", outbox.get_topic())
    assert outbox.read_ids(5) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "flags", [(), ("--partition-column", "part")], ids=["keyed", "partition-column"]
)
def test_a_missing_topic_defers_its_transaction_and_blocks_no_consumer(outbox, flags):
    outbox.db.run_sql("ALTER TABLE outbox ADD part int DEFAULT 0")
    outbox.kafka.create_topics(outbox.get_topic())
    outbox.insert_event(1)
    outbox.db.run_sql("SELECT insert_event(2), insert_event(3, 'new')")
    outbox.insert_event(4)
    relay = outbox.start("-X", "allow.auto.create.topics=false", *flags, ready=False)
    relay.wait_reason(outbox.get_topic("new"))
    assert outbox.read_ids(1) == [1]

    producer = outbox.kafka.create_producer()
    producer.produce(
        outbox.get_topic(), key="k", headers={"id": "99"}, **({"partition": 0} if flags else {})
    )
    producer.flush()
    assert outbox.read_ids(2) == [1, 99]
    relay.wait_reason(outbox.get_topic("new"))

    outbox.kafka.create_topics(outbox.get_topic("new"))
    assert sorted(outbox.read_ids(5)) == [1, 2, 3, 4, 99]
    relay.wait_ready()


@pytest.mark.parametrize("slot_change", ["recreated", "advanced"])
def test_a_slot_advanced_externally_is_a_gap(outbox, slot_change):
    outbox.insert_event(1)
    outbox.drain()
    outbox.insert_event(2)
    if slot_change == "recreated":
        outbox.drop_slot()
        outbox.create_slot()
    else:
        outbox.db.run_sql(
            "SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [outbox.name]
        )
    lsn = outbox.insert_event(3)
    for _ in range(2):
        line = outbox.call("run", code=66).wait_for_log("events may be missing")
        assert "walpost replay" in line and "--retire-checkpoint" in line
    assert line.partition("error: ")[2] in outbox.call("check", code=66).log
    assert outbox.get_slot().confirmed < lsn

    outbox.call("replay", "--where", "id = 2", "--order-by", "id")
    outbox.call("run", "--retire-checkpoint")
    outbox.call("check")
    outbox.drain()
    assert outbox.read_ids(3) == [1, 2, 3]


def test_check_reports_no_gap_and_does_not_fence_a_busy_relay(outbox, writers):
    relay = outbox.start()
    writers.wait_commits(20)
    outbox.kafka.brokers[0].proxy.delay(0.02)  # the LSNs advance between the reads of `check`
    for _ in range(3):
        assert "missing" not in outbox.call("check", proxied=True).log
    assert (
        relay.get_metric("kafka_recoveries_total")
        == relay.get_metric("postgres_reconnects_total")
        == 0
    )


def test_an_idle_outbox_advances_its_slot_and_reports_no_gap(outbox):
    relay = outbox.start()
    outbox.wait_confirmed(outbox.write_unrelated_wal(1000))
    relay.kill()
    relay = outbox.start()
    outbox.wait_confirmed(outbox.write_unrelated_wal(1000))
    assert relay.is_ready()


def test_an_idle_position_waits_for_its_checkpoint(outbox):
    relay = outbox.start(proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.kafka.drop_traffic()
    lsn = outbox.write_unrelated_wal(1000)
    assert_remains_true(lambda: outbox.get_slot().confirmed < lsn, 3, "the slot does not advance")
    relay.kill()
    outbox.drain()


def test_enabling_and_disabling_exactly_once_causes_no_duplicate(outbox, writers):
    for is_exactly_once in (False, True, True, False, True):
        if not is_exactly_once:
            outbox.set_exactly_once(False).call("run", "--retire-checkpoint")
        relay = outbox.set_exactly_once(is_exactly_once).start()
        writers.wait_commits(40)
        assert relay.stop() == 0
        assert "missing" not in relay.log
    writers.close()
    outbox.drain()
    assert outbox.wait_complete().duplicates == 0


def test_retiring_moves_a_slot_that_is_behind_its_checkpoint(outbox):
    outbox.insert_event(1)
    relay = outbox.start()
    assert "in use" in outbox.call("run", "--retire-checkpoint", code=78).log
    outbox.wait_confirmed(lsn := outbox.insert_event(2))
    relay.kill()
    outbox.db.server.restart("immediate")
    assert outbox.get_slot().confirmed < lsn
    outbox.insert_event(3)
    outbox.set_exactly_once(False).call("run", "--retire-checkpoint")
    outbox.drain()
    assert outbox.read_ids(3) == [1, 2, 3]


def test_a_crash_of_both_postgres_and_walpost_causes_no_duplicate(outbox, writers):
    for crash_together in (True, False, True):
        relay = outbox.start()
        writers.wait_commits(50)
        outbox.db.server.restart("immediate")
        if not crash_together:
            outbox.wait_confirmed()
        relay.kill()
    writers.close()
    outbox.drain()
    assert outbox.wait_complete().duplicates == 0
