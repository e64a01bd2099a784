"""The servers, and two relays that share one slot."""

import contextlib
import signal
from collections.abc import Sequence

import psycopg

from stack import (
    Event,
    Kafka,
    Outbox,
    Postgres,
    Proxy,
    Record,
    Relay,
    get_release_binary,
    wait_until,
)

TYPES = ("order", "payment", "shipment")
TRANSIENT_TYPE = "transient"  # its topic is deleted by faults, which write its only events

DEAD_LETTER_TOPIC = "dead-letters"

# Short, so that a fault of a few seconds exceeds it.
TIMEOUT_S = 2
_KAFKA = {
    "broker.session.timeout.ms": 3000,
    "auto.leader.rebalance.enable": "false",
    "log.cleaner.enable": "false",
    "log.message.timestamp.after.max.ms": 3_600_000,
}
_FLAGS = (
    *("--drain-timeout", f"{TIMEOUT_S}s"),
    *("-X", f"request.timeout.ms={TIMEOUT_S * 1000}"),
    *("-X", f"socket.timeout.ms={TIMEOUT_S * 1000 + 500}"),
    *("--header", "position=@position"),
    *("--dead-letter-topic", DEAD_LETTER_TOPIC),
)
_PROGRESS_TIMEOUT_S = 120

# Committed events are copied to another table, because --after-publish may delete outbox rows.
# Bad events have negative ids.
_RECORD_WRITES = """
ALTER TABLE outbox ADD created timestamptz;
CREATE TABLE written (id bigint, aggregate_type text, aggregate_id text);
CREATE FUNCTION record_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO written VALUES (NEW.id, NEW.aggregate_type, NEW.aggregate_id);
    RETURN NEW;
END $$;
CREATE TRIGGER record_write AFTER INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION record_write()"""


class Failure(Exception):
    """walpost violated an invariant."""


class RelayInstance:
    """A relay across its restarts, with its own role and proxy to Postgres."""

    def __init__(self, outbox: Outbox, role: str, proxy: Proxy, flags: Sequence[str]) -> None:
        self.role = role
        self.proxy = proxy
        self.is_stopped = True
        self.relay: Relay
        self._outbox = outbox
        self._flags = flags
        outbox.db.run_sql(f"CREATE ROLE {role} LOGIN SUPERUSER")

    def start(self) -> None:
        if self.is_stopped:
            conninfo = self._outbox.db.get_conninfo(user=self.role, port=self.proxy.port)
            self.relay = self._outbox.start(
                *("--postgres", conninfo, *_FLAGS, *self._flags),
                ready=False,
                proxied=True,
                binary=get_release_binary(),
            )
            self.is_stopped = False

    def check(self) -> None:
        if not self.is_stopped and not self.relay.running:
            raise Failure(f"walpost exited unexpectedly with {self.relay.exit_code}")

    def kill(self) -> None:
        self.check()
        self.relay.close()
        self.is_stopped = True

    def stop(self) -> None:
        self.check()
        if self.is_stopped:
            return
        self.relay.signal(signal.SIGCONT)
        self.relay.wait_for(lambda: self.relay.get("/healthz")[0], "walpost's signal handlers")
        if self.relay.stop() != 0:
            raise Failure(f"walpost exited with {self.relay.exit_code} at SIGTERM")
        self.relay.close()
        self.is_stopped = True


class Environment:
    def __init__(self, exit_stack: contextlib.ExitStack, flags: Sequence[str]) -> None:
        enter_context = exit_stack.enter_context
        self.postgres = enter_context(Postgres({"wal_sender_timeout": f"{TIMEOUT_S}s"}))
        self.kafka = enter_context(Kafka(3, _KAFKA))
        self.db = self.postgres.create_database("soak")
        self.outbox = Outbox(self.db, self.kafka, "soak").create()
        self.db.run_sql(_RECORD_WRITES)
        # The last topic is left for the broker to create at its first use.
        self.kafka.create_topics(*map(self.outbox.get_topic, TYPES[:-1]))
        self.transient_topic = self.outbox.get_topic(TRANSIENT_TYPE)
        self.kafka.create_topics(self.transient_topic)
        self.deleted_records: list[Record] = []  # what that topic held at each deletion
        self.has_pending_transient_events = False
        self.instances = [
            RelayInstance(self.outbox, role, enter_context(Proxy(self.postgres.port)), flags)
            for role in ("left_relay", "right_relay")
        ]
        exit_stack.callback(self._close_relays)

    def _close_relays(self) -> None:
        for relay in self.outbox.relays:
            relay.close()

    def start_instances(self) -> None:
        for instance in self.instances:
            instance.start()

    def wait_progress(self) -> None:
        """Wait until the current LSN is confirmed, and sort the active instance first."""
        target = self.db.get_lsn()
        query = (
            "SELECT usename FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid"
            " WHERE slot_name = %s AND confirmed_flush_lsn - '0/0' >= %s"
        )

        def get_active_role(connection: psycopg.Connection[tuple[str]]) -> tuple[str] | None:
            for instance in self.instances:
                instance.check()
            return connection.execute(query, [self.outbox.name, target]).fetchone()

        with self.db.connect() as connection:
            (role,) = wait_until(
                lambda: get_active_role(connection), "walpost to make progress", _PROGRESS_TIMEOUT_S
            )
        self.has_pending_transient_events = False
        self.instances.sort(key=lambda instance: instance.role != role)

    def get_committed_events(self) -> list[Event]:
        """In id order, which is each key's commit order."""
        rows = self.db.run_sql("SELECT * FROM written WHERE id > 0 ORDER BY id")
        return [Event(str(n), self.outbox.get_topic(kind), key.encode()) for n, kind, key in rows]

    def insert_transient_events(self) -> None:
        self.has_pending_transient_events = True
        self.db.run_sql(
            f"SELECT insert_event(nextval('event_ids'), '{TRANSIENT_TYPE}', 'k' || n)"
            " FROM generate_series(1, 10) n"
        )

    def read_transient_records(self) -> list[Record]:
        """Wait for every committed event of that topic, and return the undeleted records."""
        committed = self.get_committed_events()
        expected_ids = {event.id for event in committed if event.topic == self.transient_topic}
        expected_ids -= {record.id for record in self.deleted_records}
        with self.kafka.create_reader(self.transient_topic) as reader:
            reader.read_until(
                lambda records: expected_ids <= {record.id for record in records},
                "the events of the recreated topic",
            )
            return reader.read_to_end()

    def get_bad_event_ids(self) -> set[str]:
        return {str(n) for (n,) in self.db.run_sql("SELECT id FROM written WHERE id < 0")}
