"""deploy/demo and the benchmark, run as a user runs them."""

import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from stack import ROOT, Process, wait_until


@pytest.fixture
def temp_dir():
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture
def run_script(release, temp_dir):
    def run(path, *args):
        env = {"TEST_WALPOST_RELEASE": str(release), "TMPDIR": str(temp_dir)}
        with Process([ROOT / path, *args], env=env) as process:
            return process.check(300)

    return run


def find_processes_using(directory):
    pids = []
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if bytes(directory) in command_line.read_bytes():
                pids.append(command_line.parent.name)
        except OSError:
            continue
    return pids


def wait_for_teardown(directory):
    wait_until(lambda: not find_processes_using(directory), "the servers to exit")
    assert not list(directory.glob("walpost-*"))


def test_demo_shows_committed_orders_and_leaves_nothing(run_script, temp_dir):
    output = run_script("deploy/demo")
    assert re.findall(r"COMMIT +[\d.]+ ms .* key=(\d)", output) == ["1", "2", "4", "5", "6"]
    assert "order 3  ROLLBACK" in output
    wait_for_teardown(temp_dir)


def test_kept_demo_prints_commands_that_work(run_script, temp_dir):
    output = run_script("deploy/demo", "--keep")

    def run_printed_command(program):
        line = re.search(rf"^  ({program} .*)", output, re.MULTILINE)[1]
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout

    try:
        run_printed_command("psql")
        wait_until(lambda: '"golf"' in run_printed_command("kcat"), "the new order")
    finally:
        os.kill(int(re.search(r"kill (\d+)", output)[1]), signal.SIGTERM)
    wait_for_teardown(temp_dir)


def test_benchmark_runs(run_script, temp_dir):
    quick_flags = ["--quick", "--runs=1", "--warm-up=0", "--events=100000", "--seconds=1"]
    output = run_script(
        "tests/bench/run", "batch-tls", "live-100", *quick_flags, "--output", temp_dir
    )
    results = json.loads((temp_dir / "results.json").read_text())["results"]
    assert results["batch-tls"]["walpost"][0]["rate"] > 0
    assert results["live-100"]["walpost"][0]["p99_ms"] > 0
    assert "| walpost" in output
