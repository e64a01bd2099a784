"""The cost of bad events in duplicates, recoveries and memory.

TEST_FULL_SIZE=1 with `pytest -s` measures 1, 10 and 100 bad events among 100,000.
"""

import os
import re
import resource
import time

import pytest

from stack import wait_until
from stack.commands import list_dead_letters

TABLE = """CREATE TABLE outbox (
    id bigint, aggregate_type text DEFAULT 'order', aggregate_id text DEFAULT 'k', payload text,
    created timestamptz DEFAULT now(), headers jsonb)"""
MB = 1 << 20
CHART_MEMORY_LIMIT_BYTES = 256 * MB

IS_FULL_SIZE = bool(os.environ.get("TEST_FULL_SIZE"))
EVENT_COUNT = 100_000 if IS_FULL_SIZE else 4000
TRANSACTION_SIZE = 2000
BAD_COUNTS = [1, 10, 100] if IS_FULL_SIZE else [2]


@pytest.fixture
def outbox(empty_outbox, name):
    empty_outbox.env["WALPOST_DEAD_LETTER_TOPIC"] = f"{name}-dead-letters"
    return empty_outbox.create(TABLE)


def get_dead_letter_ids(outbox):
    return [int(item["id"]) for item in list_dead_letters(outbox)]


def count_rejections(relay):
    return len(re.findall("Kafka refused (the|an?) (batch|event)", relay.log))


def insert_large_event(outbox, event_id, size_bytes):
    outbox.db.run_sql(
        "INSERT INTO outbox (id, payload) VALUES (%s, repeat('x', %s))", [event_id, size_bytes]
    )


