"""Derives a scenario from a seed and a Postgres major version, with no I/O.

The generator tracks enough of the catalog to emit only valid SQL. It omits only the sequences that
leave no trace in the catalog, which docs/guarantees.md lists. It does so by inserting a CATCH_UP
before the statement that would erase the trace, so those statements are still generated.
"""

import enum
import random
from collections.abc import Callable
from dataclasses import dataclass

from .scenario import (
    EXIT_GAP,
    EXIT_SETUP,
    OUTBOX,
    PUBLICATION,
    Action,
    Command,
    Scenario,
    Statement,
)

IDS_PER_SEED = 1000
FIRST_VERSION_WITH_FILTERS = 15

ORDERS = "app.orders"
TENANT_OUTBOX = "app.tenant_outbox"
COLUMNS = "id bigint NOT NULL, day int NOT NULL, aggregate_id text, payload jsonb"
ALTER_PUBLICATION = f"ALTER PUBLICATION {PUBLICATION}"
VIA_ROOT = "publish_via_partition_root"
CATALOGS = ("pg_publication", "pg_publication_rel", "pg_inherits", "pg_class", "pg_depend")


class PublicationKind(enum.Enum):
    INIT = "init's publication"
    TABLE = "a manually created table publication"
    SCHEMA = "a schema publication"
    ALL_TABLES = "an all-tables publication"


class Trace(enum.Enum):
    """Where the evidence of a change is, after the change was reverted or completed."""

    PUBLICATION = enum.auto()  # pg_publication or pg_publication_namespace
    MEMBERSHIP = enum.auto()  # the outbox's row in pg_publication_rel
    TABLE = enum.auto()  # the outbox's own rows in pg_class and pg_depend
    ROWS = enum.auto()  # only the inserted rows' xmin and cmin, and nothing in the catalog
    RENAME = enum.auto()  # the xmin of the row type, which shows that a replacement was harmless
    NONE = enum.auto()


@dataclass(frozen=True)
class Disruption:
    """A change that makes the relay drop events or refuse to run, until it is reverted."""

    # Two disruptions with the same key are never active together.
    key: str
    apply_sql: str
    revert_sql: str
    trace: Trace
    is_lossy: bool = True


