"""A Kafka Connect worker with Debezium's Postgres connector and outbox router."""

import json
import secrets
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection
from typing import Any

from .downloads import fetch_maven_jars
from .java import FAST_START_JVM_FLAGS, build_java_command, write_properties
from .kafka import Kafka, Properties
from .ports import HOST, release_port, reserve_port
from .postgres import Database
from .process import Closing, Process, create_temp_dir
from .waiting import TIMEOUT

STRING_CONVERTER = "org.apache.kafka.connect.storage.StringConverter"


def build_debezium_config(
    db: Database, slot: str, publication: str | None = None
) -> dict[str, object]:
    """The minimal configuration that routes public.outbox from an existing slot and publication."""
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": HOST,
        "database.port": db.server.port,
        "database.user": "postgres",
        "database.dbname": db.name,
        "topic.prefix": slot,
        "plugin.name": "pgoutput",
        "slot.name": slot,
        "publication.name": publication or slot,
        "publication.autocreate.mode": "disabled",
        "snapshot.mode": "no_data",
        "table.include.list": "public.outbox",
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
    }


class Connect(Closing):
    """A running worker in distributed mode. Keys and values are strings unless `properties` or a
    connector says otherwise."""

    def __init__(
        self,
        kafka: Kafka,
        properties: Properties | None = None,
        *,
        jvm: Sequence[str] = FAST_START_JVM_FLAGS,
    ) -> None:
        self.port = reserve_port()
        directory = create_temp_dir("connect")
        (directory / "plugins").mkdir()
        (directory / "plugins/debezium").symlink_to(fetch_maven_jars("debezium"))
        group = f"connect-{secrets.token_hex(4)}"
        worker: dict[str, object] = {
            "bootstrap.servers": kafka.bootstrap,
            "group.id": group,
            "listeners": f"http://{HOST}:{self.port}",
            "plugin.path": directory / "plugins",
            "plugin.discovery": "service_load",
            "key.converter": STRING_CONVERTER,
            "value.converter": STRING_CONVERTER,
            "offset.storage.partitions": 1,
            "status.storage.partitions": 1,
        }
        for store in ("config", "offset", "status"):
            worker[f"{store}.storage.topic"] = f"{group}-{store}"
            worker[f"{store}.storage.replication.factor"] = -1
        config = write_properties(directory / "worker.properties", {**worker, **(properties or {})})
        main = "org.apache.kafka.connect.cli.ConnectDistributed"
        self.process = Process(
            build_java_command(main, config, jvm=jvm), log_file=directory / "log"
        )
        self.process.wait_for(
            lambda: self.request("GET", "/health")[0] == 200, "Connect to start", 3 * TIMEOUT
        )

    def request(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        """The status and decoded body of a REST call; the status is 0 if the connection fails."""
        connection = HTTPConnection(HOST, self.port, timeout=TIMEOUT)
        try:
            text = None if body is None else json.dumps(body)
            connection.request(method, path, text, {"Content-Type": "application/json"})
            response = connection.getresponse()
            is_json = "json" in response.getheader("Content-Type", "")
            reply = response.read()
            return response.status, json.loads(reply) if reply and is_json else reply
        except OSError as error:
            return 0, str(error)
        finally:
            connection.close()

    def call(self, method: str, path: str, body: object = None) -> Any:
        """A REST call that must succeed. It is repeated while the worker rebalances."""

        def send_request() -> list[Any]:
            status, reply = self.request(method, path, body)
            if status != 409 and not 200 <= status < 300:
                raise RuntimeError(f"{method} {path} returned {status}: {reply}")
            return [] if status == 409 else [reply]

        return self.process.wait_for(send_request, f"{method} {path}")[0]

    def add(self, name: str, config: Mapping[str, object], wait: bool = True) -> None:
        """Create a connector and, with `wait`, wait until its task is running."""
        string_config = {
            k: json.dumps(v) if isinstance(v, bool) else str(v) for k, v in config.items()
        }
        self.call("PUT", f"/connectors/{name}/config", string_config)
        if wait:
            self.process.wait_for(lambda: self.is_running(name), f"connector {name} to run")

    def _fetch_states(self, name: str) -> list[dict[str, str]]:
        status, reply = self.request("GET", f"/connectors/{name}/status")
        return [reply["connector"], *reply["tasks"]] if status == 200 else []

    def get_failure_trace(self, name: str) -> str | None:
        """The stack trace of a connector or task that has failed."""
        return next((s["trace"] for s in self._fetch_states(name) if s["state"] == "FAILED"), None)

    def is_running(self, name: str) -> bool:
        """Raises RuntimeError if the connector or its task has failed."""
        if trace := self.get_failure_trace(name):
            raise RuntimeError(f"connector {name} failed: {trace}")
        return [state["state"] for state in self._fetch_states(name)] == ["RUNNING", "RUNNING"]

    def remove(self, name: str) -> None:
        self.call("DELETE", f"/connectors/{name}")

    @property
    def log(self) -> str:
        return self.process.log

    def close(self) -> None:
        self.process.close()
        release_port(self.port)
