"""The Postgres checks of `walpost check`, `walpost status`, and secure connections."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from stack import CertificateAuthority, Process, create_temp_dir, reserve_port
from stack.outbox import TABLE


@pytest.mark.parametrize(
    ("statement", "code", "message"),
    [
        ("SELECT pg_drop_replication_slot('{0}')", 66, "although publication"),
        ("DROP PUBLICATION {0}", 66, "although slot"),
        ("ALTER PUBLICATION {0} SET (publish = 'update')", 66, "publish = 'insert, update'"),
        ("ALTER PUBLICATION {0} DROP TABLE outbox", 66, "ADD TABLE ONLY public.outbox"),
        ('ALTER TABLE outbox RENAME TO "Outbox"', 78, "Did you mean --table"),
        ("CREATE TABLE child () INHERITS (outbox)", 78, "child inherits from"),
        ("ALTER TABLE outbox DROP payload", 78, "payload"),
    ],
)
def test_check_reports_each_misconfiguration(outbox, statement, code, message):
    outbox.db.run_sql(statement.format(outbox.name))
    assert message in outbox.call("check", code=code).log


@pytest.mark.parametrize(
    ("create", "message"),
    [
        ("pg_create_logical_replication_slot(%s, 'pgoutput', false, true)", "has two_phase on"),
        ("pg_create_logical_replication_slot(%s, 'test_decoding')", "uses plugin test_decoding"),
        ("pg_create_physical_replication_slot(%s)", "is a physical slot"),
    ],
)
def test_check_reports_a_slot_of_the_wrong_type(outbox, create, message):
    outbox.drop_slot()
    outbox.db.run_sql(f"SELECT {create}", [outbox.name])
    try:
        assert message in outbox.call("check", code=78).log
    finally:
        outbox.drop_slot()


def test_check_reports_a_slot_of_another_database(outbox, new_outbox):
    log = outbox.call("check", "--slot", (other := new_outbox().name), code=78).log
    assert f'belongs to database "{other}"' in log


def test_check_reports_all_missing_columns(empty_outbox):
    outbox = empty_outbox.create('CREATE TABLE outbox ("EventId" int, stream text, body json)')
    log = outbox.call("check", code=78).log
    assert 'no column "id", "aggregate_id", "payload", "aggregate_type"' in log
    assert "--id-column, --key-column, --payload-column, --topic" in log
    assert "EventId, stream, body" in log
    flags = ["--id-column=event_id", "--key-column=none", "--payload-column=body"]
    outbox.call("check", *flags, "--topic={stream}")


def test_a_generated_column_is_not_published(outbox):
    outbox.db.run_sql("ALTER TABLE outbox ADD twice bigint GENERATED ALWAYS AS (id * 2) STORED")
    outbox.call("check")
    log = outbox.call("check", "--key-column=twice", code=78).log
    assert 'column "twice" of table "public.outbox" is not published' in log


def test_check_reports_too_few_walsenders_and_an_invalidated_slot(new_postgres, new_outbox):
    outbox = new_outbox(new_postgres({"max_wal_senders": 1, "max_slot_wal_keep_size": 0}))
    log = outbox.call("check", code=78).log
    assert "walpost needs at least 2" in log
    assert "Raise max_wal_senders" in log

    outbox.db.server.configure(max_wal_senders=10)
    outbox.db.server.restart()
    for _ in range(3):
        outbox.db.run_sql("INSERT INTO unrelated VALUES ('x'); SELECT pg_switch_wal()")
    outbox.db.run_sql("CHECKPOINT")
    assert "its WAL was removed under max_slot_wal_keep_size" in outbox.call("check", code=66).log
    assert "the slot is invalidated" in outbox.call("status", code=66).output


def test_check_reports_misconfigured_features_of_newer_servers(new_postgres, new_outbox):
    outbox = new_outbox(new_postgres({"idle_replication_slot_timeout": "1h"}, at_least=18))
    outbox.db.run_sql("SELECT pg_create_physical_replication_slot('standby')")
    log = outbox.call("check").log
    assert "idle_replication_slot_timeout is 1h" in log
    assert "is not a failover slot" in log

    with outbox.db.connect(replication="database") as connection:
        connection.pgconn.exec_(re.search("ALTER_REPLICATION_SLOT .*;", log)[0].encode())
    assert "synchronized_standby_slots is empty" in outbox.call("check").log

    outbox.db.run_sql(
        f"ALTER PUBLICATION {outbox.name} SET TABLE outbox (id, aggregate_type, aggregate_id)"
    )
    log = outbox.call("check", code=78).log
    assert 'column "payload" of table "public.outbox" is not published' in log


def test_a_minimal_role_can_check_and_see_the_status(outbox):
    outbox.db.run_sql(f"CREATE ROLE {outbox.name} LOGIN; REVOKE ALL ON SCHEMA public FROM PUBLIC")
    flags = ["--postgres", outbox.db.get_conninfo(user=outbox.name), "--table", "public.outbox"]
    assert "ALTER ROLE" in outbox.call("status", *flags, code=78).log
    outbox.db.run_sql(f"ALTER ROLE {outbox.name} REPLICATION")
    assert "ready" in outbox.call("check", *flags).output
    outbox.insert_event(1)
    status = json.loads(outbox.call("status", "--json", *flags).output)
    assert (status["slot"], status["active"]) == (outbox.name, False)
    assert status["retained_bytes"] >= status["lag_bytes"] > 0


def test_an_unresponsive_host_is_skipped(outbox):
    server = outbox.db.server
    server.proxy.drop_traffic()
    ports = f"{server.proxy.port},{server.port}"
    hosts = outbox.db.get_conninfo(host="127.0.0.1,127.0.0.1", port=ports, connect_timeout=2)
    assert outbox.name in outbox.call("status", "--postgres", hosts).output


def test_tls_with_a_client_certificate_and_a_rotated_password(new_postgres, new_outbox, tmp_path):
    authority = CertificateAuthority()
    rule = "hostssl all app 127.0.0.1/32 scram-sha-256 clientcert=verify-full"
    outbox = new_outbox(new_postgres(tls=authority, hba=[rule]))
    outbox.db.run_sql("CREATE ROLE app LOGIN REPLICATION PASSWORD 'hunter1'")
    identity = authority.issue("app")
    tls = {"sslmode": "verify-full", "sslcert": identity.certificate, "sslkey": identity.key}
    valid_conninfo = outbox.db.get_conninfo(
        user="app", password="hunter0", sslrootcert=authority.certificate, **tls
    )
    untrusted_conninfo = outbox.db.get_conninfo(
        user="app", sslrootcert=CertificateAuthority().certificate, **tls
    )
    assert "certificate" in outbox.call("status", "--postgres", untrusted_conninfo, code=78).log
    assert (
        "password authentication"
        in outbox.call("status", "--postgres", valid_conninfo, code=78).log
    )
    outbox.call(
        "status", "--postgres", valid_conninfo, "--postgres-password-command", "echo hunter1"
    )

    password_file = tmp_path / "password"
    password_file.write_text("hunter1\r\n")
    relay = outbox.start("--postgres", valid_conninfo, "--postgres-password-file", password_file)
    assert b"hunter" not in Path(f"/proc/{relay.pid}/cmdline").read_bytes()
    password_file.write_text("hunter2\n")
    outbox.db.run_sql("ALTER ROLE app PASSWORD 'hunter2'")
    outbox.db.run_sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'"
    )
    outbox.insert_event(1)
    assert len(outbox.read(1)) == 1
    assert not any("hunter" in relay_run.log for relay_run in outbox.relays)


def test_check_lists_every_fault_of_the_server_at_once(new_postgres, new_outbox):
    settings = {"wal_level": "replica", "max_replication_slots": 0}
    outbox = new_outbox(new_postgres(settings), create=False)
    outbox.db.run_sql(
        "CREATE UNLOGGED TABLE outbox (id int, aggregate_type text, aggregate_id text)"
    )
    outbox.db.server.configure(synchronous_standby_names='ANY 1 (other, "WalPost")')
    log = outbox.call("check", code=78).log
    for text in (
        "SET wal_level = logical",
        "no replication slot is free",
        "SET LOGGED",
        "Run `walpost init`",
        "counts walpost as a synchronous standby",
        "max_slot_wal_keep_size is unlimited",
    ):
        assert text in log


def test_a_partitioned_table_must_be_published_through_its_root(empty_outbox):
    outbox = empty_outbox.create(TABLE + " PARTITION BY RANGE (id)")
    outbox.db.run_sql(f"ALTER PUBLICATION {outbox.name} SET (publish_via_partition_root = false)")
    assert "SET (publish_via_partition_root = true);" in outbox.call("check", code=78).log


def test_check_reports_a_proxy_that_strips_the_replication_parameter(outbox):
    def strip_replication_parameter(_connection, _is_request, data):
        # Another parameter of the same length, so that the packet stays valid.
        return data.replace(b"replication\0database\0", b"search_path\0whatever\0")

    proxy = outbox.db.server.proxy
    proxy.interceptor = strip_replication_parameter
    proxied_conninfo = outbox.db.get_conninfo(port=proxy.port)
    assert "direct connection" in outbox.call("check", "--postgres", proxied_conninfo, code=78).log


def test_pgbouncer_works_or_the_error_requires_a_direct_connection(outbox, enter_context):
    program = shutil.which("pgbouncer", path=os.environ["PATH"] + ":/usr/sbin")
    if not program:
        pytest.skip("pgbouncer is not installed")
    port, directory = reserve_port(), create_temp_dir("pgbouncer")
    directory.chmod(0o755)
    settings = directory / "pgbouncer.ini"
    settings.write_text(
        f"[databases]\n* = host=127.0.0.1 port={outbox.db.server.port} user=postgres\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
    )
    pooler = enter_context(
        Process([program, settings], user="nobody" if os.geteuid() == 0 else None)
    )
    version = pooler.wait_for_log("process up").split("PgBouncer ")[1].split(".")
    passes_replication = (int(version[0]), int(version[1])) >= (1, 23)
    proxied_conninfo = outbox.db.get_conninfo(port=port)
    result = outbox.call(
        "status", "--postgres", proxied_conninfo, code=0 if passes_replication else 78
    )
    assert passes_replication or "direct connection" in result.log


def test_check_validates_the_listen_address_without_binding_it(outbox):
    assert "not of the form ADDR:PORT" in outbox.call("check", "--listen=9782", code=64).log
    outbox.call("check", listen=outbox.start().port)
