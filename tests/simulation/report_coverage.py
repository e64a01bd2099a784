"""Prints the branch coverage of the delivery modules, from gcov's data in a build directory.

It leaves out the branches of assertions, which must never be taken, and of uthash's macros.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

MODULES = [
    "policy/ack_tracker",
    "policy/admission",
    "policy/batch_scheduler",
    "policy/checkpoint_verifier",
    "policy/partition_queues",
    "policy/record_queue",
    "policy/recovery",
    "policy/stall_detector",
    "policy/transaction_state",
    "relay/delivery/async_producer",
    "relay/delivery/delivery",
    "relay/delivery/metadata_refresher",
]
EXCLUDED_LINE = re.compile(r"\b(assert|HASH_\w+|DL_\w+)\(")


def read_branch_counts(build_directory: Path, source: Path) -> list[tuple[int, int]]:
    """Returns the line number and the execution count of each branch."""
    (data_file,) = build_directory.glob(f"*/{source.as_posix().replace('/', '_')}.gcda")
    command = ["gcov", "--branch-probabilities", "--json-format", "--stdout", str(data_file)]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    (file,) = (file for file in report["files"] if file["file"].endswith(source.as_posix()))
    source_lines = source.read_text().splitlines()
    return [
        (line["line_number"], branch["count"])
        for line in file["lines"]
        if not EXCLUDED_LINE.search(source_lines[line["line_number"] - 1])
        for branch in line["branches"]
    ]


def print_row(name: str, branches: list[tuple[int, int]], note: str) -> None:
    taken_count = sum(count > 0 for _, count in branches)
    percent = 100 * taken_count / len(branches)
    print(f"{name:34} {taken_count:4} of {len(branches):4} {percent:5.1f}%  {note}".rstrip())


def main() -> None:
    all_branches = []
    for module in MODULES:
        branches = read_branch_counts(Path(sys.argv[1]), Path(f"src/{module}.c"))
        missed_lines = sorted({line for line, count in branches if count == 0})
        note = f"missed in lines {', '.join(map(str, missed_lines))}" if missed_lines else ""
        print_row(module, branches, note)
        all_branches += branches
    print_row("total", all_branches, "")


if __name__ == "__main__":
    main()
