"""Runs walpost and a standby through random faults, with concurrent writers and three brokers.
Then checks that no event is lost or a phantom, and that each key's events are in order. With
--exactly-once, also that none is duplicated and that each Postgres transaction is atomic in Kafka.
"""

import argparse
import collections
import contextlib
import itertools
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from stack import Writers

from . import faults, leaders
from .environment import DEAD_LETTER_TOPIC, TYPES, Environment, Failure
from .verification import find_violations, parse_checkpoint_position

OVERLAP_PROBABILITY = 0.35


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tests/soak/run", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=300, metavar="N", help="default: %(default)s")
    add("--seed", type=int, default=random.randrange(10**6), help="of the fault sequence")
    add("--rate", type=float, default=150, help="transactions a second (default: %(default)s)")
    add(
        "--only",
        nargs="+",
        choices=faults.KINDS,
        default=list(faults.KINDS),
        metavar="FAULT",
        help="some of: %(choices)s",
    )
    add("--exactly-once", action="store_true")
    add(
        "--no-bad-events",
        action="store_true",
        help="omit that fault, whose --timestamp limits each broker to one request in flight",
    )
    add(
        "--backlogs",
        type=int,
        nargs="?",
        const=3000,
        metavar="EVENTS",
        help="before faults, pause the stream to build a backlog (default: %(const)s events)",
    )
    add("--keep-logs", action="store_true", help="even if it passes")
    add("flags", nargs="*", metavar="-- FLAG", help="more flags for walpost run")
    arguments = parser.parse_args()
    if arguments.no_bad_events:
        arguments.only = [name for name in arguments.only if name != "insert-bad-events"]
    return arguments


class Soak:
    def __init__(self, environment: Environment, arguments: argparse.Namespace) -> None:
        self.environment = environment
        self.arguments = arguments
        self.rng = random.Random(arguments.seed)
        fault_names = faults.generate_fault_names(random.Random(arguments.seed), arguments.only)
        self.fault_names = itertools.islice(fault_names, arguments.faults)
        self.counts: collections.Counter[str] = collections.Counter()
        self.rounds = 0

    def log(self, text: str) -> None:
        now = time.time()
        print(
            f"{time.strftime('%T', time.gmtime(now))}.{int(now % 1 * 1000):03} {text}", flush=True
        )

    def inject(self, name: str, depth: int = 0) -> None:
        fault = contextlib.contextmanager(faults.KINDS[name])
        self.counts[name] += 1
        self.log(f"{self.counts.total():4} {'  ' * depth}{name}")
        with fault(self.environment, random.Random(self.rng.random())):
            if self.rng.random() < OVERLAP_PROBABILITY and (
                next_fault := next(self.fault_names, None)
            ):
                time.sleep(self.rng.uniform(0, 0.3))
                self.inject(next_fault, depth + 1)

    def run(self) -> None:
        environment, arguments = self.environment, self.arguments
        environment.start_instances()
        with Writers(
            environment.db.get_conninfo(), rate=arguments.rate, types=TYPES, seed=arguments.seed
        ) as writers:
            for fault in self.fault_names:
                writers.wait_commits(5)
                environment.wait_progress()
                if arguments.backlogs:
                    self.log("     backlog")
                    faults.build_backlog(environment, self.rng, arguments.backlogs)
                time.sleep(self.rng.uniform(0, 0.2))
                self.rounds += 1
                self.inject(fault)
            writers.wait_commits(5)
        environment.wait_progress()
        for instance in environment.instances[::-1]:
            instance.stop()

    def check(self) -> list[str]:
        environment = self.environment
        topics = [environment.outbox.get_topic(event_type) for event_type in TYPES]
        committed = [event for event in environment.get_committed_events() if event.topic in topics]
        leaders.wait_in_sync(environment.kafka)
        with environment.kafka.create_reader(*topics) as reader:
            # The last transaction's markers may still be in flight.
            with contextlib.suppress(TimeoutError):
                reader.read_until(lambda records: len(records) >= len(committed), timeout=20)
            records = reader.read_to_end()
        checkpoints = None
        if self.arguments.exactly_once:
            written = environment.kafka.read("walpost.checkpoints", count=1)
            checkpoints = [parse_checkpoint_position(record.value or b"") for record in written]
        violations, duplicates = find_violations(records, committed, checkpoints)
        transient_records = environment.deleted_records + environment.read_transient_records()
        transient_ids = [record.id for record in transient_records]
        if self.arguments.exactly_once and len(set(transient_ids)) < len(transient_ids):
            violations.append("an event of the recreated topic is duplicated")

        bad_ids = environment.get_bad_event_ids()
        dead_letters = environment.kafka.read(DEAD_LETTER_TOPIC, count=len(bad_ids))
        if wrong_ids := bad_ids ^ {record.id for record in dead_letters}:
            violations.append(f"missing or unexpected dead letters: {sorted(wrong_ids)[:5]}")
        print(", ".join(f"{name}: {count}" for name, count in self.counts.most_common()))
        print(
            f"{self.counts.total()} faults in {self.rounds} rounds, {len(committed)} events"
            f" committed, {len(records)} records, {duplicates} duplicates,"
            f" {len(bad_ids)} bad events"
        )
        if self.arguments.backlogs:
            bulk_read_count = sum(
                relay.log.count(faults.BULK_READ_MESSAGE) for relay in environment.outbox.relays
            )
            print(f"{self.rounds} backlogs, {bulk_read_count} switches to bulk reading")
        return violations

    def save_logs(self) -> None:
        environment, saved = self.environment, Path(tempfile.mkdtemp(prefix="soak-logs-"))
        for number, relay in enumerate(environment.outbox.relays):
            shutil.copy(relay.log_file, saved / f"walpost-{number:03}")
        (saved / "postgres").write_text(environment.postgres.log)
        (saved / "kafka").write_text(environment.kafka.log)
        for instance in environment.instances:
            print(
                f"The end of {instance.role}'s log:",
                *instance.relay.log.splitlines()[-15:],
                sep="\n",
            )
        print(f"All logs are in {saved}")


def main() -> int:
    arguments = parse_arguments()
    flags = ["--exactly-once"] if arguments.exactly_once else []
    if "insert-bad-events" in arguments.only:
        flags += ["--timestamp", "created"]
    flags += [*(faults.BACKLOG_FLAGS if arguments.backlogs else ()), *arguments.flags]
    print(f"seed {arguments.seed}: walpost run", *flags, flush=True)
    started = time.monotonic()
    with contextlib.ExitStack() as exit_stack:
        soak = Soak(Environment(exit_stack, flags), arguments)
        try:
            soak.run()
            violations = soak.check()
        except (Failure, TimeoutError) as failure:
            violations = [str(failure)]
        if violations or arguments.keep_logs:
            soak.save_logs()
    print(f"FAILED: {'; '.join(violations)}" if violations else "Passed", end="")
    print(f" (seed {arguments.seed}, {time.monotonic() - started:.0f} s)")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
