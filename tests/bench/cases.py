"""The benchmark cases. A run of a case returns measurements, keyed as report.METRICS is."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from stack import Process, create_temp_dir, parse_lsn, wait_until

from .environment import INSERT, KEYS, Backlog, Environment, Job, Workload, verify_probe
from .systems import FORMAT_FLAGS, Recvlogical, System

Measurements = dict[str, float]


class Size(NamedTuple):
    """The event count of a backlog, and the duration of a live run."""

    events: int
    seconds: float


class Sample(NamedTuple):
    """Wall and CPU clocks, in seconds, when `events` had been delivered."""

    events: float
    wall: float
    relay: float
    postgres: float
    broker: float

    @classmethod
    def capture(cls, environment: Environment, relay: Process, events: float) -> Sample:
        broker = environment.kafka.brokers[0].process
        cpu = (
            relay.get_cpu_seconds(),
            environment.get_postgres_cpu_seconds(),
            broker.get_cpu_seconds(),
        )
        return cls(events, time.monotonic(), *cpu)

    def subtract(self, earlier: Sample) -> Sample:
        return Sample(*(now - then for now, then in zip(self, earlier, strict=True)))

    def get_cpu_measurements(self, suffix: str, scale: float) -> Measurements:
        return {
            f"{system_name}_{suffix}": getattr(self, system_name) * scale
            for system_name in self._fields[2:]
        }


def _wait_for_progress(
    relay: Process, progress: Callable[[], float], target: float, interval: float
) -> float:
    """Poll every `interval` seconds until `progress()` reaches `target`; return its value."""
    best, moved = -1.0, time.monotonic()
    while (done := progress()) < target:
        if done > best:
            best, moved = done, time.monotonic()
        if not relay.running or time.monotonic() > moved + 60:
            raise RuntimeError(f"stopped at {done:.0f} of {target:.0f}:\n{relay.log[-3000:]}")
        time.sleep(interval)
    return done


@dataclass(frozen=True)
class Drain:
    """Drains a backlog, and measures between 10% and 90% of its events. Two measurements start with
    the system, to include initial and deferred work: `whole_rate` ends at the last event, and
    `postgres_whole_us` ends when the walsender has no more WAL to read."""

    title: str
    systems: tuple[str, ...]
    base_workload: Workload = Workload()  # its events are the run's size, times `scale`
    scale: float = 1
    tls: bool = False
    round_trip: float = 0

    def scale_workload(self, size: Size) -> Workload:
        return replace(self.base_workload, events=max(int(size.events * self.scale), 20))

    def run(self, environment: Environment, system: System, size: Size, label: str) -> Measurements:
        backlog = environment.get_backlog(self.scale_workload(size))
        events = backlog.workload.events
        interval = 0.02 if self.base_workload.topics * self.base_workload.partitions < 100 else 0.1
        to_kafka = not isinstance(system, Recvlogical)
        with (
            environment.create_job(backlog, self.tls, self.round_trip) as job,
            _open_sent_counter(backlog, job) as sent,
        ):
            progress = (lambda: float(environment.count_delivered(job))) if to_kafka else sent
            started, postgres_before = time.monotonic(), environment.get_postgres_cpu_seconds()
            with system.run_relay(environment, job) as relay:
                first = Sample.capture(
                    environment, relay, _wait_for_progress(relay, progress, events / 10, interval)
                )
                with environment.profile(label, relay):
                    target = max(events * 0.9, min(first.events + 1, events))
                    span = Sample.capture(
                        environment, relay, _wait_for_progress(relay, progress, target, interval)
                    )
                _wait_for_progress(relay, progress, events, interval)
                last = Sample.capture(environment, relay, events)
                _wait_for_idle_walsender(job)
                postgres_whole = environment.get_postgres_cpu_seconds() - postgres_before
                if to_kafka:
                    with environment.start_probe(job, events, ordered=True) as probe:
                        verify_probe(probe)
                rss = relay.get_peak_rss()
        span = span.subtract(first)
        if not span.events:
            raise RuntimeError("the backlog drained too quickly to measure: increase --events")
        return {
            "rate": span.events / span.wall,
            "whole_rate": events / (last.wall - started),
            "megabytes": span.events * self.base_workload.payload_bytes / span.wall / 1e6,
            **span.get_cpu_measurements("us", 1e6 / span.events),
            "postgres_whole_us": postgres_whole * 1e6 / events,
            "rss_mb": rss / 1e6,
        }


def _wait_for_idle_walsender(job: Job) -> None:
    query = (
        "SELECT count(*) FROM pg_stat_activity JOIN pg_replication_slots ON pid = active_pid"
        " WHERE slot_name = %s AND wait_event ILIKE 'WalSenderWaitForWal'"
    )
    with job.db.connect() as connection:
        wait_until(
            lambda: connection.execute(query, [job.name]).fetchone() == (1,), "an idle walsender"
        )


@contextlib.contextmanager
def _open_sent_counter(backlog: Backlog, job: Job) -> Iterator[Callable[[], float]]:
    """Counts the events that the walsender has sent, estimated from sent_lsn."""
    query = (
        "SELECT sent_lsn::text FROM pg_stat_replication JOIN pg_replication_slots"
        " ON pid = active_pid WHERE slot_name = %s AND sent_lsn IS NOT NULL"
    )
    with backlog.db.connect() as connection:

        def count_sent_events() -> float:
            row = connection.execute(query, [job.name]).fetchone()
            lsn = parse_lsn(row[0]) if row else backlog.start
            return backlog.workload.events * (lsn - backlog.start) / (backlog.end - backlog.start)

        yield count_sent_events


@dataclass(frozen=True)
class Live:
    """One-row transactions at a steady rate, timed from the insert to a read_committed consumer.
    With `rate` zero, it measures idle CPU and memory."""

    title: str
    systems: tuple[str, ...]
    rate: int

    def run(self, environment: Environment, system: System, size: Size, label: str) -> Measurements:
        clients = 4
        client_event_count = int(self.rate * size.seconds / clients)
        with (
            environment.create_job(_create_empty_backlog(environment)) as job,
            system.run_relay(environment, job) as relay,
            environment.start_probe(
                job, max(client_event_count * clients, 1), ordered=False
            ) as probe,
        ):
            _wait_for_progress(
                relay,
                lambda: environment.count_delivered(job),
                _write_warm_up_events(job, 200),
                0.02,
            )
            probe.wait_for_log("primed")
            if not self.rate:
                probe.kill()
                time.sleep(2)
            before = Sample.capture(environment, relay, 0)
            with environment.profile(label, relay):
                if self.rate:
                    self._write(environment, job, clients, client_event_count)
                else:
                    time.sleep(size.seconds)
                span = Sample.capture(environment, relay, client_event_count * clients).subtract(
                    before
                )
            measurements = {
                **span.get_cpu_measurements("percent", 100 / span.wall),
                "rss_mb": relay.get_peak_rss() / 1e6,
            }
            if self.rate:
                probe_result = verify_probe(probe)
                measurements["offered"] = span.events / span.wall
                measurements |= {f"{p}_ms": probe_result[f"{p}_us"] / 1000 for p in ("p50", "p99")}
        return measurements

    def _write(
        self, environment: Environment, job: Job, clients: int, client_event_count: int
    ) -> None:
        script = create_temp_dir("pgbench") / "event.sql"
        arguments = f"n, n, 1, {job.workload.topics}, {KEYS}, '{job.workload.padding}'"
        script.write_text(
            INSERT.replace("*", "e.*") + f" nextval('numbers') n, events({arguments}) e"
        )
        options = f"-n -M prepared -c {clients} -t {client_event_count} -R {self.rate}".split()
        with Process(
            [environment.postgres.bin_dir / "pgbench", *options, "-f", script, job.conninfo]
        ) as p:
            p.check(60 + 10 * clients * client_event_count / self.rate)


@dataclass(frozen=True)
class Start:
    """From starting the relay to its first record in Kafka."""

    title: str
    systems: tuple[str, ...]

    def run(self, environment: Environment, system: System, size: Size, label: str) -> Measurements:
        with environment.create_job(_create_empty_backlog(environment)) as job:
            _write_warm_up_events(job, 1)
            started = time.monotonic()
            with system.run_relay(environment, job) as relay:
                _wait_for_progress(relay, lambda: environment.count_delivered(job), 1, 0.002)
                return {"start_ms": (time.monotonic() - started) * 1000}


@dataclass(frozen=True)
class Takeover:
    """From the exit of a relay, which has freed the slot, to its standby's first record."""

    title: str
    systems: tuple[str, ...]

    def run(self, environment: Environment, system: System, size: Size, label: str) -> Measurements:
        with (
            environment.create_job(_create_empty_backlog(environment)) as job,
            system.run_relay(environment, job) as first,
        ):
            first.wait_for_log("streaming")
            with system.run_relay(environment, job) as standby:
                standby.wait_for_log("standing by")
                first.stop()
                started = time.monotonic()
                _wait_for_progress(
                    standby,
                    lambda: environment.count_delivered(job),
                    _write_warm_up_events(job, 1),
                    0.002,
                )
                return {"start_ms": (time.monotonic() - started) * 1000}


