"""A temporary Postgres cluster, and the databases in it."""

import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from .downloads import find_postgres_bin
from .ports import HOST, release_port, reserve_port
from .process import Arg, Closing, Process, create_temp_dir, run
from .proxy import Proxy
from .tls import CertificateAuthority
from .waiting import TIMEOUT, wait_until

Settings = Mapping[str, object]
Params = Sequence[object] | Mapping[str, object] | None

# Postgres refuses to run as root.
_USER = "nobody" if os.geteuid() == 0 else None

_DEFAULTS: Settings = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_replication_slots": 30,
    "max_wal_senders": 30,
    "max_prepared_transactions": 5,
    "shared_buffers": "32MB",
    "fsync": "off",
}

_STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


class Slot(NamedTuple):
    confirmed: int
    restart: int
    pid: int | None
    wal_status: str | None


class Postgres(Closing):
    """A running cluster whose superuser is `postgres`. Loopback connections use trust
    authentication, unless they match a line of `hba`."""

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        bin_dir: Path | None = None,
        tls: CertificateAuthority | None = None,
        hba: Sequence[str] = (),
        initdb: Sequence[str] = (),
        standby_of: Postgres | None = None,
    ) -> None:
        self.bin_dir = bin_dir or find_postgres_bin()
        self.port = reserve_port()
        self.proxy = Proxy(self.port)
        self.dir = create_temp_dir("postgres")
        self.data = self.dir / "data"
        self._settings: dict[str, object] = {**_DEFAULTS, **(settings or {}), "port": self.port}
        if _USER:
            shutil.chown(self.dir, _USER)
        if standby_of:
            source = standby_of.get_conninfo()
            self.run_tool("pg_basebackup", "-d", source, "-D", self.data, "-c", "fast", "--no-sync")
            self.write("standby.signal", "")
        else:
            options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"]
            self.run_tool("initdb", "-D", self.data, *options, *initdb)
            trusted = [
                f"host {database} all {HOST}/32 trust" for database in ("all", "replication")
            ]
            self.write("pg_hba.conf", "\n".join([*hba, *trusted, ""]))
        if tls:
            identity = tls.issue("localhost")
            self.write("server.crt", identity.certificate.read_text())
            self.write("server.key", identity.key.read_text())
            self.write("root.crt", tls.certificate.read_text())
            self._settings.update(ssl="on", ssl_ca_file="root.crt")
        self.version = int((self.data / "PG_VERSION").read_text())
        self._write_settings()
        self.start()

    def run_tool(self, name: str, *args: Arg) -> str:
        """Run one of Postgres's programs as the owner of the cluster's files."""
        return run([self.bin_dir / name, *args], user=_USER)

    def write(self, name: str, text: str) -> None:
        """Write a private file in the data directory."""
        path = self.data / name
        path.write_text(text)
        path.chmod(0o600)
        if _USER:
            shutil.chown(path, _USER)

    def _write_settings(self) -> None:
        quoted = {name: str(value).replace("'", "''") for name, value in self._settings.items()}
        self.write("postgresql.conf", "".join(f"{k} = '{v}'\n" for k, v in quoted.items()))

    def configure(self, **settings: object) -> None:
        """Change settings, and wait until a running server has reloaded them."""
        self._settings.update(settings)
        self._write_settings()
        if self.process.running:
            loaded = "SELECT pg_conf_load_time()"
            before = self.query_value(loaded)
            self.process.signal(signal.SIGHUP)
            wait_until(lambda: bool(self.query_value(loaded) != before), "Postgres to reload")

    def start(self) -> None:
        self.process = Process(
            [self.bin_dir / "postgres", "-D", self.data],
            user=_USER,
            log_file=self.dir / "log",
            end_signal=signal.SIGQUIT,
        )
        self.process.wait_for(self._is_ready, "Postgres to start")

    def _is_ready(self) -> bool:
        return psycopg.pq.PGconn.ping(self.get_conninfo().encode()) == psycopg.pq.Ping.OK

    def stop(self, mode: str = "fast", timeout: float = TIMEOUT) -> None:
        """The modes are pg_ctl's: smart, fast and immediate."""
        self.process.signal(_STOP_SIGNALS[mode])
        self.process.wait(timeout)

    def crash(self) -> None:
        """Stop with no checkpoint, so that the next start recovers and slots move back."""
        self.stop("immediate")

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def create_standby(self, settings: Settings | None = None, name: str = "standby") -> Postgres:
        """A streaming standby. `name` is its application_name and its physical slot's name. It
        connects through this server's proxy, so `proxy.drop_traffic()` stalls replication."""
        self.run_sql("SELECT pg_create_physical_replication_slot(%s, true)", [name])
        connection = {
            "primary_conninfo": self.get_conninfo(port=self.proxy.port, application_name=name),
            "primary_slot_name": name,
        }
        standby = Postgres(
            {**self._settings, **connection, **(settings or {})},
            bin_dir=self.bin_dir,
            standby_of=self,
        )
        streaming = (
            "SELECT 1 FROM pg_stat_replication WHERE application_name = %s AND state = 'streaming'"
        )
        wait_until(lambda: self.run_sql(streaming, [name]), "the standby to stream")
        return standby

    def promote(self) -> None:
        if not self.query_value("SELECT pg_promote()"):
            raise TimeoutError("the standby was not promoted")

    def get_conninfo(self, dbname: str = "postgres", **overrides: Any) -> str:
        base = {"host": HOST, "port": self.port, "user": "postgres", "dbname": dbname}
        return make_conninfo("", **{**base, **overrides})

    def run_sql(self, query: str | sql.Composed, params: Params = None) -> list[tuple[Any, ...]]:
        return Database(self, "postgres").run_sql(query, params)

    def query_value(self, query: str, params: Params = None) -> Any:
        return Database(self, "postgres").query_value(query, params)

    def create_database(self, name: str, options: str = "") -> Database:
        self.run_sql(
            sql.SQL("CREATE DATABASE {} {}").format(sql.Identifier(name), sql.SQL(options))
        )
        return Database(self, name)

    @property
    def log(self) -> str:
        return self.process.log

    def close(self) -> None:
        self.process.close()
        self.proxy.close()
        release_port(self.port)
        shutil.rmtree(self.data, ignore_errors=True)


