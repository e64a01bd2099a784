"""Columns that would give a wrong record: references, unpublished columns and changed types."""

import json

import pytest

UUID = "00000000-0000-4000-8000-000000000001"


def create_table(outbox, *, id_type="bigint", key="text", payload="jsonb", extra="note text"):
    return outbox.create(
        f"""CREATE TABLE outbox (id {id_type} PRIMARY KEY, aggregate_type text,
            aggregate_id {key}, payload {payload}, {extra})"""
    )


def get_header(record, name):
    return dict(record.headers)[name].decode()


@pytest.mark.parametrize("payload_type", ["oid", "large_object", "oid[]", "tid", "refcursor"])
def test_a_payload_that_is_only_a_reference_is_refused(empty_outbox, payload_type):
    empty_outbox.db.run_sql("CREATE DOMAIN large_object AS oid")
    outbox = create_table(empty_outbox, payload=payload_type)
    for command in ["check"], ["run", "--until-caught-up"], ["replay", "--order-by=id"]:
        log = outbox.call(*command, code=78).log
        assert 'cannot use column "payload"' in log and "only the reference" in log


def test_a_large_object_in_the_backlog_is_not_sent_as_its_oid(empty_outbox):
    outbox = create_table(empty_outbox, key="oid", payload="oid")
    outbox.db.run_sql("INSERT INTO outbox VALUES (1, 'order', 7, lo_from_bytea(0, 'content'))")
    outbox.db.run_sql("ALTER TABLE outbox ALTER payload TYPE bytea USING lo_get(payload)")
    assert "its type is oid" in outbox.call("run", "--until-caught-up", code=65).log
    outbox.call("replay", "--order-by=id")
    assert [(record.key, record.value) for record in outbox.read()] == [(b"7", b"content")]


@pytest.mark.parametrize("column", ["event_type", "type"])
def test_a_generated_type_column_is_rejected_if_records_include_it(empty_outbox, column):
    generated = f"{column} text GENERATED ALWAYS AS (payload ->> 'type') STORED"
    outbox = create_table(empty_outbox, extra=generated)
    outbox.insert_event(1)
    for command in (
        ["check"],
        ["run", "--until-caught-up"],
        ["check", "--format=protobuf", "--no-header=type"],
        ["check", "--format=cloudevents"],
    ):
        log = outbox.call(*command, code=78).log
        assert f'column "{column}" of table "public.outbox" is not published' in log
        assert "--type-column" in log
    outbox.call("check", "--no-header=type")
    assert (
        "every CloudEvent"
        in outbox.call("check", "--format=cloudevents", "--type-column=none", code=64).log
    )
    [record] = outbox.drain("--type-column=none")
    assert record.headers == [("id", b"1")]


def test_protobuf_refuses_a_generated_aggregate_type(empty_outbox):
    outbox = empty_outbox.create(
        """CREATE TABLE outbox (id bigint PRIMARY KEY, aggregate_id text, payload jsonb,
            aggregate_type text GENERATED ALWAYS AS (payload ->> 'kind') STORED)"""
    )
    flags = ["tail", "--until-caught-up", "--topic", outbox.get_topic()]
    outbox.call(*flags)
    assert "is not published" in outbox.call(*flags, "--format=protobuf", code=78).log


def test_the_cloudevents_source_has_the_database_unless_the_id_is_a_uuid(empty_outbox):
    outbox = create_table(empty_outbox, id_type="text", extra="event_type text DEFAULT 'Made'")
    outbox.env |= {"WALPOST_FORMAT": "cloudevents", "WALPOST_MESSAGES": "events"}
    outbox.db.run_sql("INSERT INTO outbox VALUES ('1', 'order', 'k'), (%s, 'order', 'k')", [UUID])
    event = {"aggregate_type": "order", "aggregate_id": "k", "event_type": "Made", "payload": 1}
    for message in event, event | {"id": 2}:
        outbox.db.run_sql(
            "SELECT pg_logical_emit_message(true, 'events', %s::text)", [json.dumps(message)]
        )
    output = outbox.call("tail", "--until-caught-up", "--event-source=/shop").output
    assert output.count('["ce_source","/shop"]') == 4

    from_table = [f"/{outbox.name}/public/outbox", "/public/outbox"]
    streamed = [*from_table, "/events", f"/{outbox.name}/events"]
    assert [get_header(record, "ce_source") for record in outbox.drain()] == streamed
    outbox.call("replay", "--order-by=length(id)")
    assert [get_header(record, "ce_source") for record in outbox.read()] == streamed + from_table


def test_a_requeued_cloudevent_has_the_same_source_as_a_streamed_one(empty_outbox):
    outbox = create_table(empty_outbox, extra="event_type text DEFAULT 'Made'")
    flags = "--format=cloudevents", f"--dead-letter-topic={outbox.name}-dead"
    outbox.insert_event(1, aggregate_type=None)
    assert outbox.drain(*flags) == []
    outbox.call("dead-letters", "requeue", *flags, "--topic", outbox.get_topic())
    assert get_header(outbox.read(1)[0], "ce_source") == f"/{outbox.name}/public/outbox"


@pytest.mark.parametrize(
    ("key_type", "key", "migration", "expected_schema"),
    [
        ("colour", "red", "ALTER aggregate_id TYPE text", '"allowed":"red,blue"'),
        ("colour", "red", "ALTER aggregate_id TYPE shade USING 'red'", '"allowed":"red,blue"'),
        ("hue", "red", "ALTER aggregate_id TYPE text", '"allowed":"red,blue"'),
        ("integer", "7", "ALTER aggregate_id TYPE bigint", '"int32","optional":false'),
        ("millis", "2020-01-01", "ALTER aggregate_id TYPE timestamp", "time.Timestamp"),
        ("timestamp", "2020-01-01", "ALTER aggregate_id TYPE millis", "time.MicroTimestamp"),
    ],
    ids=["enum-text", "enum-enum", "domain-text", "int-bigint", "from-domain", "to-domain"],
)
def test_a_pending_key_keeps_its_type_when_the_column_type_changes(
    empty_outbox, key_type, key, migration, expected_schema
):
    empty_outbox.db.run_sql("""
        CREATE TYPE colour AS ENUM ('red', 'blue'); CREATE TYPE shade AS ENUM ('red', 'pink');
        CREATE DOMAIN hue AS colour; CREATE DOMAIN millis AS timestamp(3)""")
    outbox = create_table(empty_outbox, key=f"{key_type} NOT NULL")
    outbox.env["WALPOST_KEY_CONVERTER"] = "json-schema"
    outbox.db.run_sql(f"INSERT INTO outbox VALUES (1, 'order', '{key}', '{{}}')")
    expected_key = json.loads(outbox.call("tail", "--until-caught-up").output)["key"]
    assert expected_schema in expected_key
    outbox.db.run_sql(f"ALTER TABLE outbox {migration}")
    assert [record.key.decode() for record in outbox.drain()] == [expected_key]
