"""Moves partitions' leaders. confluent-kafka cannot reassign partitions, and a JVM is slow."""

import random
import socket
import struct
from typing import Any

from stack import Kafka, wait_until
from stack.ports import HOST

_ELECT_LEADERS = 43
_ALTER_PARTITION_REASSIGNMENTS = 45
_TIMEOUT_MS = struct.pack(">i", 10_000)
_NO_TAGS = b"\0"


def _send_request(kafka: Kafka, key: int, body: bytes) -> None:
    """Sends version 0 of a request and waits for a response. The caller checks the metadata."""
    message = struct.pack(">hhih", key, 0, 0, -1) + body
    with socket.create_connection((HOST, kafka.brokers[0].ports["DIRECT"]), 30) as connection:
        connection.sendall(struct.pack(">i", len(message)) + message)
        connection.recv(1)


def _encode_compact_array(items: list[bytes]) -> bytes:
    return bytes([len(items) + 1]) + b"".join(items)


def _fetch_partitions(kafka: Kafka) -> dict[tuple[str, int], Any]:
    topics = kafka.fetch_metadata().topics.items()
    return {(name, n): each for name, topic in topics for n, each in topic.partitions.items()}


def wait_in_sync(kafka: Kafka) -> None:
    """Wait until every partition's ISR has every broker, so that one can be killed."""
    for broker in kafka.brokers:
        broker.wait_ready()
    wait_until(
        lambda: all(
            len(each.isrs) == len(kafka.brokers) for each in _fetch_partitions(kafka).values()
        ),
        "the replicas to be in sync",
        180,
    )


def move_leaders(kafka: Kafka, rng: random.Random) -> None:
    """Chooses a random leader for each partition, the transaction coordinator's among them, until
    at least one has moved."""
    wait_in_sync(kafka)
    before = _fetch_partitions(kafka)

    def encode_reassignment(topic: str, number: int) -> bytes:
        brokers = rng.sample(kafka.brokers, len(kafka.brokers))
        replicas = _encode_compact_array([struct.pack(">i", broker.id) for broker in brokers])
        partition = struct.pack(">i", number) + replicas + _NO_TAGS
        return (
            bytes([len(topic) + 1]) + topic.encode() + _encode_compact_array([partition]) + _NO_TAGS
        )

    def has_moved() -> bool:
        if any(
            each.leader != before.get(at, each).leader
            for at, each in _fetch_partitions(kafka).items()
        ):
            return True
        topics = _encode_compact_array([encode_reassignment(*at) for at in sorted(before)])
        _send_request(
            kafka, _ALTER_PARTITION_REASSIGNMENTS, _NO_TAGS + _TIMEOUT_MS + topics + _NO_TAGS
        )
        _send_request(kafka, _ELECT_LEADERS, struct.pack(">i", -1) + _TIMEOUT_MS)
        return False

    wait_until(has_moved, "a leader to move")