def _create_empty_backlog(environment: Environment) -> Backlog:
    environment.drop_backlog()
    return environment.get_backlog(Workload(0))


def _write_warm_up_events(job: Job, count: int) -> int:
    """Write events that the probe does not count."""
    job.db.run_sql(
        f"{INSERT} events(-{count}, -1, 1, {job.workload.topics}, {KEYS}, '{job.workload.padding}')"
    )
    return count


Case = Drain | Live | Start | Takeover

_RELAYS = ("walpost", "walpost-streaming", "debezium")
_RELAYS_AND_BASELINE = (*_RELAYS, "pg_recvlogical")
_LIVE = ("walpost", "debezium-latency")
_ALL_READ_MODES = ("walpost-eager", "walpost-streaming", "walpost")
_EXACTLY_ONCE_SYSTEMS = ("walpost-once", "walpost-once-newest", "debezium-once")
_WALPOST_ONLY = ("walpost",)
_WALPOST_READ_MODES = ("walpost-streaming", "walpost")
_FORMAT_SYSTEMS = ("walpost", *(f"walpost-{name}" for name in FORMAT_FLAGS))

_batch = functools.partial(Workload, per_commit=100)
_SLOW = Workload(snapshot_every=30_000)
_WIDER = ", ".join(f"ADD a{n} text DEFAULT 'some words', ADD b{n} int DEFAULT 7" for n in range(15))
_BYTEA = "ALTER payload TYPE bytea"

