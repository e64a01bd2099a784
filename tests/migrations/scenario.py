"""The output of the generator and the input of the runner."""

import enum
from dataclasses import dataclass, field

EXIT_GAP = 66
EXIT_SETUP = 78

# Every scenario uses these names, in a database that runs one scenario at a time.
PUBLICATION = "events"
OUTBOX = "app.outbox"


class Action(enum.Enum):
    INIT = "walpost init"
    START = "start walpost run, unless it is running"
    START_WITH_INIT = "start walpost run --init, unless it is running"
    STOP = "send SIGTERM to the relay, if it is running"
    KILL = "send SIGKILL to the relay, if it is running"
    CATCH_UP = "wait until the relay has confirmed this LSN, or use walpost run --until-caught-up"
    CREATE_SLOT = "create the slot with pg_create_logical_replication_slot()"


@dataclass(frozen=True)
class Statement:
    sql: str
    # The id of the outbox event that the statement inserts, if its transaction commits.
    event_id: int | None = None

    def __str__(self) -> str:
        return f"{self.sql};"


@dataclass(frozen=True)
class Command:
    action: Action
    tables: tuple[str, ...]
    allowed_exit_codes: frozenset[int]

    def __str__(self) -> str:
        return f"-- {self.action.value} (--table {','.join(self.tables)})"


@dataclass
class Scenario:
    """Its last step is a CATCH_UP on a schema and a publication that are valid."""

    seed: int
    description: str
    steps: list[Statement | Command] = field(default_factory=list)
    # Ids that were rolled back or inserted into another table, and must not be in Kafka.
    excluded_ids: set[int] = field(default_factory=set)
    # Whether no statement can have dropped an event, so that exit 66 is a false positive.
    is_harmless: bool = True
    # The insert that must be delivered after `init --accept-gap`. None omits that check.
    insert_after_gap: Statement | None = None

    def format_script(self) -> str:
        return "\n".join([f"-- seed {self.seed}: {self.description}", *map(str, self.steps)])
