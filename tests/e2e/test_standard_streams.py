"""A blocked or closed standard error affects nothing but the log."""

import contextlib
import os


def test_a_blocked_log_stops_neither_delivery_nor_a_signal(outbox, tmp_path):
    fifo = tmp_path / "log"
    os.mkfifo(fifo)
    with open(os.open(fifo, os.O_RDWR | os.O_NONBLOCK), "wb") as pipe:
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(pipe.fileno(), b"x" * 4096)
        relay = outbox.start("--log-level", "debug", prefix=["sh", "-c", 'exec "$@" 2>"$0"', fifo])
        outbox.wait_confirmed(outbox.insert_event(1))
        assert outbox.read_ids() == [1]
        assert relay.get("/healthz")[0] == 200
        assert relay.stop() == 0


def test_closed_standard_streams_are_not_reused_for_sockets(empty_outbox):
    closed = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    empty_outbox.call("init", "--create-table", prefix=closed)
    empty_outbox.call("status", prefix=closed, code=78)
    relay = empty_outbox.start(prefix=closed)
    assert [os.readlink(f"/proc/{relay.pid}/fd/{fd}") for fd in range(3)] == ["/"] * 3
