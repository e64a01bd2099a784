"""Seeded, concurrent writers to an Outbox's table."""

import contextlib
import random
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psycopg

from .process import Closing
from .waiting import wait_until


class Writers(Closing):
    """Commit and roll back overlapping transactions and savepoints until close(), reconnecting
    after each connection failure.

    A transaction locks its keys before it allocates ids, so per-key id order is commit order and
    the table gives the expected records. `rate` limits the total transactions a second.
    """

    def __init__(
        self,
        conninfo: str,
        *,
        threads: int = 4,
        rate: float = 200,
        keys: int = 20,
        types: Sequence[str] = ("order", "payment"),
        seed: int = 1,
    ) -> None:
        self.commits = 0
        self.rollbacks = 0
        self._conninfo = conninfo
        self._interval_s = threads / rate
        self._keys = keys
        self._types = types
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor(threads)
        self._results = [
            self._pool.submit(self._write, random.Random(f"{seed}/{n}")) for n in range(threads)
        ]

    def wait_commits(self, count: int) -> None:
        """Wait for this many more commits."""
        target = self.commits + count
        wait_until(lambda: self.commits >= target, f"{count} more commits")

    def close(self) -> None:
        self._stopping.set()
        self._pool.shutdown()
        for result in self._results:
            result.result()

    def _write(self, rng: random.Random) -> None:
        while self._sleep_unless_stopping(0.05):
            with (
                contextlib.suppress(psycopg.OperationalError),
                psycopg.connect(self._conninfo) as connection,
            ):
                while self._sleep_unless_stopping(rng.uniform(0, 2 * self._interval_s)):
                    self._run_transaction(connection, rng)

    def _sleep_unless_stopping(self, seconds: float) -> bool:
        return not self._stopping.wait(seconds) and threading.main_thread().is_alive()

    def _run_transaction(self, connection: psycopg.Connection[Any], rng: random.Random) -> None:
        keys = sorted(rng.sample(range(self._keys), min(self._keys, rng.randint(1, 3))))
        statements = [f"SELECT pg_advisory_xact_lock({key})" for key in keys]
        for _ in range(rng.choice((1, 1, 1, 2, 5, 20))):
            event = (
                f"SELECT insert_event(nextval('event_ids'), '{rng.choice(self._types)}',"
                f" 'key-{rng.choice(keys)}')"
            )
            statements.append(
                f"SAVEPOINT s; {event}; ROLLBACK TO s" if rng.random() < 0.1 else event
            )
        connection.execute("; ".join(statements))
        # Staying open for a while lets transactions that began later commit first.
        if rng.random() < 0.2:
            self._stopping.wait(rng.uniform(0, 2 * self._interval_s))
        if rng.random() < 0.1:
            connection.rollback()
            self.rollbacks += 1
        else:
            connection.commit()
            self.commits += 1
