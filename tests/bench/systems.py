"""The programs that are measured, and their tuning."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stack import Process, Relay, build_debezium_config, fetch_newest_librdkafka, get_release_binary

from .environment import Environment, Job


@dataclass(frozen=True)
class Walpost:
    flags: tuple[str, ...] = ()
    binary: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    newest_librdkafka: bool = False

    @classmethod
    def parse(cls, text: str) -> Walpost:
        """[VARIABLE=VALUE...] [BINARY] [FLAG...], as a shell would read it."""
        words = shlex.split(text)
        env = {}
        while words and (setting := re.fullmatch(r"(\w+)=(.*)", words[0])):
            env[setting[1]] = setting[2]
            words.pop(0)
        binary = Path(words.pop(0)).resolve() if words and not words[0].startswith("-") else None
        return cls(tuple(words), binary, env)

    @contextlib.contextmanager
    def run_relay(self, environment: Environment, job: Job) -> Iterator[Process]:
        library = (
            {"LD_LIBRARY_PATH": str(fetch_newest_librdkafka())} if self.newest_librdkafka else {}
        )
        with Relay(
            *("run", "--postgres", job.conninfo, "--brokers", environment.kafka.bootstrap),
            *("--slot", job.name, "--publication", "bench"),
            *("--topic", job.name + ".{aggregate_type}", *self.flags),
            binary=self.binary or get_release_binary(),
            env={**library, **self.env},
        ) as relay:
            yield relay
            relay.stop()
            relay.check()


@dataclass(frozen=True)
class Debezium:
    tuning: Mapping[str, object]

    @property
    def exactly_once(self) -> bool:
        return "exactly.once.support" in self.tuning

    @contextlib.contextmanager
    def run_relay(self, environment: Environment, job: Job) -> Iterator[Process]:
        worker = environment.get_worker(self.exactly_once)
        router = {
            "route.by.field": "aggregate_type",
            "route.topic.replacement": job.name + ".${routedByValue}",
            "table.field.event.key": "aggregate_id",
            "table.fields.additional.placement": "event_type:header:type",
        }
        config = {
            **build_debezium_config(job.db, job.name, "bench"),
            "database.port": job.port,
            "database.sslmode": job.sslmode,
            **{f"transforms.outbox.{name}": value for name, value in router.items()},
            **self.tuning,
        }
        worker.add(job.name, config)
        yield worker.process
        worker.remove(job.name)


@dataclass(frozen=True)
class Recvlogical:
    """Postgres's own client, writing to /dev/null: the cost of the stream, read eagerly."""

    @contextlib.contextmanager
    def run_relay(self, environment: Environment, job: Job) -> Iterator[Process]:
        options = (
            "--start --no-loop -F 0 -f /dev/null -o proto_version=1 -o publication_names=bench"
        )
        program = environment.postgres.bin_dir / "pg_recvlogical"
        with Process([program, "-d", job.conninfo, "-S", job.name, *options.split()]) as process:
            yield process


System = Walpost | Debezium | Recvlogical

_TUNED: dict[str, object] = {
    "skipped.operations": "u,d,t",
    "extended.headers.enabled": False,
    "statistics.metrics.enabled": False,
    "producer.override.enable.idempotence": True,
    "producer.override.acks": "all",
    "producer.override.max.in.flight.requests.per.connection": 5,
}
_THROUGHPUT: dict[str, object] = {
    **_TUNED,
    "poll.interval.ms": 100,
    "max.batch.size": 16384,
    "max.queue.size": 131072,
    "producer.override.linger.ms": 20,
    "producer.override.batch.size": 1_000_000,
    "producer.override.buffer.memory": 128 << 20,
}
_LATENCY: dict[str, object] = {
    **_TUNED,
    "poll.interval.ms": 1,
    "max.batch.size": 1,
    "producer.override.linger.ms": 0,
    "producer.override.batch.size": 131072,
}

FORMAT_FLAGS = {
    "metrics": "--listen 127.0.0.1:0",
    "protobuf": "--format protobuf",
    "cloudevents": "--format cloudevents",
    "json": "--key-converter json --value-converter json",
    "json-schema": "--key-converter json-schema --value-converter json-schema",
    "expanded": "--value-converter json --expand-json",
}

SYSTEMS: dict[str, System] = {
    **{f"walpost-{name}": Walpost.parse(flags) for name, flags in FORMAT_FLAGS.items()},
    "walpost": Walpost(),
    "walpost-streaming": Walpost(("--catch-up", "off")),
    "walpost-eager": Walpost(("--catch-up", "off", "--pacing", "off")),
    "walpost-newest": Walpost(newest_librdkafka=True),
    "walpost-once": Walpost(("--exactly-once",)),
    "walpost-once-newest": Walpost(("--exactly-once",), newest_librdkafka=True),
    "debezium": Debezium(_THROUGHPUT),
    "debezium-latency": Debezium(_LATENCY),
    "debezium-stock": Debezium({}),
    "debezium-once": Debezium(
        {**_LATENCY, "max.batch.size": 2048, "exactly.once.support": "required"}
    ),
    "pg_recvlogical": Recvlogical(),
}
