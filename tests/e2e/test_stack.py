"""The test harness itself: other tests prove nothing if its faults or its checker do not work."""

import signal
import socket
import sys
from pathlib import Path

import psycopg
import pytest

from stack import ROOT, DeliveryReport, Event, Process, Record, check_delivery, wait_until


def make_record(event_id, key=b"k", partition=0):
    return Record("t", partition, 0, key, None, [("id", event_id.encode())], 0)


@pytest.mark.parametrize(
    ("records", "delivery_report"),
    [
        ([make_record("1"), make_record("2")], DeliveryReport()),
        ([make_record("1"), make_record("2"), make_record("1")], DeliveryReport(duplicates=1)),
        ([make_record("2")], DeliveryReport(lost=["1"])),
        ([make_record("1"), make_record("2"), make_record("3")], DeliveryReport(phantoms=["3"])),
        (
            [make_record("2"), make_record("1"), make_record("2")],
            DeliveryReport(out_of_order=["1"], duplicates=1),
        ),
        ([make_record("1"), make_record("2", key=b"other")], DeliveryReport(misplaced=["2"])),
        ([make_record("1"), make_record("2", partition=1)], DeliveryReport(misplaced=["2"])),
    ],
)
def test_check_delivery_reports_each_violation(records, delivery_report):
    assert (
        check_delivery(records, [Event("1", "t", b"k"), Event("2", "t", b"k")]) == delivery_report
    )


def test_proxy_drops_traffic_refuses_connections_and_recovers(db):
    proxy = db.server.proxy

    def send_ssl_request(connection):
        connection.sendall(bytes.fromhex("0000000804d2162f"))  # SSLRequest
        return connection.recv(1)

    proxy.drop_traffic()
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=0.3) as connection:
        with pytest.raises(TimeoutError):
            send_ssl_request(connection)
    proxy.refuse()
    with pytest.raises(psycopg.OperationalError, match="refused"):
        db.connect(port=proxy.port)
    proxy.restore()
    proxy.delay(0.005)
    with db.connect(port=proxy.port) as connection:
        assert connection.execute("SELECT repeat('x', 3000000)").fetchone() == ("x" * 3000000,)


def test_servers_and_files_are_removed_when_their_owner_is_killed():
    script = (
        "import sys, time, stack; server = stack.Postgres();"
        "print('up', server.process.pid, server.dir, file=sys.stderr); time.sleep(100)"
    )
    with Process([sys.executable, "-c", script], cwd=ROOT / "tests") as owner:
        _, pid, directory = owner.wait_for_log("up ").split()
        owner.signal(signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{pid}/exe").exists(), "Postgres to exit")
    wait_until(lambda: not Path(directory).exists(), "its files to be removed")