@pytest.mark.parametrize("bad_count", BAD_COUNTS)
@pytest.mark.parametrize("cause", ["null-key", "timestamp"])
def test_bad_events_repeat_few_others(outbox, exactly_once, cause, bad_count):
    """walpost finds the null keys itself. Only the broker rejects the timestamps."""
    config = {"cleanup.policy": "compact", "message.timestamp.before.max.ms": 86_400_000}
    outbox.kafka.create_topics(outbox.get_topic(), config=config)
    interval = EVENT_COUNT // bad_count
    bad_ids = list(range(interval * 3 // 4, EVENT_COUNT, interval))
    ids_by_cause = [bad_ids, []] if cause == "null-key" else [[], bad_ids]
    with outbox.db.connect() as connection:
        for first_id in range(1, EVENT_COUNT, TRANSACTION_SIZE):
            connection.execute(
                "INSERT INTO outbox (id, aggregate_id, payload, created)"
                " SELECT n, CASE WHEN n <> ALL(%s::int[]) THEN 'k' || n END, 'p',"
                " CASE WHEN n = ANY(%s::int[]) THEN '2001-01-01' ELSE now() END"
                " FROM generate_series(%s::int, %s::int) n",
                [*ids_by_cause, first_id, first_id + TRANSACTION_SIZE - 1],
            )
            connection.commit()
    start_time = time.monotonic()
    outbox.set_exactly_once(exactly_once)
    relay = outbox.call("run", "--until-caught-up", "--timestamp", "created")
    duration = time.monotonic() - start_time

    records = outbox.read()
    ids = [int(record.id) for record in records]
    assert set(ids) == set(range(1, EVENT_COUNT + 1)) - set(bad_ids)
    assert get_dead_letter_ids(outbox) == bad_ids
    for partition in range(3):
        unique_ids = list(dict.fromkeys(int(r.id) for r in records if r.partition == partition))
        assert unique_ids == sorted(unique_ids)
    duplicate_count = len(ids) - len(set(ids))
    offset_count = sum(outbox.kafka.fetch_end_offsets(outbox.get_topic()).values())
    aborted_count = offset_count - len(ids)  # includes the transaction markers
    print(
        f"\n{cause}, {bad_count} bad of {EVENT_COUNT}, exactly once {exactly_once}:"
        f" {duplicate_count} duplicates, {aborted_count} aborted,"
        f" {count_rejections(relay)} rejections, {duration:.1f} s"
    )
    if cause == "null-key":
        assert (duplicate_count, count_rejections(relay)) == (0, 0)
    else:
        assert count_rejections(relay) <= 5 * bad_count
        assert duplicate_count <= (0 if exactly_once else EVENT_COUNT)
        assert aborted_count <= (1 + bad_count) * EVENT_COUNT


def test_a_low_size_limit_keeps_order_and_causes_one_rejection(outbox):
    outbox.kafka.create_topics(outbox.get_topic(), config={"max.message.bytes": 2000})
    outbox.db.run_sql(
        "INSERT INTO outbox (id, payload)"
        " SELECT n, repeat('x', CASE WHEN n % 100 = 0 THEN 3000 ELSE 100 END)"
        " FROM generate_series(1, 500) n"
    )
    relay = outbox.call("run", "--until-caught-up")
    assert outbox.read_ids() == [n for n in range(1, 501) if n % 100]
    assert get_dead_letter_ids(outbox) == [100, 200, 300, 400, 500]
    assert count_rejections(relay) == 1

    requeue = outbox.call("dead-letters", "requeue", code=65)
    assert requeue.output == "requeued 0, still bad 5\n"


def test_a_colliding_topic_name_is_a_bad_event(outbox, exactly_once):
    outbox.set_exactly_once(exactly_once)
    outbox.db.run_sql("INSERT INTO outbox (id, aggregate_type) VALUES (1, 'order.line')")
    outbox.drain()
    outbox.db.run_sql(
        "INSERT INTO outbox (id, aggregate_type) VALUES (2, 'order_line'), (3, 'order.line')"
    )
    assert [record.id for record in outbox.drain()] == ["1", "3"]
    [dead_letter] = list_dead_letters(outbox)
    assert dead_letter["id"] == "2" and "differs only in '.' and '_'" in dead_letter["reason"]


def test_a_restart_at_a_bad_event_repeats_nothing(outbox, exactly_once):
    outbox.set_exactly_once(exactly_once)
    outbox.db.run_sql(
        "INSERT INTO outbox (id, aggregate_type) VALUES (1, 'order'), (2, 'a b'), (3, 'order')"
    )
    dead_letter_topic = outbox.env.pop("WALPOST_DEAD_LETTER_TOPIC")
    for _ in range(3):
        outbox.call("run", code=65)
    records = outbox.drain("--dead-letter-topic", dead_letter_topic)
    assert [record.id for record in records] == ["1", "3"]


def test_a_skewed_clock_is_an_outage(outbox):
    """With no tolerance, a topic rejects the time of sending as it would that of a slow clock."""
    outbox.kafka.create_topics(outbox.get_topic(), config={"message.timestamp.before.max.ms": 0})
    relay = outbox.start("-X", "linger.ms=10")
    insert_large_event(outbox, 1, 10)
    relay.wait_for_log("Synchronize the clocks")
    relay.wait_not_ready()
    outbox.kafka.delete_topics(outbox.get_topic())
    outbox.wait_confirmed(outbox.db.get_lsn())
    assert outbox.read_ids() == [1]
    assert get_dead_letter_ids(outbox) == []


def test_events_above_max_event_size(outbox, exactly_once):
    outbox.set_exactly_once(exactly_once)
    for event_id, size_bytes in enumerate([9000, 11_000, 50_000, 10], 1):
        insert_large_event(outbox, event_id, size_bytes)
    relay = outbox.call("run", "--until-caught-up", "--max-event-size", "10KB", code=65)
    assert 'event "3"' in relay.log and "too large for a dead letter" in relay.log
    assert (outbox.read_ids(), get_dead_letter_ids(outbox)) == ([1], [2])
    outbox.drain("--max-event-size", "1MB")
    outbox.call("dead-letters", "requeue")
    assert outbox.read_ids() == [1, 3, 4, 2]


def test_large_events_fit_in_the_memory_limit_of_the_chart(outbox, release):
    def measure_peak_rss(*args, code=0):
        return outbox.call(*args, code=code, binary=release).get_peak_rss()

    outbox.kafka.create_topics(outbox.get_topic("large"), config={"max.message.bytes": 20 * MB})
    outbox.kafka.create_topics(outbox.get_topic())
    insert_large_event(outbox, 1, 16 * MB - 100)
    insert_large_event(outbox, 2, 48 * MB - 100)
    insert_large_event(outbox, 3, 70 * MB)
    peaks = [
        measure_peak_rss("run", "--until-caught-up", code=65),
        measure_peak_rss("dead-letters", "requeue", "1", "--topic", outbox.get_topic("large")),
    ]
    print(f"\npeak RSS of run and requeue: {[peak // MB for peak in peaks]} MB")
    assert max(peaks) < CHART_MEMORY_LIMIT_BYTES
    assert [len(record.value) for record in outbox.read()] == [16 * MB - 100]


def test_a_row_that_libpq_cannot_allocate_is_reported(outbox, release):
    relay = outbox.start(binary=release)
    with open(f"/proc/{relay.pid}/status") as status:
        data_bytes = int(re.search(r"VmData:\s+(\d+)", status.read())[1]) * 1024
    resource.prlimit(relay.pid, resource.RLIMIT_DATA, (data_bytes + 40 * MB,) * 2)
    insert_large_event(outbox, 1, 70 * MB)
    assert relay.wait() == 65
    assert "too large for the available memory" in relay.log


def test_headers_count_towards_the_buffer(outbox, release):
    relay = outbox.start("--headers-column", "headers", proxied=True, binary=release)
    insert_large_event(outbox, 0, 1)
    outbox.wait_confirmed(outbox.db.get_lsn())
    outbox.kafka.drop_traffic()
    outbox.db.run_sql(
        "INSERT INTO outbox (id, headers) SELECT generate_series(1, 1500),"
        " (SELECT jsonb_object_agg(n, '') FROM generate_series(1, 1000) n)"
    )

    def get_buffer_bytes():
        return float(
            re.search(r"^walpost_buffer_bytes\S* (\S+)", relay.get("/metrics")[1], re.M)[1]
        )

    wait_until(lambda: get_buffer_bytes() > 14 * MB)
    assert relay.get_peak_rss() < 64 * MB
