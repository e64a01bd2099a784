"""walpost retains no WAL that it does not need, and never blocks Postgres."""

import pytest

from stack import assert_remains_true, wait_until

INSERT_WIDE_ROWS = """INSERT INTO outbox SELECT nextval('event_ids'), 'order', 'k' || n % 10,
    to_jsonb(repeat('x', 8000)) FROM generate_series(1, 1500) n"""


def test_wal_kept_for_a_stopped_relay_is_reported_and_then_released(outbox, exactly_once):
    server = outbox.set_exactly_once(exactly_once).db.server
    outbox.insert_event(1)
    outbox.drain()
    for _ in range(2):
        server.run_sql("SELECT pg_logical_emit_message(true, 'other', 'x'), pg_switch_wal()")
    lsn = outbox.db.get_lsn()
    relay = outbox.start()
    relay.wait_for_log("max_slot_wal_keep_size is unlimited")

    def is_wal_released():
        server.run_sql("CHECKPOINT")
        return outbox.get_slot().restart >= lsn

    wait_until(is_wal_released, "the WAL to be released")
    relay.wait_for(lambda: 0 < relay.get_metric("slot_retained_bytes") < 1 << 20, "the metric")
    assert outbox.read_ids() == [1]


def test_back_pressure_keeps_the_connection_and_bounds_the_buffer(outbox):
    outbox.set_sender_timeout(4)
    relay = outbox.start("--max-buffer", "256kB", proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    walsender_pid = outbox.get_slot().pid
    outbox.kafka.drop_traffic()
    outbox.db.run_sql(INSERT_WIDE_ROWS)
    relay.wait_for(lambda: relay.get_metric("buffer_bytes") >= 256 << 10, "the buffer to fill")
    assert_remains_true(lambda: outbox.get_slot().pid == walsender_pid, 6, "the stream stays open")
    assert relay.get_metric("buffer_bytes") < (256 << 10) + 10_000
    assert relay.get_metric("oldest_undelivered_age_seconds") > 5
    outbox.kafka.restore()
    assert outbox.wait_complete().duplicates == 0
    assert outbox.get_slot().pid == walsender_pid


def test_a_huge_transaction_on_another_table_causes_no_reconnect(outbox):
    outbox.set_sender_timeout(4)
    outbox.env["PGOPTIONS"] += " -c logical_decoding_work_mem=1MB"
    relay = outbox.start()
    outbox.db.run_sql(
        "INSERT INTO unrelated SELECT '' FROM generate_series(1, 500000); SELECT insert_event(1)"
    )
    assert outbox.read_ids(1) == [1]
    assert relay.get_metric("postgres_reconnects_total") == 0


@pytest.mark.parametrize("mode", ["fast", "smart"])
def test_postgres_shuts_down_while_kafka_is_unreachable(new_outbox, postgres, kafka, mode):
    """A walsender blocks shutdown until its client confirms all WAL or disconnects."""
    idle, waiting, full, exactly_once_outbox = (new_outbox() for _ in range(4))
    idle.start()
    idle.start().wait_state("standby")
    waiting.start("--after-publish", "delete", proxied=True)
    blocked = full.start("--max-buffer", "64kB", proxied=True)
    exactly_once_outbox.set_exactly_once().start(proxied=True)
    waiting.wait_confirmed(waiting.insert_event(1))
    kafka.drop_traffic()
    for outbox in (idle, waiting, exactly_once_outbox):
        outbox.insert_event(2)
    full.db.run_sql(INSERT_WIDE_ROWS)
    blocked.wait_for(lambda: blocked.get_metric("buffer_bytes") >= 64 << 10, "the buffer to fill")
    postgres.stop(mode, timeout=30)

    postgres.start()
    kafka.restore()
    assert waiting.read_ids(2) == [1, 2]
    idle.wait_complete()  # its standby relay may acquire the slot, and repeat the last event
    for outbox in (full, exactly_once_outbox):
        assert outbox.wait_complete().duplicates == 0


def test_a_migration_can_lock_and_rewrite_the_outbox(outbox):
    relay = outbox.start()
    outbox.insert_event(1)
    with outbox.db.connect(autocommit=False) as migration:
        migration.execute("SET lock_timeout = '20s'; LOCK outbox; SELECT insert_event(2)")
        assert relay.stop() == 0
        relay = outbox.start()
        migration.execute("ALTER TABLE outbox ALTER payload TYPE text; SELECT insert_event(3)")
    outbox.db.run_sql("VACUUM FULL outbox")
    outbox.wait_confirmed(outbox.insert_event(4))
    assert outbox.read_ids() == [1, 2, 3, 4]
    assert relay.is_ready()
