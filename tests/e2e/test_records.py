"""Formats, record flags, logical messages, edge-case values and `walpost tail`."""

import contextlib
import importlib
import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest

from stack import wait_until
from stack.downloads import fetch_maven_jars

TEST_DIRECTORY = Path(__file__).parent
PROTO_DIRECTORY = TEST_DIRECTORY.parents[1] / "proto"
TABLE = """CREATE TABLE outbox (id bigint PRIMARY KEY, aggregate_type text, aggregate_id text,
    payload jsonb, event_type text DEFAULT 'Made', meta jsonb, trace text, at timestamptz)"""
TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@pytest.fixture
def wide_outbox(empty_outbox):
    return empty_outbox.create(TABLE)


def run_tail(outbox, *flags):
    lines = outbox.call("tail", "--until-caught-up", *flags).output.split("\n")
    return [json.loads(line) for line in lines if line]


def emit_message(outbox, content, transactional=True):
    outbox.db.run_sql(
        "SELECT pg_logical_emit_message(%s, 'events', %s::text)", [transactional, content]
    )


def test_json_is_never_altered(outbox):
    payload = '{"a":[],"b":null,"c":[1,2.5],"d":[{"x":1},{"y":2}],"e":12345678901234567890}'
    outbox.db.run_sql("INSERT INTO outbox VALUES (1, 'order', 'k', %s)", [payload])
    assert run_tail(outbox, "--value-converter=json", "--expand-json")[0]["value"] == payload
    assert outbox.drain()[0].value.decode() == outbox.db.query_value(
        "SELECT payload::text FROM outbox"
    )


def test_protobuf_is_read_by_googles_library(wide_outbox, tmp_path, monkeypatch):
    subprocess.run(
        ["protoc", f"-I{PROTO_DIRECTORY}", f"--python_out={tmp_path}", "event.proto"], check=True
    )
    monkeypatch.syspath_prepend(tmp_path)
    rows = """(1, 'order', 'k', '{"a":"é"}'), (2, 'order', 'k', NULL)"""
    wide_outbox.db.run_sql(f"INSERT INTO outbox VALUES {rows}")
    records = wide_outbox.drain("--format=protobuf", "--header=env='prod'")
    full, empty = (importlib.import_module("event_pb2").Event.FromString(r.value) for r in records)
    assert (full.version, full.id, full.aggregate_type, full.aggregate_id) == (1, "1", "order", "k")
    assert (full.event_type, full.content_type) == ("Made", "application/json")
    assert full.payload.decode() == '{"a": "é"}'
    assert [(header.name, header.value) for header in full.headers] == [("env", b"prod")]
    assert full.commit_time_us == empty.commit_time_us > 0
    assert full.position.commit_lsn == empty.position.commit_lsn > 0
    assert full.position.ordinal < empty.position.ordinal
    assert not empty.HasField("payload")


def test_cloudevents_are_read_by_the_official_sdk(wide_outbox):
    wide_outbox.insert_event(1)
    [record] = wide_outbox.drain("--format=cloudevents", "--timestamp=commit")
    headers = [part for name, value in record.headers for part in (name, value.decode())]
    java = (
        "java",
        "-cp",
        f"{fetch_maven_jars('cloudevents')}/*",
        TEST_DIRECTORY / "ReadCloudEvent.java",
    )
    output = subprocess.check_output([*java, record.value.decode(), *headers], text=True)
    attributes = ["1.0", "1", f"/{wide_outbox.name}/public/outbox", "Made", "k", "application/json"]
    assert output.splitlines() == [*attributes, '{"n": 1}', str(record.timestamp_ms)]


def test_headers_come_from_flags_and_columns(wide_outbox):
    meta = '{"a": "x\\ny", "b": null, "c": [1], "id": "shadow"}'
    trace = f"#Sat Jan 02\ntraceparent={TRACEPARENT}\ntracestate=a\\=1\n"
    wide_outbox.db.run_sql(
        "INSERT INTO outbox VALUES (1, 'order', 'k', '{}', 'T', %s, %s)", [meta, trace]
    )
    flags = "--headers-column=meta", "--trace-column=trace", "--no-header=type"
    [line] = run_tail(wide_outbox, *flags, "--header=at=@position", "--header=note='it''s'")
    assert line["headers"] == [
        ["id", "1"],
        ["at", line["position"]],
        ["note", "it's"],
        ["traceparent", TRACEPARENT],
        ["tracestate", "a=1"],
        ["a", "x\ny"],
        ["b", None],
        ["c", "[1]"],
    ]


def test_an_invalid_value_affects_only_its_own_event(wide_outbox):
    wide_outbox.db.run_sql(
        "INSERT INTO outbox (id, aggregate_type, at) VALUES (1, 'order', '20200-01-01Z'),"
        " (2, 'order', 'infinity'), (3, NULL, NULL), (4, 'or der', NULL), (5, 'order', NULL)"
    )
    far_future, infinite, untyped, illegal, nulls = run_tail(
        wide_outbox, "--header=at=at", "--timestamp=at"
    )
    assert dict(far_future["headers"])["at"] == "+20200-01-01T00:00:00.000000Z"
    assert 'column "at"' in infinite["bad_event"]
    assert 'column "aggregate_type" is NULL' in untyped["bad_event"]
    assert '"' + wide_outbox.get_topic("or der") + '"' in illegal["bad_event"]
    assert (nulls["id"], nulls["key"], nulls["value"]) == ("5", None, None)


