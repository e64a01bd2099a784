"""A short run of the migration generator in tests/migrations."""

import sys

from stack import ROOT, Process

SEQUENCE_COUNT = 60


def test_random_migrations_cause_no_unreported_loss_and_no_false_gap(release):
    flags = ["--seed", 1, "--count", SEQUENCE_COUNT, "--binary", release]
    with Process([sys.executable, "-m", "migrations", *flags], cwd=ROOT / "tests") as generator:
        assert generator.wait(900) == 0, generator.output + generator.log
        output = generator.output
    assert f"Passed: {SEQUENCE_COUNT} sequences" in output
    assert "reported a gap" in output
    assert "harmless and delivered" in output
