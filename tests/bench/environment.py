"""The servers, the workloads, and the measurement tools."""

import contextlib
import functools
import itertools
import json
import os
import random
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from stack import (
    CertificateAuthority,
    Connect,
    Database,
    Kafka,
    Postgres,
    Process,
    create_temp_dir,
    wait_until,
)
from stack.process import get_cpu_seconds, run
from stack.reader import fetch_end_offsets

BENCH_DIR = Path(__file__).parent
KEYS = 50_000
INSERT = "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) SELECT * FROM"

_POSTGRES = {
    "shared_buffers": "512MB",
    "max_wal_size": "50GB",
    "checkpoint_timeout": "1d",
    "autovacuum": "off",
    "jit": "off",
}
_BROKER = {"auto.create.topics.enable": "false", "log.segment.delete.delay.ms": 0}
_BROKER_JVM = ("-Xms1g", "-Xmx1g", "-XX:+UseParallelGC")
_CONNECT_JVM = ("-Xms2g", "-Xmx2g", "-XX:+UseParallelGC")


@dataclass(frozen=True)
class Workload:
    events: int = 0
    per_commit: int = 1
    payload_bytes: int = 265
    topics: int = 4
    partitions: int = 3
    snapshot_every: int = 0
    unrelated_rows: int = 0
    keys: int = KEYS
    alter: str = ""  # an ALTER TABLE action, applied before the inserts

    @functools.cached_property
    def padding(self) -> str:
        """Random, so that Postgres does not compress a large payload away."""
        return random.Random(1).randbytes(self.payload_bytes).hex()[: self.payload_bytes - 80]


@dataclass(frozen=True)
class Backlog:
    """The events between the LSNs `start` and `end`, retained by the slot `backlog`."""

    workload: Workload
    db: Database
    start: int
    end: int


@dataclass(frozen=True)
class Job:
    """What a system relays: slot `name`, to the topics `name`.{aggregate_type}."""

    name: str
    db: Database
    workload: Workload
    port: int
    sslmode: str

    @property
    def conninfo(self) -> str:
        return self.db.get_conninfo(port=self.port, sslmode=self.sslmode)

    @property
    def topics(self) -> list[str]:
        return [f"{self.name}.{number}" for number in range(self.workload.topics)]


def write_backlog(db: Database, workload: Workload) -> None:
    call = "CALL write_backlog(%s::int, %s, %s::bigint, %s::int, %s::int, %s::int, %s, %s, %s)"
    writers = min(workload.keys, 2)
    params = [
        writers,
        workload.events,
        workload.per_commit,
        workload.topics,
        workload.keys,
        workload.padding,
    ]
    params += [workload.snapshot_every, workload.unrelated_rows]
    with ThreadPoolExecutor(writers) as pool:
        list(pool.map(lambda writer: db.run_sql(call, [writer, *params]), range(writers)))
    db.run_sql("CREATE TABLE flush_the_wal (); DROP TABLE flush_the_wal")


