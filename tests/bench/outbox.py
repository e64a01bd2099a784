"""Measures replay and the backfill beside `run`, cleanup under load, and the cost of a shard."""

import argparse
import statistics
import time

from stack import Process, Relay, create_temp_dir, find_postgres_bin, get_release_binary
from stack.process import get_cpu_seconds

from .environment import (
    INSERT,
    KEYS,
    Backlog,
    Environment,
    Job,
    Workload,
    verify_probe,
    write_backlog,
)

CLEANUP_RATE = 5000


def start_walpost(environment: Environment, job: Job, *args: str) -> Relay:
    env = {
        "WALPOST_POSTGRES": job.conninfo,
        "WALPOST_BROKERS": environment.kafka.bootstrap,
        "WALPOST_SLOT": job.name,
        "WALPOST_PUBLICATION": "bench",
        "WALPOST_TOPIC": job.name + ".{aggregate_type}",
    }
    return Relay(*args, env=env, binary=get_release_binary())


def measure_send_seconds(environment: Environment, backlog: Backlog, method: str) -> float:
    """From the command's start to its exit."""
    new_slot = ("--slot", "backfill", "--publication", "backfill")
    args = {
        "run": ("run", "--until-caught-up"),
        "replay": ("replay",),
        "backfill": ("init", "--existing-rows", "send", *new_slot),
    }[method]
    with environment.create_job(backlog) as job:
        started = time.monotonic()
        with start_walpost(environment, job, *args) as command:
            while command.running:
                time.sleep(0.002)
            seconds = time.monotonic() - started
            command.check()
        with environment.start_probe(job, backlog.workload.events, ordered=False) as probe:
            verify_probe(probe)
    if method == "backfill":
        job.db.run_sql("SELECT pg_drop_replication_slot('backfill'); DROP PUBLICATION backfill")
    return seconds


def compare_send_rates(environment: Environment, events: int, rounds: int) -> None:
    print(f"\nEvents a second, start to exit, on {events:,} events (median of {rounds})")
    for per_commit in (1, 100):
        backlog = environment.get_backlog(Workload(events, per_commit))
        times: dict[str, list[float]] = {"run": [], "replay": [], "backfill": []}
        for _ in range(rounds):
            for method, durations in times.items():
                durations.append(measure_send_seconds(environment, backlog, method))
        rates = [f"{method} {events / statistics.median(t):,.0f}" for method, t in times.items()]
        print(f"  {per_commit:3} a commit: {', '.join(rates)}", flush=True)


def create_empty_backlog(environment: Environment) -> Backlog:
    environment.drop_backlog()
    return environment.get_backlog(Workload(0))


def measure_cleanup(environment: Environment, action: str, seconds: float) -> None:
    backlog = create_empty_backlog(environment)
    db, client_event_count = backlog.db, int(CLEANUP_RATE * seconds / 4)
    db.run_sql("ALTER TABLE outbox ADD published_at timestamptz")
    script = create_temp_dir("pgbench") / "event.sql"
    arguments = f"n, n, 1, {backlog.workload.topics}, {KEYS}, '{backlog.workload.padding}'"
    script.write_text(INSERT.replace("*", "e.*") + f" nextval('numbers') n, events({arguments}) e")
    options = f"-n -M prepared -c 4 -t {client_event_count} -R {CLEANUP_RATE}".split()
    with (
        environment.create_job(backlog) as job,
        start_walpost(environment, job, "run", "--after-publish", action) as relay,
        db.connect() as connection,
    ):

        def count_pending_rows() -> int:
            query = "SELECT count(*) FROM outbox WHERE published_at IS NULL"
            return int(connection.execute(query).fetchall()[0][0])

        relay.wait_for(lambda: (slot := db.get_slot(job.name)) and slot.pid, "the stream")
        started, max_pending_rows = time.monotonic(), 0
        with Process(
            [environment.postgres.bin_dir / "pgbench", *options, "-f", script, job.conninfo]
        ) as p:
            while p.running:
                max_pending_rows, polled_at = (
                    max(max_pending_rows, count_pending_rows()),
                    time.monotonic(),
                )
                while p.running and time.monotonic() < polled_at + 1:
                    time.sleep(0.005)
            ended = time.monotonic()
            p.check()
        relay.wait_for(lambda: count_pending_rows() == 0, "the last row")
        tail = time.monotonic() - ended
        cleanup_pid = db.query_value(
            "SELECT pid FROM pg_stat_activity WHERE query LIKE 'SET LOCAL enable%'"
        )
        cpu_percent = 100 * get_cpu_seconds(cleanup_pid) / (ended - started)
        print(
            f"  {action}: {4 * client_event_count / (ended - started):,.0f} a second written,"
            f" at most {max_pending_rows:,}"
            f" rows waiting, the last done {tail * 1000:.0f} ms after the writers; its Postgres"
            f" process took {cpu_percent:.0f}% of a core",
            flush=True,
        )


def build_shard_filter(shard: int, count: int) -> str:
    return f"(hashtext(coalesce(aggregate_id, '')) & 2147483647) % {count} = {shard}"


def measure_shards(environment: Environment, events: int) -> None:
    print(f"\nPostgres's CPU for one shard, in µs for each of the table's {events:,} events")
    for per_commit in (1, 100):
        backlog = create_empty_backlog(environment)
        db = backlog.db
        for count in (2, 4):
            db.run_sql(
                f"CREATE PUBLICATION of_{count} FOR TABLE outbox WHERE"
                f" ({build_shard_filter(0, count)})"
                " WITH (publish = 'insert')"
            )
        write_backlog(db, Workload(events, per_commit))
        costs = []
        for count in (1, 2, 4):
            shard = ["--publication", f"of_{count}", "--row-filter", build_shard_filter(0, count)]
            flags = shard if count > 1 else []
            with environment.create_job(backlog) as job:
                before = environment.get_postgres_cpu_seconds()
                with start_walpost(environment, job, "run", "--until-caught-up", *flags) as run:
                    run.check()
                cost = (environment.get_postgres_cpu_seconds() - before) * 1e6 / events
                costs.append(
                    f"1 of {count}: {cost:.1f} ({environment.count_delivered(job):,} sent)"
                )
        print(f"  {per_commit:3} a commit: {', '.join(costs)}", flush=True)


def main() -> None:
    parts = ("replay", "cleanup", "shards")
    parser = argparse.ArgumentParser(prog="tests/bench/outbox", description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--events", type=int, default=300_000, help="in a backlog")
    parser.add_argument("--rounds", type=int, default=3, help="of replay, backfill and run")
    parser.add_argument("--seconds", type=float, default=10, help="of load on each cleanup")
    args = parser.parse_args()
    selected = args.only or parts
    with Environment(find_postgres_bin(), None) as environment:
        if "replay" in selected:
            compare_send_rates(environment, args.events, args.rounds)
        if "cleanup" in selected:
            print(f"\nCleanup for {args.seconds:g} s of one-row transactions")
            for action in ("delete", "mark:published_at"):
                measure_cleanup(environment, action, args.seconds)
        if "shards" in selected:
            measure_shards(environment, args.events)


if __name__ == "__main__":
    main()
