"""Loopback ports that no other user of this package, and no outgoing connection, will bind."""

import random
import socket

HOST = "127.0.0.1"

# Below Linux's ephemeral range, so a port stays free while its server restarts.
_PORTS = range(10000, 32768)

# A reservation is an abstract socket: exclusive across processes, and released at process exit.
_reservations: dict[int, socket.socket] = {}


def reserve_port() -> int:
    """Reserve a port until release_port(), or the end of this process."""
    for port in random.SystemRandom().sample(_PORTS, 200):
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0walpost-port-{port}")
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            reservation.close()
            continue
        _reservations[port] = reservation
        return port
    raise RuntimeError("found no free port")


def release_port(port: int) -> None:
    if reservation := _reservations.pop(port, None):
        reservation.close()
