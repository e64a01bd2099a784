"""`walpost import`, and the records that Debezium wrote for the same rows."""

import json
from pathlib import Path

import pytest

CASE_DIRECTORY = Path(__file__).parent / "debezium-records"


def load_case(name):
    return json.loads((CASE_DIRECTORY / f"{name}.json").read_text())


def format_bytes(data):
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        return {"hex": data.hex()}


def get_expected_records(name, case):
    """Return Debezium's records, adjusted for the documented differences."""
    records = case["records"]
    if name == "context-headers":
        records[0]["headers"] = records[0]["headers"][-1:]
    elif name == "column-defaults":
        nulls = [[header, None] for header in ("tries", "trace", "at")]
        records[0].update(key=None, value=None, partition=None, headers=[["id", "1"], *nulls])
    elif name == "expansion-lossy":
        for record, write in zip(records, case["writes"], strict=True):
            record["value"] = '{"payload":' + write.split("'")[-2] + ',"kind":"Order"}'
    else:
        assert "differs" not in case
    return records


@pytest.mark.parametrize("case_name", sorted(path.stem for path in CASE_DIRECTORY.glob("*.json")))
def test_records_equal_debeziums(case_name, empty_outbox, walpost, tmp_path):
    case, outbox = load_case(case_name), empty_outbox
    expected = get_expected_records(case_name, case)
    connector = tmp_path / "connector.json"
    connector.write_text(json.dumps(case["connector"]))
    imported = walpost("import", connector)
    assert imported.exit_code == 0
    assert "secret" not in imported.output

    # The broker is shared. Where the regex makes the whole name, this case has topics of its own.
    flags = imported.output.replace("topic = outbox.", f"topic = {outbox.prefix}outbox.")
    prefix = "" if flags == imported.output else outbox.prefix
    (tmp_path / "flags").write_text(flags)
    del outbox.env["WALPOST_TOPIC"]
    topics = sorted({prefix + record["topic"] for record in expected})
    outbox.kafka.create_topics(*topics, partitions=case["partitions"], config={"retention.ms": -1})

    for statement in case["setup"]:
        outbox.db.run_sql(statement)
    outbox.create_slot()
    outbox.start("--flags-file", tmp_path / "flags")
    with outbox.kafka.create_reader(*topics) as reader:
        for write in case["writes"]:
            if write.startswith("alter") and "schema" in case_name:
                # A schema is read from the catalog, which must not run ahead of the rows.
                rows = outbox.db.query_value("SELECT count(*) FROM outbox")
                reader.read_until(lambda records, rows=rows: len(records) >= rows)
            outbox.db.run_sql(write)
        outbox.wait_confirmed()
        records = reader.read_to_end()

    unpartitioned_ids = {
        record["headers"][0][1] for record in expected if record["partition"] is None
    }
    timestamped_ids = {record["headers"][0][1] for record in expected if "timestamp" in record}
    actual = [
        {
            "topic": record.topic.removeprefix(prefix),
            "partition": None if record.id in unpartitioned_ids else record.partition,
            "key": format_bytes(record.key),
            "value": format_bytes(record.value),
            "headers": [[name, format_bytes(value)] for name, value in record.headers],
            **({"timestamp": record.timestamp_ms} if record.id in timestamped_ids else {}),
        }
        for record in records
    ]
    actual.sort(key=lambda r: (r["topic"], r["partition"] is None, r["partition"]))
    assert actual == expected


@pytest.fixture
def import_connector(walpost, tmp_path):
    def call(changes, *args):
        config = {**load_case("default-table")["connector"], **changes}
        (tmp_path / "connector.json").write_text(json.dumps({"name": "c", "config": config}))
        return walpost("import", tmp_path / "connector.json", *args)

    return call


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"key.converter": None}, "key.converter"),
        ({"key.converter": ""}, "key.converter is not set"),
        ({"value.converter": "io.confluent.connect.avro.AvroConverter"}, "AvroConverter"),
        ({"transforms": "outbox,mask", "transforms.mask.type": "MaskField"}, "MaskField"),
        ({"transforms.outbox.table.expand.json.payload": True}, "table.expand.json.payload"),
        ({"table.include.list": "public.outbox_.*"}, "table.include.list"),
        ({"time.precision.mode": "connect"}, "time.precision.mode"),
    ],
)
def test_an_unsupported_option_is_rejected_by_name(import_connector, changes, expected_message):
    result = import_connector(changes)
    assert (result.exit_code, result.output) == (64, "")
    assert expected_message in result.log


def test_the_worker_file_provides_converters_and_brokers_but_no_secret(import_connector, tmp_path):
    worker = tmp_path / "worker.properties"
    worker.write_bytes(
        b"\xef\xbb\xbfbootstrap.servers = a:9092 \r\nproducer.sasl.jaas.config=hunter2\r\n"
        b"key.converter: org.apache.kafka.connect.json.JsonConverter\r\n"
    )
    flags = import_connector({"key.converter": None}, "--worker", worker).output
    assert "brokers = a:9092\n" in flags
    assert "key-converter = json-schema\n" in flags
    assert "hunter2" not in flags


def test_a_decoderbufs_slot_is_not_reused(import_connector):
    flags = import_connector({"plugin.name": None, "heartbeat.action.query": "SELECT 1"}).output
    assert "slot = debezium_walpost\n" in flags
    assert flags.index("walpost init") < flags.index("then stop it")
    assert "heartbeat.action.query will stop" in flags


def test_a_binary_converter_does_not_fall_back_to_its_delegate(outbox, walpost, tmp_path):
    connector = tmp_path / "connector.json"
    connector.write_text(json.dumps(load_case("bytea-binary-data-converter")["connector"]))
    (tmp_path / "flags").write_text(walpost("import", connector).output)
    flags = "--flags-file", tmp_path / "flags", "--publication", outbox.name
    assert '"payload": its type is jsonb' in outbox.call("run", *flags, code=78).log


def test_values_are_quoted_only_where_they_need_it(import_connector):
    tables = r"public\.outbox, shop.Outbox, shop.2nd"
    flags = import_connector({"table.include.list": tables, "database.dbname": "it's mine"}).output
    assert [line for line in flags.splitlines() if line.startswith(("postgres", "table"))] == [
        r'''postgres = "host=localhost port=5432 dbname='it\\'s mine' user=postgres"''',
        "table = public.outbox",
        r'''table = "shop.\"Outbox\""''',
        r'''table = "shop.\"2nd\""''',
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('// orders\n{"database.password": "hunter2"}', "line 2 looks like JSON"),
        ('curl -d \'{\n  "database.password": "hunter2"\n}\'', "line 2 looks like JSON"),
        ('{"database.password": "hunter2",}', "no comma after the last member"),
        ("", "PostgresConnector, but is missing"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(walpost, tmp_path, text, cause):
    (tmp_path / "connector.json").write_text(text)
    result = walpost("import", tmp_path / "connector.json")
    assert (result.exit_code, result.output) == (64, "")
    assert cause in result.log
    assert "hunter2" not in result.log
