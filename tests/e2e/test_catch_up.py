"""A large backlog is read in bulk, and every guarantee holds across both mode switches."""

import contextlib
import re
import threading

import pytest

from stack import Outbox, Proxy, Writers, assert_remains_true, parse_lsn, wait_until

BULK_READ_MESSAGE = "reading the backlog in bulk"
STREAMING_MESSAGE = "streaming the backlog"
CATCH_UP_END_MESSAGE = "the backlog is read"
BULK_READ_QUERY = re.compile(rb"binary_changes\('\w+', '(\w+/\w+)'")  # captures the end LSN

# However slow the broker is, a buffer this large never causes back-pressure.
CATCH_UP_FLAGS = ("--catch-up-after", "1MB", "--max-buffer", "1GB")


def write_backlog(outbox, commit_count=1500, snapshots=False):
    """Each commit has 10 events and 100 unrelated rows. `snapshots` lets restart_lsn advance."""
    outbox.db.run_sql(
        f"""DO $$ BEGIN
        SET synchronous_commit = off;
        FOR i IN 1 .. {commit_count} LOOP
            INSERT INTO outbox (id, aggregate_type, aggregate_id, payload)
            SELECT nextval('event_ids'), 'order', 'backlog' || n % 7, jsonb_build_object('n', n)
            FROM generate_series(1, 10) n;
            INSERT INTO unrelated SELECT 'x' FROM generate_series(1, 100);
            COMMIT;
            IF {snapshots} AND i % 40 = 0 THEN CHECKPOINT; END IF;
        END LOOP; END $$"""
    )
    outbox.db.run_sql("SET synchronous_commit = local; INSERT INTO unrelated VALUES ('flushed')")


def start_catch_up(
    outbox, *flags, until=BULK_READ_MESSAGE, write=write_backlog, on_poll=lambda: None, **options
):
    """Return a relay that has reached `until`: a log fragment or a threading.Event.

    If the stream consumes the backlog first, retry with a backlog twice as large.
    """

    def has_reached_condition(relay):
        return until in relay.log if isinstance(until, str) else until.is_set()

    outbox.kafka.create_topics(outbox.get_topic(), partitions=3)
    for attempt in range(6):
        write(outbox, 1500 << attempt)
        end_lsn = outbox.db.get_lsn()
        relay = outbox.start(*CATCH_UP_FLAGS, *flags, ready=False, **options)

        def has_finished_attempt(relay=relay, end_lsn=end_lsn):
            on_poll()
            return (
                has_reached_condition(relay)
                or not relay.running
                or outbox.get_slot().confirmed >= end_lsn
            )

        wait_until(has_finished_attempt, "the backlog to be read")
        if has_reached_condition(relay):
            return relay
        assert relay.stop() == 0
    raise AssertionError(f"no relay reached {until!r}:\n{relay.log}")


def intercept_postgres(outbox, enter_context, interceptor):
    """Return the flags that route a relay's Postgres traffic through `interceptor`."""
    proxy = enter_context(Proxy(outbox.db.server.port))
    proxy.interceptor = interceptor
    return "--postgres", outbox.db.get_conninfo(port=proxy.port)


def count_temporary_slots(outbox):
    return outbox.db.query_value(
        "SELECT count(*) FROM pg_replication_slots"
        " WHERE temporary AND database = current_database()"
    )


@pytest.mark.parametrize("exactly_once", [False, True], ids=["default", "exactly-once"])
def test_mode_switches_cause_no_loss_duplicate_or_reordering(outbox, exactly_once):
    relay = start_catch_up(outbox.set_exactly_once(exactly_once))
    standby = outbox.start(*CATCH_UP_FLAGS)
    with Writers(outbox.db.get_conninfo()) as writers:
        relay.wait_for_log(CATCH_UP_END_MESSAGE)
        writers.wait_commits(50)
    assert outbox.wait_complete().duplicates == 0
    wait_until(lambda: count_temporary_slots(outbox) == 0, "the temporary slots to be dropped")
    assert "streaming from" not in standby.log


