"""Compares what a read_committed consumer got with what Postgres committed."""

import itertools
from collections.abc import Iterator, Sequence

from stack import Event, Record, check_delivery, parse_lsn

Position = tuple[int, int]


def _parse_position(record: Record) -> Position:
    lsn, ordinal = (record.get_header("position") or b"").decode().split(":")
    return parse_lsn(lsn), int(ordinal)


def _pair_adjacent_records(records: Sequence[Record]) -> Iterator[tuple[Record, Record]]:
    ordered = sorted(records, key=lambda record: record[:3])
    return ((a, b) for a, b in itertools.pairwise(ordered) if a[:2] == b[:2])


def parse_checkpoint_position(value: bytes) -> Position:
    """Fields 4 and 5 of a checkpoint, which starts with numbers only, each after a one-byte tag."""
    numbers, rest = {}, iter(value)
    for tag in itertools.takewhile(lambda tag: tag & 7 == 0, rest):
        numbers[tag >> 3] = 0
        for index, byte in enumerate(rest):
            numbers[tag >> 3] |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                break
    return numbers[4], numbers.get(5, 0)


def _find_split_events(records: Sequence[Record], checkpoints: Sequence[Position]) -> list[str]:
    """The events before which a Kafka transaction ended inside a Postgres transaction.

    Each Kafka transaction's checkpoint gives its end position. A wrong checkpoint would cause a
    loss or a duplicate after the next fault. Transaction markers cannot be used instead, because a
    marker can be interleaved with the next transaction's records.
    """
    ends = {lsn: ordinal for lsn, ordinal in reversed(checkpoints) if ordinal > 0}
    positions = ((record.id, *_parse_position(record)) for record in records)
    return [event_id for event_id, lsn, ordinal in positions if ordinal > ends.get(lsn, ordinal)]


def find_violations(
    records: Sequence[Record], committed: Sequence[Event], checkpoints: Sequence[Position] | None
) -> tuple[list[str], int]:
    """A message for each violated guarantee, and the number of duplicates. If `checkpoints`
    is not None, the exactly-once guarantees are checked too."""
    delivery_report = check_delivery(records, committed)
    violations = {
        "lost": delivery_report.lost,
        "never committed": delivery_report.phantoms,
        "in the wrong topic, key or partition": delivery_report.misplaced,
        "out of their key's order": delivery_report.out_of_order,
        "with a wrong payload": [r.id for r in records if r.value != f'{{"n": {r.id}}}'.encode()],
    }
    if checkpoints is not None:
        ids = sorted(record.id for record in records)
        violations["duplicated"] = [a for a, b in itertools.pairwise(ids) if a == b]
        violations["out of commit order"] = [
            b.id
            for a, b in _pair_adjacent_records(records)
            if _parse_position(a) > _parse_position(b)
        ]
        violations["split from their transaction"] = _find_split_events(records, checkpoints)
    faults = [
        f"{len(ids)} {kind} (ids {', '.join(ids[:5])})" for kind, ids in violations.items() if ids
    ]
    return faults, delivery_report.duplicates