class Environment(contextlib.ExitStack):
    def __init__(self, bin_dir: Path, perf_dir: Path | None) -> None:
        super().__init__()
        self.perf_dir = perf_dir
        self._probe = create_temp_dir("probe") / "probe"
        run(["cc", "-O2", "-D_GNU_SOURCE", "-o", self._probe, BENCH_DIR / "probe.c", "-lrdkafka"])
        self.postgres = self.enter_context(
            Postgres(_POSTGRES, bin_dir=bin_dir, tls=CertificateAuthority())
        )
        self.kafka = self.enter_context(Kafka(1, _BROKER, jvm=_BROKER_JVM))
        self._consumer = self.enter_context(self.kafka.create_reader()).consumer
        self._names = (f"bench{number}" for number in itertools.count())
        self._workers: dict[bool, Connect] = {}
        self._backlog: Backlog | None = None

    def get_worker(self, exactly_once: bool) -> Connect:
        """Exactly-once is a worker-level setting, so each mode has a separate worker."""
        if exactly_once not in self._workers:
            support = {"exactly.once.source.support": "enabled" if exactly_once else "disabled"}
            worker = Connect(self.kafka, support, jvm=_CONNECT_JVM)
            self._workers[exactly_once] = self.enter_context(worker)
        return self._workers[exactly_once]

    def get_backlog(self, workload: Workload) -> Backlog:
        """Only the last one is kept, so that no other workload's WAL follows it."""
        if self._backlog and self._backlog.workload == workload:
            return self._backlog
        self.drop_backlog()
        db = self.postgres.create_database(next(self._names))
        db.run_sql((BENCH_DIR / "workload.sql").read_text())
        if workload.alter:
            db.run_sql(f"ALTER TABLE outbox {workload.alter}")
        db.run_sql("SELECT pg_create_logical_replication_slot('backlog', 'pgoutput')")
        start = db.get_lsn()
        write_backlog(db, workload)
        self._backlog = Backlog(workload, db, start, db.get_lsn())
        return self._backlog

    def drop_backlog(self) -> None:
        if self._backlog:
            self._backlog.db.drop()
        self._backlog = None

    @contextlib.contextmanager
    def create_job(
        self, backlog: Backlog, tls: bool = False, round_trip: float = 0
    ) -> Iterator[Job]:
        """A copy of the backlog's slot, and empty topics."""
        self.postgres.proxy.delay(round_trip)
        port = self.postgres.proxy.port if round_trip else self.postgres.port
        db, workload = backlog.db, backlog.workload
        job = Job(next(self._names), db, workload, port, "require" if tls else "disable")
        db.run_sql("SELECT pg_copy_logical_replication_slot('backlog', %s)", [job.name])
        self.kafka.create_topics(*job.topics, partitions=workload.partitions)
        self.count_delivered(job)
        yield job
        wait_until(lambda: (slot := db.get_slot(job.name)) and not slot.pid, "an inactive slot")
        db.run_sql("SELECT pg_drop_replication_slot(%s)", [job.name])
        self.kafka.delete_topics(*job.topics)

    def count_delivered(self, job: Job) -> int:
        """The sum of the end offsets, in which a Kafka transaction's markers count too."""
        partitions = list(itertools.product(job.topics, range(job.workload.partitions)))
        return sum(fetch_end_offsets(self._consumer, partitions).values())

    def start_probe(self, job: Job, events: int, ordered: bool) -> Process:
        topic_args = [
            self.kafka.bootstrap,
            f"{job.name}.",
            job.workload.topics,
            job.workload.partitions,
        ]
        return Process(
            [self._probe, *map(str, topic_args), events, job.workload.keys if ordered else 0]
        )

    def _list_backend_pids(self) -> list[int]:
        pid = self.postgres.process.pid
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def get_postgres_cpu_seconds(self) -> float:
        """Sum over running and exited backends, since a relay may use several connections."""
        total = 0.0
        for pid in self._list_backend_pids():
            with contextlib.suppress(OSError):
                total += get_cpu_seconds(pid)
        stat = Path(f"/proc/{self.postgres.process.pid}/stat").read_text().split()
        return total + (int(stat[15]) + int(stat[16])) / os.sysconf("SC_CLK_TCK")

    @contextlib.contextmanager
    def profile(self, label: str, relay: Process) -> Iterator[None]:
        """`perf record` of the relay, the broker and Postgres, with --perf."""
        if not self.perf_dir:
            yield
            return
        pids: Sequence[int] = [
            relay.pid,
            self.kafka.brokers[0].process.pid,
            *self._list_backend_pids(),
        ]
        output = self.perf_dir / f"{label}.perf"
        command = ["perf", "record", "-g", "-F", "999", "-o", str(output), "-p"]
        with Process([*command, ",".join(map(str, pids))]) as perf:
            yield
            perf.signal(signal.SIGINT)
            if perf.wait() > 0:
                raise RuntimeError(f"perf failed:\n{perf.log}")


def verify_probe(probe: Process) -> dict[str, int]:
    """The probe's result, provided that every event arrived, once and in order."""
    probe_result: dict[str, int] = json.loads(probe.check(600))
    if probe_result["lost"] or probe_result["duplicates"] or probe_result["out_of_order"]:
        raise RuntimeError(f"the events did not all arrive once and in order: {probe_result}")
    return probe_result