def test_a_stream_started_ahead_is_discarded_if_the_last_range_fails(outbox, enter_context):
    end_lsns, started_ahead = {}, threading.Event()

    def is_last_range(proxy_connection):
        def is_order_known():
            return started_ahead.is_set() or end_lsns[proxy_connection] < max(end_lsns.values())

        with contextlib.suppress(TimeoutError):
            wait_until(is_order_known, timeout=10)
        return started_ahead.is_set() and end_lsns[proxy_connection] == max(end_lsns.values())

    def truncate_last_range(proxy_connection, is_request, data):
        if match := BULK_READ_QUERY.search(data):
            end_lsns[proxy_connection] = parse_lsn(match[1].decode())
            outbox.insert_events(1)  # the stream starts ahead only if WAL follows the last range
        elif match := re.search(rb"START_REPLICATION .* LOGICAL (\w+/\w+)", data):
            if end_lsns and parse_lsn(match[1].decode()) >= max(end_lsns.values()):
                started_ahead.set()
        elif proxy_connection in end_lsns and b"COPY " in data and len(data) > 1000:
            proxy_connection.client.sendall(data[: len(data) // 2])
            if is_last_range(proxy_connection):
                proxy_connection.close()
            return data[len(data) // 2 :]
        return data

    def write_attempt(outbox, commit_count):
        started_ahead.clear()
        write_backlog(outbox, commit_count)

    # A catch-up that ends for any other reason is inconclusive, and is retried.
    disconnect_message = f"{STREAMING_MESSAGE}, not reading it in bulk: lost the connection"
    start_catch_up(
        outbox,
        *intercept_postgres(outbox, enter_context, truncate_last_range),
        until=disconnect_message,
        write=write_attempt,
    )
    assert started_ahead.is_set()
    assert outbox.wait_complete().duplicates == 0


def test_the_first_range_ends_after_the_stream_position(outbox, enter_context):
    stream_progress, end_lsns, query_sent = {}, [], threading.Event()

    def delay_connection(connection, is_request, data):
        if b"SET work_mem" in data and not stream_progress:
            stream_progress["lsn"] = (2 * outbox.get_slot().confirmed + outbox.db.get_lsn()) // 3
            wait_until(
                lambda: outbox.get_slot().confirmed >= stream_progress["lsn"],
                "the stream to advance",
            )
        elif match := BULK_READ_QUERY.search(data):
            end_lsns.append(parse_lsn(match[1].decode()))
            query_sent.set()
        return data

    def write_attempt(outbox, commit_count):
        stream_progress.clear()
        write_backlog(outbox, 4 * commit_count)

    start_catch_up(
        outbox,
        *intercept_postgres(outbox, enter_context, delay_connection),
        until=query_sent,
        write=write_attempt,
    )
    assert end_lsns[0] > stream_progress["lsn"]
    assert outbox.wait_complete().duplicates == 0


def test_an_unanswered_bulk_read_blocks_neither_shutdown_nor_delivery(new_outbox, enter_context):
    def start_unanswered_read(outbox):
        query_sent = threading.Event()

        def drop_bulk_read(connection, is_request, data):
            if BULK_READ_QUERY.search(data):
                connection.black_hole()
                query_sent.set()
            return data

        return start_catch_up(
            outbox, *intercept_postgres(outbox, enter_context, drop_bulk_read), until=query_sent
        )

    stopped, waiting = new_outbox(), new_outbox()
    # In this order, since a growing tablespace would end the unanswered read before its timeout.
    first = start_unanswered_read(stopped)
    assert first.stop() == 0
    relay = start_unanswered_read(waiting)
    assert "--drain-timeout" not in first.log
    stopped.call("run", "--until-caught-up")
    assert stopped.wait_complete().duplicates == 0
    relay.wait_for_log("a bulk read has had no answer")
    assert waiting.wait_complete().duplicates == 0


def test_large_events_are_streamed(outbox):
    def write_large_events(outbox, count):
        outbox.db.run_sql("ALTER TABLE outbox ALTER payload SET STORAGE EXTERNAL")
        outbox.db.run_sql(
            f"""DO $$ BEGIN FOR i IN 1 .. {count} LOOP
                INSERT INTO outbox (id, aggregate_type, aggregate_id, payload)
                VALUES (nextval('event_ids'), 'order', 'k', to_jsonb(repeat('x', 20000)));
                COMMIT;
            END LOOP; END $$"""
        )

    relay = start_catch_up(outbox, until="too large", write=write_large_events)
    assert outbox.wait_complete().duplicates == 0
    assert BULK_READ_MESSAGE not in relay.log


def test_a_clean_stop_in_bulk_sends_no_duplicate_and_leaves_no_slot(outbox):
    assert start_catch_up(outbox).stop() == 0
    wait_until(lambda: count_temporary_slots(outbox) == 0, "the temporary slots to be dropped")
    outbox.call("run", "--until-caught-up", *CATCH_UP_FLAGS)
    assert outbox.wait_complete().duplicates == 0


def test_the_slot_does_not_advance_in_bulk_while_kafka_is_unreachable(outbox):
    relay = start_catch_up(outbox, proxied=True)
    outbox.kafka.drop_traffic()
    lsn = outbox.insert_event(1, key="last")
    assert_remains_true(lambda: outbox.get_slot().confirmed < lsn, 2, "the slot does not advance")
    relay.kill()
    wait_until(lambda: count_temporary_slots(outbox) == 0, "the temporary slots to be dropped")
    outbox.start(*CATCH_UP_FLAGS)
    outbox.wait_complete()


def test_cleanup_deletes_rows_that_were_read_in_bulk(outbox):
    start_catch_up(outbox, "--after-publish", "delete")
    wait_until(lambda: outbox.db.query_value("SELECT count(*) FROM outbox") == 0, "an empty table")
    written_lsn = outbox.db.query_value("SELECT last_value - 1000000000 + 1 FROM event_ids")
    assert len(outbox.read()) == written_lsn


def test_postgres_shuts_down_in_bulk_with_walpost_unable_to_deliver(new_outbox, new_postgres):
    outbox = new_outbox(postgres=new_postgres())
    start_catch_up(outbox, proxied=True)
    outbox.kafka.drop_traffic()
    outbox.db.server.stop("fast")
    outbox.db.server.start()
    outbox.kafka.restore()
    assert outbox.wait_complete().duplicates == 0


def test_the_last_free_slot_is_not_used(new_outbox, new_postgres):
    outbox = new_outbox(postgres=new_postgres({"max_replication_slots": 3}))
    relay = start_catch_up(outbox, until="max_replication_slots")
    assert outbox.wait_complete().duplicates == 0
    assert BULK_READ_MESSAGE not in relay.log
    assert relay.log.count(STREAMING_MESSAGE) == 1


def test_a_role_that_may_not_copy_a_slot_streams(outbox, name):
    outbox.db.run_sql(f"CREATE ROLE {name} LOGIN REPLICATION")
    outbox.db.run_sql(
        "REVOKE EXECUTE ON FUNCTION pg_copy_logical_replication_slot(name, name, boolean)"
        " FROM PUBLIC"
    )
    relay = start_catch_up(
        outbox, "--postgres", outbox.db.get_conninfo(user=name), until=STREAMING_MESSAGE
    )
    assert outbox.wait_complete().duplicates == 0
    assert "permission denied" in relay.log


def test_catch_up_can_be_turned_off(outbox):
    write_backlog(outbox)
    relay = outbox.call("run", "--until-caught-up", "--catch-up", "off", *CATCH_UP_FLAGS)
    assert "backlog" not in relay.log
    outbox.wait_complete()


def test_a_missing_publication_is_a_gap_in_bulk_too(new_outbox, new_postgres):
    outbox = new_outbox(postgres=new_postgres(at_least=18))
    write_backlog(outbox, 6000)
    before = outbox.get_committed_events()
    outbox.db.run_sql(f"DROP PUBLICATION {outbox.name}")
    lsn = outbox.insert_event(1)
    outbox.db.run_sql(
        f"CREATE PUBLICATION {outbox.name} FOR TABLE outbox WITH (publish = 'insert')"
    )
    write_backlog(outbox, 500)
    relay = outbox.call("run", *CATCH_UP_FLAGS, code=66)
    assert "did not exist" in relay.log
    assert outbox.get_slot().confirmed < lsn
    assert {record.id for record in outbox.read()} <= {event.id for event in before}


def test_bulk_reads_wait_for_synchronized_standby_slots(new_outbox, new_postgres):
    postgres = new_postgres(at_least=17)
    outbox = new_outbox(postgres=postgres)
    outbox.drop_slot()
    outbox.db.run_sql(
        "SELECT pg_create_logical_replication_slot(%s, 'pgoutput', false, false, true)",
        [outbox.name],
    )
    postgres.run_sql("SELECT pg_create_physical_replication_slot('replica', true)")
    postgres.configure(synchronized_standby_slots="replica")

    def advance_standby_slot():
        postgres.run_sql(
            "SELECT pg_replication_slot_advance('replica', pg_current_wal_flush_lsn())"
        )

    relay = start_catch_up(
        outbox,
        write=lambda outbox, count: write_backlog(outbox, 2 * count),
        on_poll=advance_standby_slot,
    )
    outbox.insert_event(1, key="unreplicated")
    wait_until(
        lambda: CATCH_UP_END_MESSAGE in relay.log or STREAMING_MESSAGE in relay.log,
        "the catch-up to end",
    )
    assert_remains_true(lambda: 1 not in outbox.read_ids(), 1, "the event waits for the standby")
    advance_standby_slot()
    assert outbox.wait_complete().duplicates == 0


@pytest.mark.parametrize("server", ["patched", "rejecting", "unpatched"])
def test_retained_wal_shrinks_before_a_long_catch_up_ends(
    new_outbox, new_postgres, enter_context, server
):
    """The relay calls pg_replication_slot_advance if safe and permitted, or else reconnects."""
    outbox = new_outbox(postgres=new_postgres())
    end_lsns, advances, read_blocked, read_released = [], [], threading.Event(), threading.Event()
    streams, written_lsn = [], []

    def block_fifth_short_range(connection, is_request, data):
        if b"server_version\0" in data:
            digit = b"0" if server == "unpatched" else b"9"
            return re.sub(rb"(?<=server_version\0\d\d\.)\d+", lambda n: digit * len(n[0]), data)
        if b"slot_advance" in data:
            advances.append(data)
            return data.replace(b"advance", b"refused") if server == "rejecting" else data
        if b"AS max_readable_lsn" in data:
            max_readable_lsn = min(
                max([*end_lsns, outbox.get_slot().confirmed]) + (6 << 20), outbox.db.get_lsn()
            )
            flush_lsn_call = b"pg_catalog.pg_current_wal_flush_lsn()"
            return data.replace(
                flush_lsn_call,
                f"'0/0'::pg_lsn + {max_readable_lsn}".encode().ljust(len(flush_lsn_call)),
            )
        if b"START_REPLICATION" in data:
            streams.append(connection)
        elif is_request and connection.drop_replies and data.startswith(b"d"):
            # A walsender that is still reading would free some WAL by itself.
            outbox.wait_sent(written_lsn[0])
        elif match := BULK_READ_QUERY.search(data):
            streams[0].drop_replies = True
            end_lsns.append(parse_lsn(match[1].decode()))
            if len(end_lsns) == 5:
                read_blocked.set()
                read_released.wait(60)
        return data

    def write_attempt(outbox, commit_count):
        end_lsns.clear()
        streams.clear()
        write_backlog(outbox, 4 * commit_count, snapshots=True)
        written_lsn[:] = [outbox.db.get_lsn()]

    flags = intercept_postgres(outbox, enter_context, block_fifth_short_range)
    relay = start_catch_up(outbox, *flags, until=read_blocked, write=write_attempt)
    has_advanced_query = (
        "SELECT restart_lsn - '0/0' > %s FROM pg_replication_slots WHERE slot_name = %s"
    )
    wait_until(
        lambda: outbox.db.query_value(has_advanced_query, [end_lsns[2], outbox.name]),
        "restart_lsn to advance",
    )
    is_advance_always_safe = int(outbox.db.query_value("SHOW server_version_num")) >= 180000
    assert bool(advances) == (is_advance_always_safe or server != "unpatched")
    assert CATCH_UP_END_MESSAGE not in relay.log
    assert STREAMING_MESSAGE not in relay.log.partition(BULK_READ_MESSAGE)[2]
    read_released.set()
    assert outbox.wait_complete().duplicates == 0


def test_an_unconvertible_byte_in_a_bulk_read_is_one_bad_event(new_database, kafka, name):
    database = new_database(name, "ENCODING WIN1252 TEMPLATE template0")
    outbox = Outbox(database, kafka, name).create()

    def write_backlog_with_bad_event(outbox, commit_count):
        write_backlog(outbox, commit_count * 2 // 3)
        database.run_sql(
            "SELECT insert_event(nextval('event_ids'), 'other', convert_from(key, 'WIN1252'))"
            " FROM unnest(ARRAY['\\x9d', '\\x80']::bytea[]) key"
        )
        write_backlog(outbox, commit_count // 3)

    relay = start_catch_up(
        outbox, "--dead-letter-topic", f"{name}_dead", write=write_backlog_with_bad_event
    )
    outbox.wait_confirmed()
    assert {record.key for record in kafka.read(prefix=outbox.get_topic("other"))} == {"€".encode()}
    assert "WIN1252 with no equivalent" in relay.log
    assert "SQLSTATE 22P05" not in relay.log
