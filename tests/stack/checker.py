"""Checks whether Kafka's records match the committed events: no loss, no phantom, per-key order."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .reader import Record


class Event(NamedTuple):
    """A committed event, with its expected topic and key."""

    id: str
    topic: str
    key: bytes | None


@dataclass
class DeliveryReport:
    """Each list holds event ids."""

    lost: list[str] = field(default_factory=list)
    phantoms: list[str] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)
    out_of_order: list[str] = field(default_factory=list)
    duplicates: int = 0

    def assert_complete(self) -> DeliveryReport:
        faults = [
            f"{len(ids)} {kind} (ids {', '.join(ids[:10])})"
            for kind, ids in vars(self).items()
            if isinstance(ids, list) and ids
        ]
        if faults:
            raise AssertionError("; ".join(faults))
        return self


def check_delivery(records: Iterable[Record], committed: Iterable[Event]) -> DeliveryReport:
    """`committed` is in commit order for each key, and `records` in offset order for each
    partition. An event is misplaced if its topic or key is wrong, or its key changed partition."""
    events = {event.id: (rank, event) for rank, event in enumerate(committed)}
    delivery_report = DeliveryReport()
    seen: set[str] = set()
    latest: dict[tuple[str, bytes], tuple[int, int]] = {}
    for record in records:
        event_id = record.id
        if event_id in seen:
            delivery_report.duplicates += 1
            continue
        seen.add(event_id)
        if event_id not in events:
            delivery_report.phantoms.append(event_id)
            continue
        rank, event = events[event_id]
        if (record.topic, record.key) != (event.topic, event.key):
            delivery_report.misplaced.append(event_id)
        elif event.key is not None:
            partition, max_rank = latest.get((event.topic, event.key), (record.partition, rank))
            if partition != record.partition:
                delivery_report.misplaced.append(event_id)
            elif rank < max_rank:
                delivery_report.out_of_order.append(event_id)
            latest[event.topic, event.key] = partition, max(rank, max_rank)
    delivery_report.lost = [event_id for event_id in events if event_id not in seen]
    return delivery_report
