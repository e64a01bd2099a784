"""A temporary cluster of real Kafka brokers."""

import base64
import secrets
import shutil
import socket
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaError, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from .downloads import ensure_cached, fetch_maven_jars
from .java import FAST_START_JVM_FLAGS, build_java_command, run_java, write_properties
from .ports import HOST, release_port, reserve_port
from .process import Arg, Closing, Process, create_temp_dir
from .proxy import Proxy
from .reader import Reader, Record, build_client_config, fetch_end_offsets
from .waiting import TIMEOUT, wait_until

Properties = Mapping[str, object]

_LISTENERS = {"DIRECT": "PLAINTEXT", "PROXIED": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}

_DEFAULTS: Properties = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "DIRECT",
    "num.partitions": 3,
    # Retention goes by a record's own timestamp, which a test may set in the past.
    "log.retention.ms": -1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    # A killed broker is replaced, and may register again, once its session has expired.
    "broker.session.timeout.ms": 5000,
    "broker.heartbeat.interval.ms": 500,
}

# Length, API key, version, correlation id, no client id, no transactional id, timeout.
_INIT_PRODUCER_ID = struct.pack(">ihhihhi", 16, 22, 0, 0, -1, -1, 1000)


def _generate_id() -> str:
    return base64.b32encode(secrets.token_bytes(15)).decode()[:21] + "A"