def test_messages_and_rows_keep_their_order(outbox):
    message = '{"aggregateType": "order", "aggregate_id": "k", "payload": {"n":  1.10}}'
    outbox.insert_event(1)
    emit_message(outbox, message)
    emit_message(outbox, message, transactional=False)
    outbox.insert_event(2)
    tail_ids = [line["id"] for line in run_tail(outbox, "--messages=events")]
    first, middle, last = outbox.drain("--messages=events")
    assert [first.id, middle.id, last.id] == tail_ids == ["1", str(uuid.UUID(middle.id)), "2"]
    assert middle.value == b'{"n":  1.10}'


def test_messages_need_no_table_and_a_malformed_one_is_a_bad_event(empty_outbox):
    flags = "--messages=events", "--table=none"
    empty_outbox.call("init", *flags)
    emit_message(
        empty_outbox, '{"id": 7, "aggregate_type": "order", "aggregate_id": 1, "payload": "a\\tb"}'
    )
    emit_message(empty_outbox, '{"payload": ' + "[" * 1000)
    assert "1000 deep" in empty_outbox.call("run", "--until-caught-up", *flags, code=65).log
    assert [(r.id, r.key, r.value) for r in empty_outbox.read()] == [("7", b"1", b"a\tb")]


def test_tail_runs_concurrently_with_a_relay_and_leaves_no_slot(outbox):
    slots = "SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"
    outbox.start()
    follower = outbox.spawn("tail")
    wait_until(
        lambda: outbox.db.query_value(slots + " AND active AND confirmed_flush_lsn > '0/0'") == 2
    )
    outbox.insert_event(1)
    wait_until(lambda: '"id":"1"' in follower.output)
    assert follower.stop() == 0
    wait_until(lambda: outbox.db.query_value(slots) == 1)
    assert outbox.wait_complete().duplicates == 0


def build_redirect_prefix(path):
    """Return a command prefix that redirects standard output to `path`."""
    return "sh", "-c", 'exec "$@" >"$0"', path


def run_tail_on_terminal(outbox, *flags):
    master_fd, terminal_fd = os.openpty()
    try:
        outbox.call(
            "tail",
            "--until-caught-up",
            *flags,
            prefix=build_redirect_prefix(os.ttyname(terminal_fd)),
        )
    finally:
        os.close(terminal_fd)
    output = b""
    # Linux ends a closed terminal's output with EIO.
    with open(master_fd, "rb", buffering=0) as source, contextlib.suppress(OSError):
        while chunk := source.read(4096):
            output += chunk
    return output.decode().replace("\r\n", "\n")


def test_tail_on_a_terminal_is_readable_and_shows_no_control_character(empty_outbox):
    outbox = empty_outbox.create(
        "CREATE TABLE outbox (id int, aggregate_type text, aggregate_id text, payload bytea, p int)"
    )
    payload = "é\x1b[2J\0\nnext".encode() + b"\xff"
    outbox.db.run_sql(
        "INSERT INTO outbox VALUES (1, 'order', 'k', %s, 2), (2, 'order', NULL, NULL, NULL),"
        " (3, NULL, 'k', '', NULL)",
        [payload],
    )
    lines = run_tail(outbox)
    first, second, third = (line["position"] for line in lines)
    assert run_tail_on_terminal(outbox, "--partition-column=p").splitlines() == [
        f"{first}  {outbox.get_topic()} [2]  key k",
        "  id: 1",
        r"  é\x1b[2J\x00",
        r"    next\xff",
        "",
        f"{second}  {outbox.get_topic()}  key null",
        "  id: 2",
        "  null",
        "",
        f'{third}  BAD EVENT 3: column "aggregate_type" is NULL, so the event has no topic',
        "",
    ]
    assert list(map(json.loads, run_tail_on_terminal(outbox, "--json").splitlines())) == lines


def test_tail_exits_on_a_stdout_write_error(outbox):
    outbox.insert_event(1)
    log = outbox.call("tail", prefix=build_redirect_prefix("/dev/full"), code=78).log
    assert log.count("could not write to standard output: No space left on device") == 1


def test_tail_refuses_a_missing_column_as_run_does(outbox):
    result = outbox.call("tail", "--until-caught-up", "--header=env=prod", code=78)
    assert 'has no column "prod"' in result.log


def test_each_table_has_its_own_columns_and_a_domain_its_precision(empty_outbox):
    db = empty_outbox.db
    db.run_sql(
        "CREATE DOMAIN moment AS timestamp(3);"
        "CREATE TABLE a (id int, aggregate_type text, aggregate_id text, payload text);"
        "CREATE TABLE b (payload text, aggregateid moment DEFAULT '1970-01-02', id int,"
        " aggregatetype text)"
    )
    flags = "--table=b", "--table=a", "--key-converter=json-schema"
    empty_outbox.call("init", *flags)
    db.run_sql(
        "INSERT INTO a VALUES (1, 'o', 'k'); INSERT INTO b (id, aggregatetype) VALUES (2, 'o')"
    )
    first, second = (json.loads(line["key"]) for line in run_tail(empty_outbox, *flags))
    assert first == {"schema": {"type": "string", "optional": True}, "payload": "k"}
    # Debezium leaves a domain's default out of the schema.
    schema = {"type": "int64", "optional": True, "name": "io.debezium.time.Timestamp", "version": 1}
    assert second == {"schema": schema, "payload": 86_400_000}
