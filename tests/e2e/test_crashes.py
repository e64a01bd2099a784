"""A relay that is killed at any point has confirmed only events that Kafka acknowledged."""

import random

import pytest

from stack import Writers, assert_remains_true
from stack.interceptors import drop_traffic_at


def test_keepalives_do_not_confirm_an_unacknowledged_event(outbox):
    outbox.set_sender_timeout(2)
    relay = outbox.start(proxied=True)
    outbox.wait_confirmed(outbox.insert_event(1))
    outbox.kafka.drop_traffic()
    lsn = outbox.insert_event(2)
    outbox.wait_sent(outbox.write_unrelated_wal(2000))
    assert_remains_true(
        lambda: outbox.write_unrelated_wal(10) and outbox.get_slot().confirmed < lsn,
        2.5,
        "the slot does not advance",
    )
    relay.kill()
    outbox.drain()
    assert outbox.read_ids() == [1, 2]


@pytest.mark.parametrize("crash", ["never", "before the commit", "after the commit"])
def test_transactions_are_delivered_in_commit_order(outbox, crash):
    relay = outbox.start(proxied=True)
    with outbox.db.connect(autocommit=False) as long_transaction:
        long_transaction.execute("SELECT insert_event(1)")
        outbox.wait_confirmed(outbox.insert_event(2))
        if crash == "before the commit":
            relay.kill()
            outbox.start()
        elif crash == "after the commit":
            outbox.kafka.drop_traffic()
    if crash == "after the commit":
        outbox.wait_sent(outbox.db.get_lsn())
        relay.kill()
        outbox.start()
    outbox.wait_confirmed()
    assert outbox.read_ids() == [2, 1]


def test_copied_rows_share_an_lsn_but_not_a_position(outbox):
    count = 6000
    flags = ["--header", "position=@position", "--max-buffer", "128kB"]

    drop_traffic_at(outbox.kafka, b'{"n": 3000}')
    with outbox.db.connect() as session, session.cursor().copy("COPY outbox FROM STDIN") as copy:
        for n in range(count):
            copy.write_row((n, "order", "k", f'{{"n": {n}}}'))
    relay = outbox.start(*flags, proxied=True, ready=False)
    assert len(outbox.read(2000)) < count
    relay.kill()
    records = outbox.drain(*flags)
    assert outbox.wait_complete().duplicates >= 2000
    assert len({record.get_header("position") for record in records}) == count
    assert len({(record.id, record.get_header("position")) for record in records}) == count


def test_sigkill_and_terminated_walsenders_lose_no_event(outbox, exactly_once):
    rng = random.Random(2)
    outbox.set_exactly_once(exactly_once)
    with Writers(outbox.db.get_conninfo(), threads=8) as writers:
        for _ in range(4):
            relay = outbox.start()
            writers.wait_commits(rng.randint(1, 40))
            outbox.db.run_sql("SELECT pg_terminate_backend(%s)", [outbox.get_slot().pid])
            writers.wait_commits(rng.randint(1, 60))
            relay.kill()
            writers.wait_commits(rng.choice((0, 60)))
    outbox.drain()
    delivery_report = outbox.wait_complete()
    assert delivery_report.duplicates == 0 or not exactly_once


def test_a_disconnect_inside_a_transaction_causes_no_duplicate(outbox, exactly_once):
    proxy = outbox.set_exactly_once(exactly_once).db.server.proxy
    markers = [b'{"n": 4000}', b'{"n": 2000}']

    def close_at_marker(connection, is_request, data):
        if markers and markers[-1] in data:
            data = data[: data.index(markers.pop())]
            connection.client.sendall(data)
            connection.close()
        return data

    proxy.interceptor = close_at_marker
    outbox.insert_events(5000)
    outbox.drain("--postgres", outbox.db.get_conninfo(port=proxy.port), "--catch-up", "off")
    assert len(markers) < 2
    assert outbox.wait_complete().duplicates == 0