class Broker:
    """One node. `ports` has a port for each listener; `proxy` forwards to the PROXIED port."""

    def __init__(self, cluster: Kafka, node_id: int) -> None:
        self.cluster = cluster
        self.id = node_id
        self.dir = create_temp_dir("kafka")
        self.ports = {name: reserve_port() for name in cluster.listeners}
        self.proxy = Proxy(self.ports["PROXIED"])
        self.process: Process

    def get_advertised_address(self, listener: str) -> str:
        return self.proxy.address if listener == "PROXIED" else f"{HOST}:{self.ports[listener]}"

    def write_config(self) -> Path:
        node_properties = {
            "node.id": self.id,
            "log.dirs": self.dir / "data",
            "listeners": ",".join(f"{name}://{HOST}:{port}" for name, port in self.ports.items()),
            "advertised.listeners": ",".join(
                f"{n}://{self.get_advertised_address(n)}" for n in self.ports
            ),
        }
        return write_properties(
            self.dir / "server.properties", {**self.cluster.properties, **node_properties}
        )

    def format(self, *options: str) -> Path:
        config = self.write_config()
        run_java("kafka.tools.StorageTool", "format", "-t", self.cluster.id, "-c", config, *options)
        return self.dir / "data"

    def format_from_template(self) -> None:
        """Avoids a JVM start, since formatted log directories differ only in their ids."""
        name = f"{fetch_maven_jars('kafka').name}-formatted"
        template = ensure_cached(name, lambda path: shutil.move(self.format(), path))
        shutil.copytree(template, self.dir / "data")
        ids = {"cluster.id": self.cluster.id, "node.id": self.id, "directory.id": _generate_id()}
        write_properties(self.dir / "data" / "meta.properties", {"version": 1, **ids})

    def launch(self) -> None:
        command = build_java_command("kafka.Kafka", self.write_config(), jvm=self.cluster.jvm)
        self.process = Process(command, log_file=self.dir / "log")

    def wait_ready(self) -> None:
        self.process.wait_for(self._is_responsive, f"broker {self.id} to start", 3 * TIMEOUT)

    def _is_responsive(self) -> bool:
        """Sends InitProducerId. The first one fails, which makes a client back off for seconds."""
        try:
            with socket.create_connection((HOST, self.ports["DIRECT"]), timeout=2) as connection:
                connection.sendall(_INIT_PRODUCER_ID)
                (error,) = struct.unpack(">12xh", connection.recv(14, socket.MSG_WAITALL))
        except OSError, struct.error:
            return False
        return bool(error != KafkaError.COORDINATOR_LOAD_IN_PROGRESS)

    def start(self) -> None:
        self.launch()
        self.wait_ready()

    def stop(self) -> None:
        """A controlled shutdown."""
        self.process.stop()

    def kill(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self.process.close()
        self.proxy.close()
        for port in self.ports.values():
            release_port(port)
        shutil.rmtree(self.dir / "data", ignore_errors=True)


class Kafka(Closing):
    """A running cluster. Topics are created on first use, with three partitions.

    `listeners` adds named listeners, each with its security protocol. `properties` is read at each
    start of a broker. `format_options` go to the storage tool, as --add-scram does. `jvm`
    replaces the flags that trade speed for a cheap start.
    """

    def __init__(
        self,
        nodes: int = 1,
        properties: Properties | None = None,
        *,
        listeners: Mapping[str, str] | None = None,
        format_options: Sequence[str] = (),
        jvm: Sequence[str] = (),
    ) -> None:
        self.id = _generate_id()
        self.jvm = jvm or (*FAST_START_JVM_FLAGS, f"-XX:SharedArchiveFile={_get_class_archive()}")
        self.listeners = {**_LISTENERS, **(listeners or {})}
        self.brokers = [Broker(self, node_id) for node_id in range(1, nodes + 1)]
        self.properties = {**_DEFAULTS, **self._cluster_properties(), **(properties or {})}
        self.bootstrap = self.get_address("DIRECT")
        self.proxied = self.get_address("PROXIED")
        for broker in self.brokers:
            if format_options:
                broker.format(*format_options)
            else:
                broker.format_from_template()
            broker.launch()
        self.start()

    def _cluster_properties(self) -> Properties:
        replicas = min(len(self.brokers), 3)
        voters = (
            f"{broker.id}@{broker.get_advertised_address('CONTROLLER')}" for broker in self.brokers
        )
        protocols = (f"{name}:{protocol}" for name, protocol in self.listeners.items())
        return {
            "controller.quorum.voters": ",".join(voters),
            "listener.security.protocol.map": ",".join(protocols),
            "default.replication.factor": replicas,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.replication.factor": replicas,
            "min.insync.replicas": max(replicas - 1, 1),
            "transaction.state.log.min.isr": max(replicas - 1, 1),
        }

    def get_address(self, listener: str) -> str:
        return ",".join(broker.get_advertised_address(listener) for broker in self.brokers)

    def start(self) -> None:
        """Start the brokers that are down, and wait for all."""
        for broker in self.brokers:
            if not broker.process.running:
                broker.launch()
        for broker in self.brokers:
            broker.wait_ready()
        self.admin = AdminClient(build_client_config(self.bootstrap))
        wait_until(lambda: len(self.fetch_metadata().brokers) == len(self.brokers), "all brokers")

    def stop(self) -> None:
        for broker in self.brokers:
            broker.stop()

    def kill(self) -> None:
        for broker in self.brokers:
            broker.kill()

    def drop_traffic(self) -> None:
        """Discard all traffic to the PROXIED listeners."""
        for broker in self.brokers:
            broker.proxy.drop_traffic()

    def restore(self) -> None:
        for broker in self.brokers:
            broker.proxy.restore()

    def run_tool(self, name: str, *args: Arg) -> str:
        """Run a class of org.apache.kafka.tools, such as AclCommand, against this cluster."""
        main = f"org.apache.kafka.tools.{name}"
        return run_java(main, "--bootstrap-server", self.bootstrap, *args)

    def fetch_metadata(self) -> Any:
        return self.admin.list_topics(timeout=TIMEOUT)

    def list_topics(self, prefix: str = "") -> list[str]:
        return sorted(name for name in self.fetch_metadata().topics if name.startswith(prefix))

    def create_topics(
        self,
        *names: str,
        partitions: int = 3,
        config: Properties | None = None,
        replicas: Sequence[Sequence[int]] | None = None,
        wait: bool = True,
    ) -> None:
        """`replicas` lists the broker ids of each partition, leader first. With `wait`, return
        only when every partition's leader answers."""
        options: dict[str, Any] = {"config": {k: str(v) for k, v in (config or {}).items()}}
        if replicas:
            partitions = len(replicas)
            options["replica_assignment"] = [list(ids) for ids in replicas]
        else:
            options["replication_factor"] = self.properties["default.replication.factor"]
        topics = [NewTopic(name, partitions, **options) for name in names]
        _wait_for_futures(self.admin.create_topics(topics, operation_timeout=TIMEOUT).values())
        if wait:
            self.fetch_end_offsets(*names)

    def delete_topics(self, *names: str) -> None:
        _wait_for_futures(self.admin.delete_topics(list(names), operation_timeout=TIMEOUT).values())
        wait_until(lambda: not set(names) & set(self.list_topics()), "topic deletion")

    def set_producer_quota(self, client_id: str, bytes_per_second: int) -> None:
        """Sends AlterClientQuotas, which the Python client lacks, without starting a JVM."""

        def pack_string(text: str) -> bytes:
            return struct.pack(">h", len(text)) + text.encode()

        one_element = struct.pack(">i", 1)
        request = struct.pack(">hhih", 49, 0, 0, -1) + one_element
        request += one_element + pack_string("client-id") + pack_string(client_id)
        request += one_element + pack_string("producer_byte_rate")
        request += struct.pack(">d??", bytes_per_second, False, False)

        def is_accepted(broker: Broker) -> bool:
            try:
                with socket.create_connection((HOST, broker.ports["DIRECT"]), 5) as connection:
                    connection.sendall(struct.pack(">i", len(request)) + request)
                    (error,) = struct.unpack(">16xh", connection.recv(18, socket.MSG_WAITALL))
            except OSError, struct.error:
                return False
            return bool(error == 0)

        wait_until(lambda: any(map(is_accepted, self.brokers)), "the quota to be set")

    def fetch_end_offsets(self, *names: str) -> dict[tuple[str, int], int]:
        """The last stable offset of each partition of these topics."""

        def list_partitions() -> list[tuple[str, int]]:
            topics = self.fetch_metadata().topics
            if not all(name in topics and topics[name].partitions for name in names):
                return []
            return [(name, number) for name in names for number in topics[name].partitions]

        partitions = wait_until(list_partitions, "the topics to be listed")
        with self.create_reader(*names) as reader:
            return fetch_end_offsets(reader.consumer, partitions)

    def create_producer(self) -> Any:
        """Create an independent producer that uses walpost's default partitioner."""
        return Producer(build_client_config(self.bootstrap) | {"partitioner": "murmur2_random"})

    def create_reader(self, *topics: str, prefix: str | None = None, **config: object) -> Reader:
        return Reader(self.bootstrap, topics, prefix, config)

    def read(self, *topics: str, prefix: str | None = None, count: int = 0) -> list[Record]:
        """Wait for `count` records in these topics, then return all their records."""
        with self.create_reader(*topics, prefix=prefix) as reader:
            reader.read_until(lambda records: len(records) >= count, f"{count} records")
            return reader.read_to_end()

    @property
    def log(self) -> str:
        return "".join(broker.process.log for broker in self.brokers)

    def close(self) -> None:
        vars(self).pop("admin", None)
        for broker in self.brokers:
            broker.close()


def _get_class_archive() -> Path:
    """Return the broker's class data sharing archive. A different JVM build ignores it."""

    def create_archive(path: Path) -> None:
        path.mkdir()
        with Kafka(
            jvm=(*FAST_START_JVM_FLAGS, f"-XX:ArchiveClassesAtExit={path}/broker.jsa")
        ) as kafka:
            kafka.create_topics("any")
            kafka.stop()

    return ensure_cached(f"{fetch_maven_jars('kafka').name}-classes", create_archive) / "broker.jsa"


def _wait_for_futures(futures: Iterable[Any]) -> None:
    for future in futures:
        future.result()