class Database:
    """Each call makes its own connection, so that it works across restarts."""

    def __init__(self, server: Postgres, name: str) -> None:
        self.server = server
        self.name = name

    def get_conninfo(self, **overrides: Any) -> str:
        return self.server.get_conninfo(self.name, **overrides)

    def connect(self, autocommit: bool = True, **overrides: Any) -> psycopg.Connection[Any]:
        conninfo = self.get_conninfo(**{"client_encoding": "UTF8", **overrides})
        return psycopg.connect(conninfo, autocommit=autocommit)

    def run_sql(self, query: str | sql.Composed, params: Params = None) -> list[tuple[Any, ...]]:
        """Run one statement, or several with no params; return the last one's rows."""
        with self.connect() as connection:
            cursor = connection.execute(query, params)
            while cursor.nextset():
                pass
            return cursor.fetchall() if cursor.description else []

    def query_value(self, query: str, params: Params = None) -> Any:
        """The first column of the first row, or None."""
        rows = self.run_sql(query, params)
        return rows[0][0] if rows else None

    def get_lsn(self) -> int:
        """The end of the WAL that is written, which is past every commit that has returned."""
        return parse_lsn(self.query_value("SELECT pg_current_wal_lsn()::text"))

    def get_slot(self, name: str) -> Slot | None:
        rows = self.run_sql(
            "SELECT coalesce(confirmed_flush_lsn, '0/0')::text, coalesce(restart_lsn, '0/0')::text,"
            " active_pid, wal_status FROM pg_replication_slots WHERE slot_name = %s",
            [name],
        )
        for confirmed, restart, pid, wal_status in rows:
            return Slot(parse_lsn(confirmed), parse_lsn(restart), pid, wal_status)
        return None

    def drop(self) -> None:
        """Drop the database and its inactive slots, terminating its sessions."""
        slots_clause = "FROM pg_replication_slots WHERE database = %s"
        terminate = f"SELECT pg_terminate_backend(active_pid) {slots_clause} AND active"
        wait_until(lambda: not self.server.run_sql(terminate, [self.name]), "inactive slots")
        self.server.run_sql(
            sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(self.name))
        )