class Generator:
    """`{outbox}` and `{members}` in a statement are replaced when the statement is emitted."""

    def __init__(self, seed: int, postgres_version: int) -> None:
        self.rng = rng = random.Random(seed)
        self.has_filters = postgres_version >= FIRST_VERSION_WITH_FILTERS
        kinds = [PublicationKind.INIT] * 3 + [PublicationKind.TABLE, PublicationKind.ALL_TABLES]
        self.kind = rng.choice(kinds + [PublicationKind.SCHEMA] * self.has_filters)
        self.lists_tables = self.kind in (PublicationKind.INIT, PublicationKind.TABLE)
        self.is_partitioned = rng.random() < 0.4
        self.has_tenant = rng.random() < 0.25
        self.disruption_budget = rng.choice([0, 0, 1, 1, 1, 2, 3])
        table_kind = "partitioned" if self.is_partitioned else "plain"
        self.scenario = Scenario(seed, f"a {table_kind} outbox in {self.kind.value}")

        self.last_id = seed * IDS_PER_SEED
        self.name_count = 0
        self.outbox_name = OUTBOX
        self.day = 0
        self.partitions: list[str] = []
        self.extra_columns: list[str] = []
        self.is_orders_published = False
        self.can_init_add_tables = self.kind is PublicationKind.INIT
        self.is_in_transaction = False
        # Whether `init --accept-gap` is enough to continue from a gap.
        self.is_gap_acceptable = True
        self.allowed_exit_codes = {0}
        self.active_disruptions: dict[str, Disruption] = {}
        # Since the last CATCH_UP: the traces left, and whether another table took the name.
        self.unvalidated_traces: set[Trace] = set()
        self.is_outbox_unrecorded = False

    # Emitting steps

    def get_tables(self) -> tuple[str, ...]:
        return (OUTBOX, TENANT_OUTBOX) if self.has_tenant else (OUTBOX,)

    def emit_sql(self, *statements: str) -> None:
        members = [TENANT_OUTBOX] * self.has_tenant + [ORDERS] * self.is_orders_published
        other_members = "".join(f", {name}" for name in members)
        for sql in statements:
            text = sql.format(outbox=self.outbox_name, members=other_members)
            self.scenario.steps.append(Statement(text))

    def begin_transaction(self) -> None:
        if not self.is_in_transaction:
            self.emit_sql("BEGIN")
            self.is_in_transaction = True

    def commit_transaction(self) -> None:
        if self.is_in_transaction:
            self.emit_sql("COMMIT")
            self.is_in_transaction = False

    def emit_command(self, action: Action) -> None:
        self.commit_transaction()
        allowed = frozenset(self.allowed_exit_codes)
        self.scenario.steps.append(Command(action, self.get_tables(), allowed))

    def emit_catch_up(self) -> None:
        self.emit_command(Action.CATCH_UP)
        self.unvalidated_traces.clear()
        self.is_outbox_unrecorded &= bool(self.active_disruptions)

    def validate_before_erasing(self, *traces: Trace) -> None:
        if self.unvalidated_traces.intersection(traces):
            self.emit_catch_up()

    def generate_name(self, prefix: str) -> str:
        self.name_count += 1
        return f"{prefix}_{self.name_count}"

    def build_insert(self, table: str) -> Statement:
        self.last_id += 1
        values = f"{self.last_id}, {self.day}, 'k', '1'"
        sql = f"INSERT INTO {table} (id, day, aggregate_id, payload) VALUES ({values})"
        return Statement(sql, self.last_id)

    def insert_event(self) -> None:
        tables = [self.outbox_name] * 3 + [TENANT_OUTBOX] * self.has_tenant
        if "child" in self.active_disruptions:
            tables += ["app.child"] * 4
        if self.partitions:
            tables.append(self.partitions[-1])
        self.scenario.steps.append(self.build_insert(self.rng.choice(tables)))

    def insert_excluded_row(self, table: str = ORDERS) -> None:
        self.scenario.steps.append(Statement(self.build_insert(table).sql))
        self.scenario.excluded_ids.add(self.last_id)

    # Setup

    def create_outbox(self, name: str = OUTBOX) -> None:
        key = f"CONSTRAINT {self.generate_name('key')} PRIMARY KEY (id, day)"
        partitioning = " PARTITION BY LIST (day)" if self.is_partitioned else ""
        self.emit_sql(f"CREATE TABLE {name} ({COLUMNS}, {key}){partitioning}")
        self.partitions, self.extra_columns = [], []
        if self.is_partitioned:
            self.create_partition(name)

    def create_partition(self, parent: str = "{outbox}") -> None:
        self.day += 1
        name, bounds = f"app.day_{self.day}", f"FOR VALUES IN ({self.day})"
        self.partitions.append(name)
        if self.rng.random() < 0.5:
            self.emit_sql(f"CREATE TABLE {name} PARTITION OF {parent} {bounds}")
        else:
            self.emit_sql(
                f"CREATE TABLE {name} (LIKE {parent})",
                f"ALTER TABLE {parent} ATTACH PARTITION {name} {bounds}",
            )

    def get_create_publication_sql(self) -> str:
        target = {
            PublicationKind.SCHEMA: "TABLES IN SCHEMA app",
            PublicationKind.ALL_TABLES: "ALL TABLES",
        }.get(self.kind, "TABLE {outbox}{members}")
        return f"CREATE PUBLICATION {PUBLICATION} FOR {target} WITH ({VIA_ROOT} = true)"

    def create_tenant_outbox(self) -> None:
        self.emit_sql(f"CREATE TABLE {TENANT_OUTBOX} ({COLUMNS}, PRIMARY KEY (id))")

    def emit_setup(self) -> None:
        self.emit_sql("CREATE SCHEMA app", "CREATE SCHEMA archive")
        self.emit_sql(f"CREATE TABLE {ORDERS} ({COLUMNS}, PRIMARY KEY (id))")
        self.create_outbox()
        if self.has_tenant:
            self.create_tenant_outbox()
        if self.kind is PublicationKind.INIT:
            self.emit_command(Action.INIT)
        else:
            self.emit_sql(self.get_create_publication_sql())
            self.emit_command(Action.CREATE_SLOT)
        if self.rng.random() < 0.5:
            self.emit_command(Action.START)
        if self.kind is not PublicationKind.INIT:
            # The first run stores the baseline.
            self.emit_catch_up()

    # Harmless statements

    def alter_privileges(self) -> None:
        statements = [
            "GRANT SELECT, INSERT ON {outbox} TO application",
            "GRANT SELECT (id) ON {outbox} TO application",
            "REVOKE ALL ON {outbox} FROM application",
            "GRANT USAGE ON SCHEMA app TO application",
            "ALTER TABLE {outbox} OWNER TO application",
            "ALTER TABLE {outbox} OWNER TO postgres",
        ]
        sql = self.rng.choice(statements)
        if "OWNER" in sql:
            self.validate_before_erasing(Trace.RENAME)
        self.emit_sql(sql)

    def alter_column(self) -> None:
        self.validate_before_erasing(Trace.ROWS, Trace.RENAME)
        if not self.extra_columns or self.rng.random() < 0.3:
            self.extra_columns.append(self.generate_name("extra"))
            default = self.rng.choice(["", " DEFAULT 1", " DEFAULT random() * 10"])
            self.emit_sql(f"ALTER TABLE {{outbox}} ADD {self.extra_columns[-1]} int{default}")
        elif self.rng.random() < 0.5:
            self.emit_sql(f"ALTER TABLE {{outbox}} DROP {self.extra_columns.pop()}")
        else:
            self.emit_sql(f"ALTER TABLE {{outbox}} ALTER {self.extra_columns[-1]} TYPE bigint")

    def alter_table(self) -> None:
        # TRUNCATE rewrites the catalog rows of the indexes, as a change of owner does.
        self.validate_before_erasing(Trace.ROWS, Trace.RENAME)
        statements = [
            "CREATE INDEX ON {outbox} (aggregate_id)",
            "ALTER TABLE {outbox} REPLICA IDENTITY FULL",
            "ALTER TABLE {outbox} ALTER aggregate_id SET DEFAULT 'k'",
            "ALTER TABLE {outbox} ALTER id SET STATISTICS 10",
            "COMMENT ON TABLE {outbox} IS 'events'",
            "TRUNCATE {outbox}",
            "DELETE FROM {outbox}",
        ]
        # Postgres rejects a DELETE if a column list does not cover the replica identity.
        self.emit_sql(self.rng.choice(statements[: -1 if self.active_disruptions else None]))

    def run_maintenance(self) -> None:
        self.commit_transaction()
        table = self.rng.choice(["{outbox}"] * 4 + list(CATALOGS))
        command = self.rng.choice(["VACUUM FULL", "VACUUM FREEZE", "REINDEX TABLE", "ANALYZE"])
        if command == "ANALYZE":
            # ANALYZE clears relhassubclass.
            self.validate_before_erasing(Trace.TABLE)
        self.emit_sql(f"{command} {table}")

    def rotate_partitions(self) -> None:
        if not self.is_partitioned or "persistence" in self.active_disruptions:
            return
        self.create_partition()
        if self.rng.random() < 0.3:
            return
        self.validate_before_erasing(Trace.ROWS)
        oldest = self.partitions.pop(0)
        detach = f"ALTER TABLE {{outbox}} DETACH PARTITION {oldest}"
        sql = self.rng.choice([f"DROP TABLE {oldest}", detach, f"{detach} CONCURRENTLY"])
        if sql.endswith("CONCURRENTLY"):
            self.commit_transaction()
        self.emit_sql(sql)

    def toggle_orders_membership(self) -> None:
        if self.kind is PublicationKind.TABLE and "membership" not in self.active_disruptions:
            self.is_orders_published = not self.is_orders_published
            verb = "ADD" if self.is_orders_published else "DROP"
            statements = [f"{verb} TABLE {ORDERS}"]
            if not self.active_disruptions:
                statements.append("SET TABLE {outbox}{members}")
            self.emit_sql(f"{ALTER_PUBLICATION} {self.rng.choice(statements)}")

    def roll_back_disruption(self) -> None:
        # A rolled-back removal hides when a new table was published, which is reported.
        if self.active_disruptions or (self.is_outbox_unrecorded and self.scenario.is_harmless):
            return
        is_nested = self.is_in_transaction
        self.emit_sql("SAVEPOINT attempt" if is_nested else "BEGIN")
        self.insert_excluded_row(OUTBOX)
        self.emit_sql(self.rng.choice(self.list_disruptions()).apply_sql)
        self.emit_sql(*(["ROLLBACK TO attempt", "RELEASE attempt"] if is_nested else ["ROLLBACK"]))

    def overwrite_comment(self) -> None:
        """This deletes the baseline, which the next validation must store again."""
        if self.scenario.is_harmless and not self.active_disruptions:
            self.emit_catch_up()
            self.emit_sql(f"COMMENT ON PUBLICATION {PUBLICATION} IS 'Ask the platform team.'")
            self.can_init_add_tables = False
            self.emit_catch_up()

    def toggle_tenant(self) -> None:
        if self.active_disruptions:
            return
        if self.has_tenant:
            if self.rng.random() < 0.5:
                self.emit_command(Action.STOP)
            else:
                self.allowed_exit_codes.add(EXIT_SETUP)
            self.scenario.steps.append(self.build_insert(TENANT_OUTBOX))
            self.emit_sql(f"DROP TABLE {TENANT_OUTBOX}")
            self.emit_command(Action.STOP)
            # To init, a new table under this name would be a replacement that was not published.
            self.has_tenant = self.can_init_add_tables = False
        elif self.can_init_add_tables and self.scenario.is_harmless:
            self.emit_command(Action.STOP)
            self.create_tenant_outbox()
            self.has_tenant = True
            self.emit_command(Action.INIT)

    def replace_outbox(self) -> None:
        """Another table takes the name. That is lossy unless it is published at the same time."""
        if self.active_disruptions:
            return
        drops_table = self.rng.random() < 0.5
        self.validate_before_erasing(Trace.MEMBERSHIP, Trace.ROWS)
        if drops_table or self.is_outbox_unrecorded:
            self.validate_before_erasing(Trace.TABLE)

        is_prepared = self.rng.random() < 0.3
        if is_prepared:
            self.create_outbox("app.next_outbox")
        self.begin_transaction()
        rename = f"ALTER TABLE {OUTBOX} RENAME TO {self.generate_name('retired')}"
        self.emit_sql(f"DROP TABLE {OUTBOX}" if drops_table else rename)
        if is_prepared:
            self.emit_sql("ALTER TABLE app.next_outbox RENAME TO outbox")
        else:
            self.create_outbox()
        self.is_outbox_unrecorded = True
        if not self.lists_tables:
            return
        publish = f"{ALTER_PUBLICATION} SET TABLE {{outbox}}{{members}}"
        if self.disruption_budget and self.rng.random() < 0.5:
            self.activate_disruption(Disruption("membership", "", publish, Trace.MEMBERSHIP))
        else:
            self.emit_sql(publish)
            if is_prepared:
                self.unvalidated_traces.add(Trace.RENAME)

    # Disruptions

    def list_disruptions(self) -> list[Disruption]:
        def alter_publication(key: str, apply: str, revert: str, trace: Trace) -> Disruption:
            prefix = ALTER_PUBLICATION
            return Disruption(key, f"{prefix} {apply}", f"{prefix} {revert}", trace)

        options = [("inserts", "publish = 'truncate'", "publish = 'insert'")]
        if self.is_partitioned:
            # Postgres rejects this option together with a row filter or a column list.
            options.append(("membership", f"{VIA_ROOT} = false", f"{VIA_ROOT} = true"))
        disruptions = [
            alter_publication(key, f"SET ({apply})", f"SET ({revert})", Trace.PUBLICATION)
            for key, apply, revert in options
        ]

        restore_members = "SET TABLE {outbox}{members}"
        if self.lists_tables:
            changes = [("DROP TABLE {outbox}", "ADD TABLE {outbox}")]
            changes += [("DROP TABLE {outbox}", restore_members)]
            if self.has_filters:
                changes += [("SET TABLE {outbox} WHERE (id < 0){members}", restore_members)]
                column_list = "(id, day, aggregate_id, payload)"
                changes += [(f"SET TABLE {{outbox}} {column_list}{{members}}", restore_members)]
            disruptions += [
                alter_publication("membership", apply, revert, Trace.MEMBERSHIP)
                for apply, revert in changes
            ]
        if self.kind is PublicationKind.SCHEMA:
            changes = [("DROP TABLES IN SCHEMA app", "ADD TABLES IN SCHEMA app")]
            changes += [("SET TABLES IN SCHEMA archive", "SET TABLES IN SCHEMA app")]
            disruptions += [
                alter_publication("membership", apply, revert, Trace.PUBLICATION)
                for apply, revert in changes
            ]

        alter_outbox = "ALTER TABLE {outbox}"
        disruptions += [
            Disruption(
                "name",
                f"{alter_outbox} SET SCHEMA archive",
                f"{alter_outbox} SET SCHEMA app",
                Trace.TABLE,
                is_lossy=self.kind is PublicationKind.SCHEMA,
            ),
            Disruption(
                "name",
                f"{alter_outbox} RENAME TO renamed",
                f"{alter_outbox} RENAME TO outbox",
                Trace.TABLE,
                is_lossy=False,
            ),
        ]

        if not self.is_partitioned:
            create_child = "CREATE TABLE app.child (PRIMARY KEY (id)) INHERITS ({outbox})"
            disruptions.append(
                Disruption("child", create_child, "DROP TABLE app.child", Trace.TABLE)
            )
        # Postgres rejects SET UNLOGGED on a table that a publication lists.
        if self.is_partitioned or not self.lists_tables:
            alter = f"ALTER TABLE {self.partitions[-1]}" if self.partitions else alter_outbox
            disruptions.append(
                Disruption(
                    "persistence", f"{alter} SET UNLOGGED", f"{alter} SET LOGGED", Trace.NONE
                )
            )
        return disruptions

    def activate_disruption(self, disruption: Disruption) -> None:
        self.disruption_budget -= 1
        self.active_disruptions[disruption.key] = disruption
        self.allowed_exit_codes.add(EXIT_SETUP)
        if disruption.is_lossy:
            self.scenario.is_harmless = False
            self.allowed_exit_codes.add(EXIT_GAP)
            self.unvalidated_traces.add(disruption.trace)
            if disruption.trace is Trace.MEMBERSHIP and self.is_outbox_unrecorded:
                self.unvalidated_traces.add(Trace.ROWS)
        if self.rng.random() < 0.7:
            self.insert_event()

    def apply_disruption(self) -> None:
        disruption = self.rng.choice(self.list_disruptions())
        if not self.disruption_budget or disruption.key in self.active_disruptions:
            return
        # With a child, the publication statements would need ONLY, and they would add the child.
        if {disruption.key, *self.active_disruptions} >= {"child", "membership"}:
            return
        # A table that leaves the name before it was recorded cannot be identified as the outbox.
        if disruption.key == "name" and self.is_outbox_unrecorded:
            if self.active_disruptions:
                return
            self.emit_catch_up()
        self.emit_sql(disruption.apply_sql)
        if VIA_ROOT in disruption.apply_sql:
            # An event under the name of a partition that is later dropped is exit 65.
            self.is_gap_acceptable = False
        if disruption.key == "name":
            is_moved = "SET SCHEMA" in disruption.apply_sql
            self.outbox_name = "archive.outbox" if is_moved else "app.renamed"
        self.activate_disruption(disruption)

    def revert_disruption(self) -> None:
        if not self.active_disruptions:
            return
        disruption = self.rng.choice(list(self.active_disruptions.values()))
        if disruption.trace is Trace.NONE:
            self.validate_before_erasing(Trace.NONE)
        self.emit_sql(disruption.revert_sql)
        del self.active_disruptions[disruption.key]
        if disruption.key == "name":
            self.outbox_name = OUTBOX

    def remove_publication_temporarily(self) -> None:
        """The stream cannot be read past the insert, so only a new slot recovers from this."""
        if not self.disruption_budget or self.active_disruptions:
            return
        self.disruption_budget = 0
        self.scenario.is_harmless = self.is_gap_acceptable = False
        self.allowed_exit_codes |= {EXIT_GAP, EXIT_SETUP}
        is_dropped = self.rng.random() < 0.5
        rename = f"{ALTER_PUBLICATION} RENAME TO renamed"
        self.emit_sql(f"DROP PUBLICATION {PUBLICATION}" if is_dropped else rename)
        self.insert_event()
        rename = f"ALTER PUBLICATION renamed RENAME TO {PUBLICATION}"
        self.emit_sql(self.get_create_publication_sql() if is_dropped else rename)

    # The sequence

    def control_relay(self) -> None:
        actions = [Action.START, Action.START_WITH_INIT, Action.STOP, Action.KILL, Action.CATCH_UP]
        action = self.rng.choices(actions, [2, 1, 2, 1, 2])[0]
        if action is Action.CATCH_UP:
            self.emit_catch_up()
        else:
            self.emit_command(action)

    def generate(self) -> Scenario:
        weights: dict[Callable[[], None], float] = {
            self.insert_event: 6,
            self.insert_excluded_row: 1,
            self.begin_transaction: 2,
            self.commit_transaction: 2,
            self.control_relay: 2,
            self.alter_privileges: 2,
            self.alter_column: 1.5,
            self.alter_table: 1.5,
            self.run_maintenance: 1,
            self.rotate_partitions: 2,
            self.toggle_orders_membership: 1,
            self.roll_back_disruption: 0.5,
            self.overwrite_comment: 0.2,
            self.toggle_tenant: 0.5,
            self.replace_outbox: 1,
            self.apply_disruption: 5,
            self.revert_disruption: 4,
            self.remove_publication_temporarily: 0.1,
        }
        self.emit_setup()
        operation_count = self.rng.randint(8, 30)
        for operation in self.rng.choices(list(weights), list(weights.values()), k=operation_count):
            operation()
        while self.active_disruptions:
            self.revert_disruption()
        self.insert_event()
        self.emit_command(Action.STOP if self.rng.random() < 0.3 else Action.CATCH_UP)
        self.emit_command(Action.STOP)
        self.allowed_exit_codes.discard(EXIT_SETUP)
        self.emit_catch_up()
        if self.is_gap_acceptable and self.rng.random() < 0.3:
            self.scenario.insert_after_gap = self.build_insert(OUTBOX)
        return self.scenario


def generate_scenario(seed: int, postgres_version: int) -> Scenario:
    return Generator(seed, postgres_version).generate()
