"""Runs each case's systems in turn, several times over, and prints medians and ratios."""

import argparse
import dataclasses
import json
import math
import os
import re
import shlex
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

from stack import (
    ROOT,
    Unavailable,
    fetch_newest_librdkafka,
    find_postgres_at_least,
    find_postgres_bin,
)
from stack.downloads import NEWEST_POSTGRES

from . import report
from .cases import CASES, GROUPS, Drain, Live, Size
from .environment import Environment
from .systems import SYSTEMS, Debezium, Recvlogical, System, Walpost

Plan = dict[str, dict[str, System]]


def format_case_list() -> str:
    cases = (f"  {name:16} {c.title}: {' '.join(c.systems)}" for name, c in CASES.items())
    groups = (f"  {name:16} {' '.join(GROUPS[name])}" for name in GROUPS if name != "all")
    systems = textwrap.fill(" ".join(SYSTEMS), 90, break_on_hyphens=False)
    return "\n".join(
        ["cases, and their systems:", *cases, "\ngroups, besides `all`:", *groups]
        + ["\nsystems:", textwrap.indent(systems, "  ")]
        + ["\nTEST_WALPOST_RELEASE names a binary to measure instead of a new release build, and"]
        + ["TEST_PG_BIN a Postgres to use instead of the newest."]
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tests/bench/run",
        description=__doc__,
        epilog=format_case_list(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="cases and groups (default: headline)")
    add("--quick", action="store_true", help="walpost alone; by default a half-size `backlog`")
    add("-s", "--system", action="append", default=[], help="replaces the cases' default systems")
    add("--variant", action="append", default=[], metavar="NAME=[VAR=VALUE] [BINARY] [FLAGS]",
        help="one more walpost to compare")  # fmt: skip
    add("--flags", default="", help="for every walpost, as in --flags='--max-buffer 8MB'")
    add("--events", type=int, help="in a backlog (default: 600000)")
    add("--seconds", type=float, default=5, help="of a live run (default: 5)")
    add("--runs", type=int, default=3, help="of each system in each case (default: 3)")
    add("--warm-up", type=int, default=2_000_000, metavar="EVENTS",
        help="for Debezium's JVM (default: 2000000); 0 disables all warm-up")  # fmt: skip
    add("--perf", action="store_true", help="save a `perf record` of each run with the results")
    add("--output", type=Path, default=ROOT / "build-bench", metavar="DIRECTORY",
        help="for results.json, results.md and performance.svg (default: build-bench)")  # fmt: skip
    add("--publish", action="store_true", help="write the chart to docs/performance.svg too")
    add("--report", nargs="+", type=Path, metavar="JSON", help="merge results; measure nothing")
    args = parser.parse_args()
    args.events = args.events or (300_000 if args.quick else 600_000)
    args.variant = dict(text.partition("=")[::2] for text in args.variant)
    for name in args.cases:
        if name not in CASES | GROUPS:
            parser.error(f'there is no case "{name}"')
    for name in args.system:
        if name not in SYSTEMS | args.variant:
            parser.error(f'there is no system "{name}"')
    if min(args.events, args.runs, args.seconds) <= 0:
        parser.error("--events, --runs and --seconds must be positive")
    return args


def build_plan(args: argparse.Namespace) -> Plan:
    known = SYSTEMS | {name: Walpost.parse(text) for name, text in args.variant.items()}
    requested = args.cases or ["backlog" if args.quick else "headline"]
    selected = {case for name in requested for case in GROUPS.get(name, [name])}

    def list_case_systems(case: str) -> Iterator[tuple[str, System]]:
        for name in (*(args.system or CASES[case].systems), *args.variant):
            system = known[name]
            if isinstance(system, Walpost):
                if not system.newest_librdkafka or has_newest_librdkafka(name):
                    flags = (*shlex.split(args.flags), *system.flags)
                    yield name, dataclasses.replace(system, flags=flags)
            elif isinstance(system, Recvlogical) and not isinstance(CASES[case], Drain):
                continue
            elif not args.quick:
                yield name, system

    return {case: dict(list_case_systems(case)) for case in CASES if case in selected}


def has_newest_librdkafka(name: str) -> bool:
    try:
        return fetch_newest_librdkafka().exists()
    except Unavailable as reason:
        log(f"skipping {name}: {reason}")
        return False


def choose_postgres() -> Path:
    try:
        chosen = os.environ.get("TEST_PG_BIN")
        return find_postgres_bin() if chosen else find_postgres_at_least(NEWEST_POSTGRES)
    except Unavailable:
        return find_postgres_bin()


def log(text: str, started: float = time.monotonic()) -> None:
    print(f"[{time.monotonic() - started:4.0f} s] {text}", file=sys.stderr, flush=True)


def warm_up(environment: Environment, plan: Plan, size: Size, events: int) -> None:
    """Drain backlogs to trigger JIT compilation in each Connect worker and in the broker."""
    all_systems = [system for case_systems in plan.values() for system in case_systems.values()]
    first = CASES[next(iter(plan))]
    drain = CASES["batch"]
    if isinstance(first, Drain) and first.scale_workload(size).events == size.events:
        drain = dataclasses.replace(first, round_trip=0)
    workers = {c.exactly_once for c in all_systems if isinstance(c, Debezium)}
    for exactly_once in workers:
        name = "debezium-once" if exactly_once else "debezium"
        for _ in range(math.ceil(events / size.events)):
            log(
                f"warming up {name}:"
                f" {format_summary(drain.run(environment, SYSTEMS[name], size, 'warm-up'))}"
            )
    if not workers:
        log(
            f"warming up the broker:"
            f" {format_summary(drain.run(environment, all_systems[0], size, 'warm-up'))}"
        )


def warm_up_live(environment: Environment, plan: Plan, size: Size) -> None:
    """Single records take other paths through the JVMs than batches do."""
    live = [case_systems for case, case_systems in plan.items() if isinstance(CASES[case], Live)]
    all_systems = {name: system for case_systems in live for name, system in case_systems.items()}
    for name, system in all_systems.items():
        # Transactions come a few hundred a second, so their paths take longest to be compiled.
        is_exactly_once = "once" in name
        if is_exactly_once or name == next(iter(all_systems)) or isinstance(system, Debezium):
            case, times = ("live-once", 12) if is_exactly_once else ("live-5000", 2)
            measurements = CASES[case].run(
                environment, system, Size(0, size.seconds * times), "warm-up"
            )
            log(f"warming up {name}: {format_summary(measurements)}")


def format_summary(measurements: dict[str, float]) -> str:
    return " ".join(f"{name}={report.format_number(value)}" for name, value in measurements.items())


def measure(args: argparse.Namespace, results: report.Results) -> None:
    plan = {case: case_systems for case, case_systems in build_plan(args).items() if case_systems}
    size = Size(args.events, args.seconds)
    first_live = next((case for case in plan if isinstance(CASES[case], Live)), None)
    with Environment(choose_postgres(), args.output if args.perf else None) as environment:
        machine = {
            "cpu": re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1],
            "cores": os.cpu_count(),
            "postgres": environment.postgres.query_value("SHOW server_version"),
            "arguments": shlex.join(sys.argv[1:]),
        }
        log(str(machine))
        if args.warm_up and plan:
            warm_up(environment, plan, size, args.warm_up)
        for case, case_systems in plan.items():
            if args.warm_up and case == first_live:
                warm_up_live(environment, plan, size)
            for run in range(1, args.runs + 1):
                for name, system in case_systems.items():
                    measurements = CASES[case].run(
                        environment, system, size, f"{case}-{name}-{run}"
                    )
                    log(f"{case} {name}: {format_summary(measurements)}")
                    results.setdefault(case, {}).setdefault(name, []).append(measurements)
                    saved = json.dumps({"machine": machine, "results": results}, indent=1)
                    (args.output / "results.json").write_text(saved + "\n")


def main() -> None:
    args = parse_arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    results: report.Results = {}
    try:
        for path in args.report or ():
            results |= json.loads(path.read_text())["results"]
        if not args.report:
            measure(args, results)
    finally:
        if results:
            (args.output / "results.md").write_text(report.render_markdown(results))
            (args.output / "performance.svg").write_text(report.render_chart(results))
            print(report.render_markdown(results))
    if args.publish:
        (ROOT / "docs/performance.svg").write_text(report.render_chart(results))


main()
