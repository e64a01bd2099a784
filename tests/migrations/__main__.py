"""Runs seeded sequences of publication, table, partition, inheritance and grant statements, mixed
with inserts, against a relay that is running or stopped. Checks that every committed insert is in
Kafka or that a gap was reported, that the report survives a restart, and that harmless statements
report nothing.
"""

import argparse
import collections
import contextlib
import queue
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stack import Kafka, Postgres, find_postgres_bin, get_release_binary

from .generator import generate_scenario
from .runner import TOPIC, Result, Runner


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tests/migrations/run", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=200, metavar="N", help="sequences (default: %(default)s)")
    add("--seed", type=int, default=random.randrange(10**6), help="the first; the others follow")
    add("--postgres", type=int, metavar="VERSION", help="a major version (default: the installed)")
    add("--jobs", type=int, default=6, metavar="N", help="in parallel (default: %(default)s)")
    add("--binary", type=Path, default=get_release_binary(), help="default: the release build")
    return parser.parse_args()


def find_failure(result: Result, delivered_ids: set[int]) -> str | None:
    if lost_ids := result.expected_ids - delivered_ids:
        return f"events {sorted(lost_ids)} were lost with no report"
    if phantom_ids := result.scenario.excluded_ids & delivered_ids:
        return f"rows {sorted(phantom_ids)} are in Kafka, and are not committed events"
    return result.failure


def print_failure(result: Result, failure: str) -> None:
    print(
        f"\nFAILED seed {result.scenario.seed}: {failure}",
        result.scenario.format_script(),
        sep="\n",
    )
    for process in result.processes:
        arguments = process.command[1 : process.command.index("--postgres")]
        print(f"-- walpost {' '.join(arguments)}: exit {process.exit_code}")
        for line in process.log.splitlines()[-3:]:
            print(f"--   {line}")
    sys.stdout.flush()


def run_scenarios(
    arguments: argparse.Namespace, postgres: Postgres, kafka: Kafka
) -> collections.Counter[str]:
    """Return the number of scenarios with each outcome."""
    outcomes: collections.Counter[str] = collections.Counter()
    delivered_ids: set[int] = set()
    idle_runners: queue.SimpleQueue[Runner] = queue.SimpleQueue()

    def run_seed(seed: int) -> Result:
        runner = idle_runners.get()
        try:
            return runner.run_scenario(generate_scenario(seed, postgres.version))
        finally:
            idle_runners.put(runner)

    with contextlib.ExitStack() as resources:
        for index in range(arguments.jobs):
            database = postgres.create_database(f"worker_{index}")
            runner = Runner(database, kafka.bootstrap, arguments.binary.resolve())
            idle_runners.put(resources.enter_context(runner))
        reader = resources.enter_context(kafka.create_reader(TOPIC))
        pool = ThreadPoolExecutor(arguments.jobs)
        resources.callback(pool.shutdown, cancel_futures=True)
        for result in pool.map(run_seed, range(arguments.seed, arguments.seed + arguments.count)):
            delivered_ids.update(int(record.id) for record in reader.read_to_end())
            reader.records.clear()
            if failure := find_failure(result, delivered_ids):
                print_failure(result, failure)
                outcomes["failed"] += 1
            elif result.is_gap_reported:
                outcomes["reported a gap"] += 1
            elif result.scenario.is_harmless:
                outcomes["harmless and delivered"] += 1
            else:
                outcomes["disrupted and delivered"] += 1
            if outcomes.total() % 100 == 0:
                print(f"{outcomes.total()} done, {outcomes['failed']} failed", flush=True)
    return outcomes


def main() -> int:
    arguments = parse_arguments()
    connection_limit = 10 + 3 * arguments.jobs
    settings = {"max_wal_senders": connection_limit, "max_replication_slots": connection_limit}
    with (
        Postgres(settings, bin_dir=find_postgres_bin(arguments.postgres)) as postgres,
        Kafka() as kafka,
    ):
        postgres.run_sql("CREATE ROLE application")
        kafka.create_topics(TOPIC, partitions=1)
        start_time = time.monotonic()
        outcomes = run_scenarios(arguments, postgres, kafka)
        elapsed_s = time.monotonic() - start_time
    print(
        f"{'FAILED' if outcomes['failed'] else 'Passed'}: {outcomes.total()} sequences from seed"
        f" {arguments.seed} on Postgres {postgres.version} in {elapsed_s:.0f} s:",
        ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items())),
    )
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
