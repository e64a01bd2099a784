"""An outbox table with its slot and topics, and the relays that serve it."""

from collections.abc import Iterable, Mapping
from typing import Any

from .checker import DeliveryReport, Event, check_delivery
from .kafka import Kafka
from .postgres import Database, Slot
from .process import Arg
from .reader import Record
from .relay import Relay
from .waiting import TIMEOUT, wait_until

TABLE = """CREATE TABLE outbox (
    id bigint PRIMARY KEY, aggregate_type text, aggregate_id text, payload jsonb)"""

_HELPER_SQL = """
CREATE TABLE unrelated (x text);
CREATE SEQUENCE event_ids START 1000000000;
CREATE FUNCTION insert_event(i bigint, t text DEFAULT 'order', k text DEFAULT 'k') RETURNS void
LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO outbox (id, aggregate_type, aggregate_id, payload)
    VALUES (i, t, k, jsonb_build_object('n', i));
END $$"""


class Outbox:
    """`name` names the slot and the publication, and starts each topic: NAME.{aggregate_type}.

    Relays get those and the servers from `env`, so that a flag on the command line overrides them.
    """

    def __init__(self, db: Database, kafka: Kafka, name: str) -> None:
        self.db = db
        self.kafka = kafka
        self.name = name
        self.prefix = f"{name}."
        self.relays: list[Relay] = []
        self.env = {
            "WALPOST_POSTGRES": db.get_conninfo(),
            "WALPOST_BROKERS": kafka.bootstrap,
            "WALPOST_SLOT": name,
            "WALPOST_TOPIC": self.get_topic("{aggregate_type}"),
        }

    def create(self, table: str = TABLE) -> Outbox:
        """Create the table, the `unrelated` table, insert_event(id, type, key), the publication
        and the slot."""
        self.db.run_sql(f"{table}; {_HELPER_SQL}")
        self.db.run_sql(
            f"CREATE PUBLICATION {self.name} FOR TABLE outbox"
            " WITH (publish = 'insert', publish_via_partition_root = true)"
        )
        self.create_slot()
        return self

    def create_slot(self) -> None:
        self.db.run_sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [self.name])

    def drop_slot(self) -> None:
        self.wait_slot_inactive()
        self.db.run_sql("SELECT pg_drop_replication_slot(%s)", [self.name])

    def set_sender_timeout(self, seconds: int) -> None:
        """Set wal_sender_timeout for relays that are started after this call."""
        self.env["PGOPTIONS"] = f"-c wal_sender_timeout={seconds}s"

    def set_exactly_once(self, enabled: bool = True) -> Outbox:
        """Set --exactly-once, and a private checkpoint topic, for relays that start later."""
        self.env["WALPOST_EXACTLY_ONCE"] = str(enabled).lower()
        self.env["WALPOST_CHECKPOINT_TOPIC"] = f"{self.name}-checkpoints"
        return self

    def get_topic(self, aggregate_type: str = "order") -> str:
        return self.prefix + aggregate_type

    def insert_event(
        self, event_id: int, aggregate_type: str | None = "order", key: str | None = "k"
    ) -> int:
        """Commit one event; return an LSN at or past the end of its commit."""
        self.db.run_sql("SELECT insert_event(%s, %s, %s)", [event_id, aggregate_type, key])
        return self.db.get_lsn()

    def insert_events(self, count: int, aggregate_type: str = "order", keys: int = 100) -> None:
        """Commit `count` events in one transaction."""
        self.db.run_sql(
            "INSERT INTO outbox (id, aggregate_type, aggregate_id, payload)"
            " SELECT nextval('event_ids'), %s, 'k' || n %% %s, jsonb_build_object('n', n)"
            " FROM generate_series(1, %s) n",
            [aggregate_type, keys, count],
        )

    def write_unrelated_wal(self, rows: int = 20_000) -> int:
        """Write about 570 bytes of WAL a row to another table; return the LSN after it."""
        self.db.run_sql(
            "INSERT INTO unrelated SELECT repeat('x', 500) FROM generate_series(1, %s)", [rows]
        )
        return self.db.get_lsn()

    def spawn(
        self,
        *args: Arg,
        proxied: bool = False,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Relay:
        """Start any walpost command. With `proxied` it reaches Kafka through the proxies."""
        brokers = {"WALPOST_BROKERS": self.kafka.proxied} if proxied else {}
        self.relays.append(Relay(*args, env={**self.env, **brokers, **(env or {})}, **options))
        return self.relays[-1]

    def start(self, *flags: Arg, ready: bool = True, **options: Any) -> Relay:
        """Start `walpost run` with --listen, and wait until it is ready."""
        options.setdefault("listen", True)
        relay = self.spawn("run", *flags, **options)
        return relay.wait_ready() if ready else relay

    def call(self, *args: Arg, code: int | None = 0, **options: Any) -> Relay:
        """Run a walpost command, and assert that it exits with `code` unless that is None."""
        relay = self.spawn(*args, **options)
        if relay.wait(2 * TIMEOUT) != code and code is not None:
            raise AssertionError(f"walpost exited with {relay.exit_code}, not {code}:\n{relay.log}")
        return relay

    def drain(self, *flags: Arg, **options: Any) -> list[Record]:
        """Run `walpost run --until-caught-up`, then return all records in the topics."""
        self.call("run", "--until-caught-up", *flags, **options)
        return self.read()

    def read(self, count: int = 0) -> list[Record]:
        """Wait for `count` records, then return all records in the topics."""
        return self.kafka.read(prefix=self.prefix, count=count)

    def read_ids(self, count: int = 0) -> list[int]:
        """As read(), but only the ids. They are in order if the events share a topic and key."""
        return [int(record.id) for record in self.read(count)]

    def get_slot(self) -> Slot:
        slot = self.db.get_slot(self.name)
        if not slot:
            raise AssertionError(f"slot {self.name} does not exist")
        return slot

    def wait_confirmed(self, lsn: int | None = None, timeout: float = TIMEOUT) -> None:
        """Wait until confirmed_flush_lsn reaches `lsn`, by default the current WAL position."""
        target = lsn or self.db.get_lsn()
        wait_until(lambda: self.get_slot().confirmed >= target, "the slot to be confirmed", timeout)

    def wait_sent(self, lsn: int) -> None:
        """Wait until sent_lsn of the slot's walsender reaches `lsn`."""
        query = "SELECT sent_lsn - '0/0' >= %s FROM pg_stat_replication WHERE pid = %s"
        wait_until(
            lambda: bool(self.db.query_value(query, [lsn, self.get_slot().pid])),
            "the WAL to be sent",
        )

    def wait_slot_inactive(self) -> None:
        wait_until(lambda: not self.get_slot().pid, "an inactive slot")

    def get_committed_events(self) -> list[Event]:
        """The table's rows in id order, which for insert_events() and Writers is each key's
        commit order."""
        rows = self.db.run_sql(
            "SELECT id::text, %s || aggregate_type, convert_to(aggregate_id::text, 'UTF8')"
            " FROM outbox ORDER BY outbox.id",
            [self.prefix],
        )
        return [Event(*row) for row in rows]

    def wait_complete(self, committed: Iterable[Event] | None = None) -> DeliveryReport:
        """Wait until every committed event is in Kafka; assert no phantom and each key's order."""
        events = list(self.get_committed_events() if committed is None else committed)
        missing = {event.id for event in events}
        with self.kafka.create_reader(prefix=self.prefix) as reader:
            seen_count = 0

            def is_complete(records: list[Record]) -> bool:
                nonlocal seen_count
                missing.difference_update(record.id for record in records[seen_count:])
                seen_count = len(records)
                return not missing or (
                    bool(self.relays) and not any(r.running for r in self.relays)
                )

            try:
                reader.read_until(is_complete)
            except TimeoutError:
                pass  # The report names what is lost.
            return check_delivery(reader.read_to_end(), events).assert_complete()
