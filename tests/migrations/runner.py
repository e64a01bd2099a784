"""Executes scenarios one after another in one database, and checks walpost's exit codes."""

import signal
from dataclasses import dataclass, field
from pathlib import Path

import psycopg

from stack import Database, Relay, wait_until
from stack.process import Closing

from .scenario import EXIT_GAP, PUBLICATION, Action, Command, Scenario, Statement

TOPIC = "events"
GAP_MESSAGE = "events may be missing"

_RESET_SQL = f"""
DROP PUBLICATION IF EXISTS {PUBLICATION}, renamed;
DROP SCHEMA IF EXISTS app, archive CASCADE"""


class InvariantError(Exception):
    pass


@dataclass
class Result:
    scenario: Scenario
    # The events that walpost has claimed to have delivered, by confirming an LSN or by exit 0.
    expected_ids: set[int] = field(default_factory=set)
    is_gap_reported: bool = False
    failure: str | None = None
    processes: list[Relay] = field(default_factory=list)


class Runner(Closing):
    """Each scenario has its own slot name, so that it finds no earlier scenario's checkpoint."""

    def __init__(self, database: Database, brokers: str, binary: Path) -> None:
        self._connection = database.connect()
        self._connection.prepare_threshold = None
        self._slot: str
        self._binary = binary
        self._flags = [
            *("--postgres", database.get_conninfo(), "--brokers", brokers),
            *("--publication", PUBLICATION, "--topic", TOPIC),
        ]
        self._relay: Relay | None = None
        self._committed_ids: set[int] = set()
        self._result: Result

    def run_scenario(self, scenario: Scenario) -> Result:
        self._result = result = Result(scenario)
        self._slot = f"seed_{scenario.seed}"
        self._committed_ids = set()
        try:
            for step in scenario.steps:
                if isinstance(step, Statement):
                    self._execute_statement(step)
                else:
                    self._execute_command(step)
            if result.is_gap_reported and scenario.insert_after_gap:
                assert isinstance(step, Command)
                self._accept_gap(step.tables, scenario.insert_after_gap)
        except (InvariantError, TimeoutError, psycopg.Error) as error:
            result.failure = f"{error} (at: {step})"
        finally:
            self._reset_database()
        return result

    def _execute_statement(self, statement: Statement) -> None:
        self._connection.execute(statement.sql)
        if statement.event_id:
            self._committed_ids.add(statement.event_id)

    def _execute_command(self, command: Command) -> None:
        match command.action:
            case Action.INIT:
                self._run_init(command.tables)
            case Action.CREATE_SLOT:
                create = "SELECT pg_create_logical_replication_slot(%s, 'pgoutput')"
                self._connection.execute(create, [self._slot])
            case Action.START:
                self._start_relay(command)
            case Action.START_WITH_INIT:
                self._start_relay(command, "--init")
            case Action.STOP:
                self._stop_relay(command)
            case Action.KILL:
                self._stop_relay(command, signal.SIGKILL)
            case Action.CATCH_UP:
                self._catch_up(command)

    def _spawn_process(self, tables: tuple[str, ...], *arguments: str) -> Relay:
        flags = *self._flags, "--slot", self._slot, "--table", ",".join(tables)
        process = Relay(*arguments, *flags, binary=self._binary)
        self._result.processes.append(process)
        return process

    def _run_init(self, tables: tuple[str, ...], *flags: str) -> None:
        exit_code = self._spawn_process(tables, "init", *flags).wait()
        if exit_code != 0:
            raise InvariantError(f"{' '.join(['init', *flags])} exited with {exit_code}")

    def _query_slot(self, condition: str) -> bool:
        query = f"SELECT FROM pg_replication_slots WHERE slot_name = %s AND {condition}"
        return self._connection.execute(query, [self._slot]).rowcount > 0

    def _wait_for_inactive_slot(self) -> None:
        wait_until(lambda: not self._query_slot("active"), "the slot to be inactive")

    def _wait_for_relay(self, relay: Relay, slot_condition: str) -> bool:
        """Return whether the condition holds; it does not if the relay has exited or halted."""
        wait_until(
            lambda: (
                not relay.running or self._query_slot(slot_condition) or GAP_MESSAGE in relay.log
            ),
            f"the slot to satisfy {slot_condition}",
        )
        return self._query_slot(slot_condition)

    def _start_relay(self, command: Command, *flags: str) -> None:
        if self._relay and self._relay.running:
            return
        self._stop_relay(command)
        self._relay = self._spawn_process(command.tables, "run", *flags)
        if not self._wait_for_relay(self._relay, "active"):
            self._relay.wait()

    def _stop_relay(self, command: Command, stop_signal: int = signal.SIGTERM) -> None:
        relay, self._relay = self._relay, None
        if not relay:
            return
        relay.signal(stop_signal)
        if relay.wait() not in (0, -stop_signal, 128 + stop_signal):
            self._check_exit_code(relay, command)
        elif relay.exit_code != 0 and GAP_MESSAGE in relay.log:
            # The signal arrived between the report and the exit.
            self._record_gap(command)
        self._wait_for_inactive_slot()

    def _catch_up(self, command: Command) -> None:
        if self._relay:
            [(lsn,)] = self._connection.execute("SELECT pg_current_wal_flush_lsn()::text")
            if self._wait_for_relay(self._relay, f"confirmed_flush_lsn >= '{lsn}'"):
                self._record_delivery()
                return
            self._stop_relay(command)
        process = self._spawn_process(command.tables, "run", "--until-caught-up")
        self._check_exit_code(process, command)
        if process.exit_code == 0:
            self._record_delivery()
        self._wait_for_inactive_slot()

    def _record_delivery(self) -> None:
        if self._result.is_gap_reported:
            raise InvariantError("the gap report did not survive a restart")
        self._result.expected_ids |= self._committed_ids

    def _record_gap(self, command: Command) -> None:
        if EXIT_GAP not in command.allowed_exit_codes:
            raise InvariantError("a gap was reported after harmless statements")
        self._result.is_gap_reported = True

    def _check_exit_code(self, process: Relay, command: Command) -> None:
        exit_code = process.wait()
        if exit_code not in command.allowed_exit_codes:
            expected = sorted(command.allowed_exit_codes)
            raise InvariantError(f"run exited with {exit_code}, expected one of {expected}")
        if exit_code == EXIT_GAP:
            self._record_gap(command)
            if GAP_MESSAGE not in process.log:
                raise InvariantError(f"run exited with {EXIT_GAP} without {GAP_MESSAGE!r}")

    def _accept_gap(self, tables: tuple[str, ...], insert: Statement) -> None:
        self._run_init(tables, "--accept-gap")
        self._committed_ids = set()
        self._execute_statement(insert)
        process = self._spawn_process(tables, "run", "--until-caught-up")
        if process.wait() != 0:
            raise InvariantError(f"run exited with {process.exit_code} after init --accept-gap")
        self._result.expected_ids |= self._committed_ids

    def _reset_database(self) -> None:
        for process in self._result.processes:
            process.close()
        self._relay = None
        self._connection.rollback()
        self._wait_for_inactive_slot()
        if self._query_slot("true"):
            self._connection.execute("SELECT pg_drop_replication_slot(%s)", [self._slot])
        self._connection.execute(_RESET_SQL)

    def close(self) -> None:
        self._connection.close()
