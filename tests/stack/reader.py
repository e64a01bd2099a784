"""Reads topics from their start, as a read_committed consumer."""

import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from confluent_kafka import (
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from .process import Closing
from .waiting import TIMEOUT, wait_until

Partition = tuple[str, int]


class Record(NamedTuple):
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    timestamp_ms: int

    def get_header(self, name: str) -> bytes | None:
        return next((value for key, value in self.headers if key == name), None)

    @property
    def id(self) -> str:
        return (self.get_header("id") or b"").decode()


def build_client_config(bootstrap: str) -> dict[str, Any]:
    return {
        "bootstrap.servers": bootstrap,
        "log_level": 0,
        "reconnect.backoff.ms": 20,
        "reconnect.backoff.max.ms": 200,
    }


def fetch_end_offsets(consumer: Any, partitions: Collection[Partition]) -> dict[Partition, int]:
    """Retries until every partition's leader has returned its end offset."""
    offsets: dict[Partition, int] = {}

    def fetch_missing() -> bool:
        missing = [TopicPartition(*each, OFFSET_END) for each in partitions if each not in offsets]
        with contextlib.suppress(KafkaException):
            for end in consumer.offsets_for_times(missing, timeout=5) if missing else ():
                if not end.error and end.offset >= 0:
                    offsets[end.topic, end.partition] = end.offset
        # The client keeps querying a former leader until its metadata is refreshed.
        for topic in {topic for topic, number in partitions if (topic, number) not in offsets}:
            with contextlib.suppress(KafkaException):
                consumer.list_topics(topic, timeout=2)
        return len(offsets) == len(partitions)

    wait_until(fetch_missing, "the end offsets")
    return offsets


class Reader(Closing):
    """Collects in `records` the named topics and those that start with `prefix`, including topics
    and partitions that appear later. It never creates a topic."""

    def __init__(
        self,
        bootstrap: str,
        topics: Collection[str] = (),
        prefix: str | None = None,
        config: Mapping[str, object] | None = None,
    ) -> None:
        """An underscore in a key of `config` stands for a dot."""
        self.records: list[Record] = []
        self._topics = set(topics)
        self._prefix = prefix
        self._positions: dict[Partition, int] = {}
        self._next_discovery = 0.0
        self.consumer = Consumer(
            {
                **build_client_config(bootstrap),
                "group.id": "reader",
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "allow.auto.create.topics": False,
                "auto.offset.reset": "earliest",
                "isolation.level": "read_committed",
                "fetch.wait.max.ms": 50,
                "fetch.error.backoff.ms": 50,
                "queued.min.messages": 10_000_000,
                "queued.max.messages.kbytes": 1 << 20,
                **{key.replace("_", "."): value for key, value in (config or {}).items()},
            }
        )

    def _discover(self, timeout: float) -> None:
        found = [
            (name, number)
            for name, topic in self.consumer.list_topics(timeout=timeout).topics.items()
            if name in self._topics or (self._prefix is not None and name.startswith(self._prefix))
            for number in topic.partitions
            if (name, number) not in self._positions
        ]
        if found:
            # A new partition's leader may not answer yet, and the consumer would then back off.
            fetch_end_offsets(self.consumer, found)
            self._positions.update(dict.fromkeys(found, 0))
            self.consumer.incremental_assign([TopicPartition(*partition, 0) for partition in found])

    def poll(self, timeout: float = 0.02, limit: int = 20_000) -> list[Record]:
        """Consume up to `limit` messages within `timeout`, and return the new records."""
        if time.monotonic() >= self._next_discovery:
            with contextlib.suppress(KafkaException):
                self._discover(timeout=2)
            self._next_discovery = time.monotonic() + 0.25
        before = len(self.records)
        # The library types a message's topic, partition and offset as optional.
        messages: list[Any] = self.consumer.consume(limit, timeout)
        for message in messages:
            partition, offset = (message.topic(), message.partition()), message.offset()
            if not (error := message.error()):
                headers = message.headers() or []
                parts = message.key(), message.value(), headers, message.timestamp()[1]
                self.records.append(Record._make((*partition, offset, *parts)))
                self._positions[partition] = offset + 1
            elif error.code() == KafkaError._PARTITION_EOF:
                self._positions[partition] = offset
        return self.records[before:]

    def read_until(
        self,
        condition: Callable[[list[Record]], object],
        description: str = "records",
        timeout: float = TIMEOUT,
    ) -> list[Record]:
        """Read until `condition(records)` is true. `timeout` restarts with each new record; the
        total limit is 10 * `timeout`."""
        started = progressed = time.monotonic()
        while not condition(self.records):
            now = time.monotonic()
            if self.poll():
                progressed = now
            if now > min(progressed + timeout, started + 10 * timeout):
                raise TimeoutError(
                    f"waited for {description}, and read {len(self.records)} records"
                )
        return self.records

    def read_to_end(self) -> list[Record]:
        """Read all that is committed now; return all records so far."""
        self._discover(TIMEOUT)
        ends = fetch_end_offsets(self.consumer, self._positions).items()
        return self.read_until(
            lambda _: all(self._positions[partition] >= end for partition, end in ends),
            "the end offsets",
        )

    def close(self) -> None:
        self.consumer.close()