# Cases that share a backlog are adjacent, so that it is written once.
CASES: dict[str, Case] = {
    "backlog": Drain("1 row a transaction", _RELAYS_AND_BASELINE),
    "backlog-tls": Drain("1 row a transaction, TLS", _RELAYS, tls=True),
    "backlog-once": Drain("1 row a transaction, exactly-once", ("walpost", "walpost-once")),
    "readers": Drain("Read modes", _ALL_READ_MODES),
    "readers-tls": Drain("Read modes, TLS", _ALL_READ_MODES, tls=True),
    "readers-high-latency": Drain("Read modes, 5 ms round trip", _ALL_READ_MODES, round_trip=0.005),
    "batch": Drain("100 rows a transaction", _RELAYS_AND_BASELINE, _batch()),
    "batch-tls": Drain("100 rows a transaction, TLS", _RELAYS, _batch(), tls=True),
    "formats": Drain("Formats, converters and metrics", _FORMAT_SYSTEMS, _batch()),
    "slow": Drain("1 row a transaction, written slowly", _RELAYS, _SLOW),
    "slow-long": Drain("Five times that backlog", ("walpost", "debezium"), _SLOW, 5),
    "unrelated-wal": Drain(
        "1 row a transaction, and 4 of another table", _RELAYS, Workload(unrelated_rows=4), 1 / 2
    ),
    "large-transactions": Drain(
        "Two large transactions", _WALPOST_READ_MODES, Workload(per_commit=10**8)
    ),
    "scale-base": Drain("Scaling: the base case", _WALPOST_READ_MODES, _batch()),
    "scale-tenfold": Drain("Ten times the backlog", _WALPOST_READ_MODES, _batch(), 10),
    "scale-topics": Drain(
        "1,000 topics", _WALPOST_READ_MODES, _batch(topics=1000, partitions=1), 3
    ),
    "scale-partitions": Drain("1,000 partitions", _WALPOST_READ_MODES, _batch(partitions=250), 3),
    "scale-one-key": Drain("One key", _WALPOST_READ_MODES, _batch(keys=1)),
    "scale-wide": Drain("30 more columns", _WALPOST_READ_MODES, _batch(alter=_WIDER)),
    "scale-bytea": Drain("A bytea payload", _WALPOST_READ_MODES, _batch(alter=_BYTEA)),
    "scale-100b": Drain("Payloads of 100 bytes", _WALPOST_READ_MODES, _batch(payload_bytes=100)),
    "scale-1kb": Drain("Payloads of 1 kB", _WALPOST_READ_MODES, _batch(payload_bytes=1000)),
    "scale-10kb": Drain(
        "Payloads of 10 kB", _WALPOST_READ_MODES, _batch(payload_bytes=10_000), 1 / 8
    ),
    "scale-900kb": Drain(
        "Payloads of 900 kB", _WALPOST_READ_MODES, Workload(payload_bytes=900_000), 1 / 720
    ),
    "live-100": Live("Live, 100 a second", _LIVE, 100),
    "live-1000": Live("Live, 1,000 a second", (*_LIVE, "debezium-stock"), 1000),
    "live-5000": Live("Live, 5,000 a second", _LIVE, 5000),
    "live-once": Live("Live, 1,000 a second, exactly-once", _EXACTLY_ONCE_SYSTEMS, 1000),
    "live-once-100": Live("Live, 100 a second, exactly-once", _EXACTLY_ONCE_SYSTEMS, 100),
    "idle": Live("Idle", _WALPOST_ONLY, 0),
    "start": Start("Start to first record", _WALPOST_ONLY),
    "takeover": Takeover("Takeover by a standby relay", _WALPOST_ONLY),
}

GROUPS = {
    "backlogs": ["backlog", "backlog-tls", "batch", "batch-tls"],
    "live": ["live-100", "live-1000", "live-5000"],
    "exactly-once": ["backlog-once", "live-once", "live-once-100"],
    "catch-up": ["slow", "slow-long", "unrelated-wal", "large-transactions"],
    "read-modes": [name for name in CASES if name.startswith("readers")],
    "scaling": [name for name in CASES if name.startswith("scale")],
    "all": list(CASES),
}
GROUPS["headline"] = [*GROUPS["backlogs"], *GROUPS["live"], "idle", "start"]
