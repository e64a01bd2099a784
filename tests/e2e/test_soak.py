"""A short soak in each mode, and the checks that it adds to those of the other tests."""

import sys

import pytest

from soak.faults import KINDS
from soak.verification import find_violations, parse_checkpoint_position
from stack import ROOT, Event, Process, Record


@pytest.mark.parametrize("mode", [[], ["--exactly-once"]], ids=["default", "exactly-once"])
def test_every_fault_type_preserves_the_guarantees(release, mode):
    command = [sys.executable, "-m", "soak", "--faults", len(KINDS), "--seed", 1, *mode]
    with Process(command, cwd=ROOT / "tests") as soak:
        assert soak.wait(900) == 0, soak.output + soak.log
        assert f"{len(KINDS)} faults in" in soak.output


@pytest.mark.parametrize("mode", [[], ["--exactly-once"]], ids=["default", "exactly-once"])
def test_faults_during_a_catch_up_preserve_the_guarantees(release, mode):
    command = [sys.executable, "-m", "soak", "--faults", 6, "--seed", 2, "--backlogs", *mode]
    with Process(command, cwd=ROOT / "tests") as soak:
        assert soak.wait(900) == 0, soak.output + soak.log
        assert "switches to bulk reading" in soak.output


# Two Postgres transactions, each with events for two partitions.
POSITIONS = {"1": "0/10:1", "2": "0/10:2", "3": "0/10:3", "4": "0/20:1", "5": "0/20:2"}
KEYS = {"1": b"a", "2": b"b", "3": b"a", "4": b"b", "5": b"a"}


def verify_partitions(*partitions, checkpoints=((0x30, 0),)):
    """A partition is written as its events' ids, with a bar for each transaction marker."""
    records = [
        Record(
            *("t", number, offset, KEYS[n], f'{{"n": {n}}}'.encode()),
            headers=[("id", n.encode()), ("position", POSITIONS[n].encode())],
            timestamp_ms=0,
        )
        for number, log in enumerate(partitions)
        for offset, n in enumerate(log)
        if n != "|"
    ]
    return find_violations(records, [Event(n, "t", key) for n, key in KEYS.items()], checkpoints)[0]


def test_verification_accepts_whole_transactions():
    assert verify_partitions("135|", "24|") == []
    assert verify_partitions("13|5|", "2|4|") == []


@pytest.mark.parametrize(
    ("partitions", "expected_violation"),
    [
        (("13|", "24|"), "1 lost (ids 5)"),
        (("1335|", "24|"), "1 duplicated (ids 3)"),
        (("315|", "24|"), "1 out of commit order (ids 1)"),
    ],
)
def test_verification_detects_loss_duplicates_and_reordering(partitions, expected_violation):
    assert expected_violation in verify_partitions(*partitions)


def test_verification_detects_a_split_transaction():
    mid_transaction_checkpoint = parse_checkpoint_position(
        b"\x08\x01\x10\xb9\x60\x18\x02\x20\x10\x28\x02\x3a\x03pub"
    )
    assert verify_partitions(
        "1|35|", "2|4|", checkpoints=[mid_transaction_checkpoint, (0x30, 0)]
    ) == ["1 split from their transaction (ids 3)"]
