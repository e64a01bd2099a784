"""Compares walpost with Debezium on the same WAL, with seeded random configurations and rows.

A seed is one connector with a pair of converters and a router for each of several tables. For a
wider search, TEST_DIFFERENTIAL_SEEDS=3-20 names the seeds and TEST_DIFFERENTIAL_TABLES the tables
of each.
"""

import contextlib
import itertools
import json
import os
import random

import pytest

from random_outboxes import CREATE_TYPES, PARTITION_COUNT, RandomOutbox
from stack import build_debezium_config

FIRST_SEED, _, LAST_SEED = os.environ.get("TEST_DIFFERENTIAL_SEEDS", "0-2").partition("-")
TABLE_COUNT = int(os.environ.get("TEST_DIFFERENTIAL_TABLES", "6"))
ROW_COUNT = 40
CONVERTERS = {
    "string": "org.apache.kafka.connect.storage.StringConverter",
    "json": "org.apache.kafka.connect.json.JsonConverter",
    "json-schema": "org.apache.kafka.connect.json.JsonConverter",
    "bytes": "io.debezium.converters.BinaryDataConverter",
}
FIRST_PAIRS = [("json-schema", "json"), ("string", "json-schema"), ("json", "string")]
CONVERTER_PAIRS = list(dict.fromkeys([*FIRST_PAIRS, *itertools.product(CONVERTERS, repeat=2)]))
CONTEXT_HEADER_PREFIX = "__debezium.context."


def build_converter_options(key, value):
    options = {}
    for side, converter in (("key", key), ("value", value)):
        options[f"{side}.converter"] = CONVERTERS[converter]
        if converter == "json":
            options[f"{side}.converter.schemas.enable"] = False
    return options


def build_router_options(tables, server):
    """Each table has a router of its own, which a predicate restricts to its rows."""
    names = ",".join(table.name for table in tables)
    options = {
        "table.include.list": ",".join(f"public.{table.name}" for table in tables),
        "transforms": names,
        "predicates": names,
    }
    for table in tables:
        router = {"type": "io.debezium.transforms.outbox.EventRouter", "predicate": table.name}
        predicate = {
            "type": "org.apache.kafka.connect.transforms.predicates.TopicNameMatches",
            "pattern": f"{server}.public.{table.name}",
        }
        options |= {f"transforms.{table.name}.{k}": v for k, v in (router | table.options).items()}
        options |= {f"predicates.{table.name}.{k}": v for k, v in predicate.items()}
    return options


def insert_rows(db, tables):
    """Interleave the tables' rows; return each event's table and row by its id."""
    events = {}
    with db.connect() as connection:
        connection.execute("SET synchronous_commit = off")
        for number, table in enumerate(tables * ROW_COUNT):
            row = table.generate_row(number)
            table.write_row(connection, row)
            events[row[table.id]] = table, row
    db.run_sql("CREATE TABLE flushed ()")
    return events


def group_by_sender(records):
    """Return Debezium's records without their context headers, and walpost's, each by id."""
    debezium_output, walpost_output = {}, {}
    for record in records:
        headers = [
            header for header in record.headers if not header[0].startswith(CONTEXT_HEADER_PREFIX)
        ]
        sender = walpost_output if headers == record.headers else debezium_output
        assert record.id not in sender
        sender[record.id] = record._replace(headers=headers)
    return debezium_output, walpost_output


def find_differences(table, row, debezium_output, walpost_output):
    """Return (field, expected, actual) tuples. Random partitions and send times are ignored."""
    if not (debezium_output and walpost_output):
        return [("record", debezium_output or f"nothing for {row}", walpost_output)]
    parts = ["topic", "key", "value"]
    if debezium_output.key is not None or row.get(table.partition):
        parts.append("partition")
    if row.get(table.timestamp):
        parts.append("timestamp_ms")
    pairs = [
        (part, getattr(debezium_output, part), getattr(walpost_output, part)) for part in parts
    ]
    headers = enumerate(itertools.zip_longest(debezium_output.headers, walpost_output.headers))
    pairs += [(f"header {number}", *pair) for number, pair in headers]
    return [pair for pair in pairs if pair[1] != pair[2]]


def format_differences(events, debezium_output, walpost_output):
    """Format the first difference in each record field of each table."""
    examples = {}
    for event_id, (table, row) in events.items():
        records = debezium_output.get(event_id), walpost_output.get(event_id)
        for part, expected, actual in find_differences(table, row, *records):
            example = f"  {part} of {event_id}\n    Debezium {expected}\n    walpost  {actual}"
            examples.setdefault(table, {}).setdefault(part, example)
    return "\n".join(
        "\n".join([table.definition, str(table.options), *parts.values()])
        for table, parts in examples.items()
    )


@pytest.mark.parametrize("seed", range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1))
def test_imported_configurations_produce_the_same_records_as_debezium(
    seed, empty_outbox, connect, walpost, tmp_path
):
    db, kafka, name = empty_outbox.db, empty_outbox.kafka, empty_outbox.name
    pair = CONVERTER_PAIRS[seed % len(CONVERTER_PAIRS)]
    tables = [
        RandomOutbox(random.Random(f"{seed}/{n}"), f"o{n}", name, *pair) for n in range(TABLE_COUNT)
    ]
    db.run_sql(";".join([CREATE_TYPES, *(table.definition for table in tables)]))
    db.run_sql(f"CREATE PUBLICATION {name} FOR ALL TABLES")
    start_slot, copy_slot = f"{name}_start", "SELECT pg_copy_logical_replication_slot(%s, %s)"
    db.run_sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [start_slot])
    events = insert_rows(db, tables)
    topics = ["order", "Order", "", "order.events", "a-a", "order_v2"]
    kafka.create_topics(*map(empty_outbox.get_topic, topics), partitions=PARTITION_COUNT)

    def prepare_connector(slot, tables):
        db.run_sql(copy_slot, [start_slot, slot])
        routers = build_router_options(tables, slot)
        return build_debezium_config(db, slot, name) | build_converter_options(*pair) | routers

    connect.add(name, prepare_connector(f"{name}_debezium", tables), wait=False)
    try:
        for table in tables:
            (tmp_path / "connector.json").write_text(json.dumps(prepare_connector(name, [table])))
            imported = walpost("import", tmp_path / "connector.json")
            assert imported.exit_code == 0
            (tmp_path / "flags").write_text(imported.output)
            flags = "--flags-file", tmp_path / "flags", "--until-caught-up"
            servers = "--postgres", db.get_conninfo(), "--brokers", kafka.bootstrap
            assert walpost("run", *flags, *servers).exit_code == 0, table.definition
            empty_outbox.drop_slot()

        def is_all_sent(records):
            connect.is_running(name)  # raises with the cause if it has failed
            return sum(r.headers[0][0].startswith(CONTEXT_HEADER_PREFIX) for r in records) >= len(
                events
            )

        with kafka.create_reader(prefix=empty_outbox.prefix) as reader:
            with contextlib.suppress(TimeoutError):  # the report names what is missing
                reader.read_until(is_all_sent)
            debezium_output, walpost_output = group_by_sender(reader.read_to_end())
    finally:
        connect.remove(name)

    if text := format_differences(events, debezium_output, walpost_output):
        pytest.fail(f"with converters {pair}:\n{text}", pytrace=False)
    assert debezium_output.keys() == walpost_output.keys() == events.keys()
