"""A TCP proxy on loopback that injects network faults."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable

from .ports import HOST, release_port, reserve_port
from .process import Closing


def _run_in_background(work: Callable[..., None], *args: object) -> None:
    threading.Thread(target=work, args=args, daemon=True).start()


def _shut_down_socket(connection: socket.socket) -> None:
    # Unlike close(), this wakes the threads that are blocked on the socket.
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class ProxyConnection:
    """One connection through the proxy. A direction that drops data also drops the FIN."""

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client = client
        self.server = server
        self.drop_requests = False
        self.drop_replies = False
        self.last_active = time.monotonic()
        self.open_directions = 2

    def black_hole(self) -> None:
        self.drop_requests = self.drop_replies = True

    def close(self) -> None:
        _shut_down_socket(self.client)
        _shut_down_socket(self.server)


class Proxy(Closing):
    """Forwards `port` to `target_port`.

    `interceptor`, when set, is called as interceptor(connection, is_request, data) for each chunk,
    and returns the bytes to forward. It may also close or black-hole the connection.
    """

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self.port = reserve_port()
        self.address = f"{HOST}:{self.port}"
        self.interceptor: Callable[[ProxyConnection, bool, bytes], bytes] | None = None
        self.accepted = 0
        self._round_trip = 0.0
        self._is_dropping_traffic = False
        self._connections: set[ProxyConnection] = set()
        self._lock = threading.Lock()
        self._listener: socket.socket | None = None
        self.restore()

    @property
    def connections(self) -> list[ProxyConnection]:
        with self._lock:
            return list(self._connections)

    def drop_traffic(self) -> None:
        """Silently discard all traffic, on open connections and new ones."""
        with self._lock:
            self._is_dropping_traffic = True
        self.black_hole()

    def black_hole(self) -> None:
        """Silently discard the open connections' traffic. New connections work."""
        for connection in self.connections:
            connection.black_hole()

    def disconnect(self) -> None:
        """Close the open connections. New connections work."""
        for connection in self.connections:
            connection.close()

    def refuse(self) -> None:
        """Close the open connections and refuse new ones."""
        with self._lock:
            if self._listener:
                _shut_down_socket(self._listener)
            self._listener = None
        self.disconnect()

    def delay(self, round_trip: float) -> None:
        """Add this many seconds to each round trip of new connections."""
        self._round_trip = round_trip

    def restore(self) -> None:
        """Undo every fault. Connections that were dropping data are closed."""
        with self._lock:
            self._is_dropping_traffic, self._round_trip, self.interceptor = False, 0.0, None
            if not self._listener:
                self._listener = socket.create_server((HOST, self.port))
                _run_in_background(self._accept, self._listener)
        for connection in self.connections:
            if connection.drop_requests or connection.drop_replies:
                connection.close()

    def close(self) -> None:
        self.refuse()
        release_port(self.port)

    def _accept(self, listener: socket.socket) -> None:
        with listener, contextlib.suppress(OSError):
            while True:
                self._open(listener.accept()[0])

    def _open(self, client: socket.socket) -> None:
        connection = ProxyConnection(client, socket.socket())
        for end in (connection.client, connection.server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reached = connection.server.connect_ex((HOST, self.target_port)) == 0
        with self._lock:
            self.accepted += 1
            self._connections.add(connection)
            if self._is_dropping_traffic:
                connection.black_hole()
            if not self._listener or not (reached or self._is_dropping_traffic):
                connection.close()
        for is_request in (True, False):
            _run_in_background(self._forward_data, connection, is_request)

    def _forward_data(self, connection: ProxyConnection, is_request: bool) -> None:
        source, sink = (
            (connection.client, connection.server)
            if is_request
            else (connection.server, connection.client)
        )

        def is_dropping() -> bool:
            return connection.drop_requests if is_request else connection.drop_replies

        with _DelayedSender(sink, self._round_trip / 2) as sender, contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if interceptor := self.interceptor:
                    data = interceptor(connection, is_request, data)
                connection.last_active = time.monotonic()
                if not is_dropping():
                    sender.send(data)
        if not is_dropping():
            connection.close()
        with self._lock:
            connection.open_directions -= 1
            if not connection.open_directions:
                self._connections.discard(connection)
                connection.client.close()
                connection.server.close()


class _DelayedSender(Closing):
    """Sends each chunk `delay` seconds late, without delaying later chunks further."""

    def __init__(self, sink: socket.socket, delay: float) -> None:
        self._sink = sink
        self._delay = delay
        self._chunks: queue.Queue[tuple[float, bytes] | None] = queue.Queue(1024)
        if delay:
            _run_in_background(self._deliver)

    def send(self, data: bytes) -> None:
        if self._delay:
            self._chunks.put((time.monotonic() + self._delay, data))
        else:
            self._sink.sendall(data)

    def close(self) -> None:
        self._chunks.join()
        self._chunks.put(None)

    def _deliver(self) -> None:
        for due, data in iter(self._chunks.get, None):
            time.sleep(max(0, due - time.monotonic()))
            with contextlib.suppress(OSError):
                self._sink.sendall(data)
            self._chunks.task_done()
