"""Seeded outbox tables, each with options for Debezium's router and edge-case rows.

Nothing here makes Debezium fail, or triggers a difference in docs/migrating-from-debezium.md.
"""

import json
import uuid
from typing import NamedTuple

from psycopg import sql

CREATE_TYPES = """
CREATE EXTENSION citext;
CREATE TYPE mood AS ENUM ('calm', 'on edge', 'a,b', 'é "q"', 'it''s');
CREATE DOMAIN code AS varchar(300);
CREATE DOMAIN subcode AS code;
CREATE DOMAIN amount AS int4 DEFAULT 7;
CREATE DOMAIN document AS jsonb;
CREATE DOMAIN moment AS timestamptz;
CREATE DOMAIN tick AS timestamp(3);
CREATE DOMAIN temper AS mood;
"""

TEXTS = [
    *("", " ", "\t\r\n", "o-1", "null", "42", " padded ", "it's", 'q" b\\ /', "{not json"),
    *("naïve 注文 😀", "\x01\b\f\x1f\x7f", "\u00a0", "\u2028\ufeff\uffff", 'long "é" ' * 20),
]
DOCUMENTS = [
    *(json.dumps({"s": text, "n": [1, -2], "o": {"t": True}}) for text in TEXTS),
    *(json.dumps({"z": text, 'é "\\': 1.5}, indent=1, ensure_ascii=False) for text in TEXTS),
    *("{}", '{"o": {}}', '{"a": [{"b": 1}, {"b": 2}]}', '{"n": 9007199254740993}'),
    *('{"e": "\\u00e9\\/\\u001f\\u0041"}', ' {"a": 1}', '{"a": 1} \n'),
    *("42", '"text"', "null", '""', "[1, 2]", "[]"),
]
RECENT_TIMESTAMPS = ["2025-03-04 05:06:07.123456", "2024-02-29", "2001-09-09 01:46:39.9996"]
FINITE_TIMESTAMPS = [
    *RECENT_TIMESTAMPS,
    "1970-01-01",
    "1969-12-31 23:59:59.5",
    "1600-01-01 00:00:01",
    "9999-12-31",
]
TIMESTAMPS = [
    *FINITE_TIMESTAMPS,
    "infinity",
    "-infinity",
    "0001-01-01",
    "0044-03-15 12:00 BC",
    "12345-06-07",
    "1969-12-31 23:59:59.999999",
]
ZONED_TIMESTAMPS = [*TIMESTAMPS, "2025-06-01 00:00:00.1+05:45"]
TIMES_OF_DAY = ["05:06:07.5", "00:00", "23:59:59.123456"]
FLOATS = ["1", "0", "-0", "1e10", "0.001", "0.0001", "-1.5e-7", "1234567.25", "1e7", "NaN", "-inf"]
ENUM_LABELS = ["calm", "on edge", "a,b", 'é "q"', "it's"]
ID = "996ad860-2a9a-504f-8861-aeafd0b2ae29"

TEXT_DEFAULTS = ["''", "'none'", "'it''s'", "'é \"q\"'", "'a' || 'b'", "md5('x')", "'f(x)'", "USER"]
NUMBER_DEFAULTS = ["0", "12", "-5", "1 + 2", "'3'", "pg_backend_pid() % 100", "abs(-1)"]
TIME_DEFAULTS = [
    *("now()", "CURRENT_TIMESTAMP", "CURRENT_TIMESTAMP(3)", "LOCALTIMESTAMP"),
    *("'2020-01-02 03:04:05.678'", "(now() AT TIME ZONE 'utc')"),
]
TIME_AND_INFINITY_DEFAULTS = [*TIME_DEFAULTS, "'infinity'", "'-infinity'"]
JSON_DEFAULTS = ["'{}'", "'{\"a\": [1]}'", "json_build_object()"]

# For each type, its values and its defaults.
CONVERTER_TYPES = {
    "text": ([*TEXTS, *DOCUMENTS[::4]], TEXT_DEFAULTS),
    "varchar(255)": (TEXTS, TEXT_DEFAULTS),
    "char(40)": (TEXTS[:-1], TEXT_DEFAULTS),
    "citext": (TEXTS, TEXT_DEFAULTS),
    "code": (TEXTS, TEXT_DEFAULTS),
    "subcode": (TEXTS, TEXT_DEFAULTS),
    "mood": (ENUM_LABELS, ["'calm'", "'a,b'", "'it''s'"]),
    "temper": (ENUM_LABELS, ["'calm'"]),
    "uuid": ([ID, ID.upper(), str(uuid.UUID(int=0))], ["gen_random_uuid()", f"'{ID}'"]),
    "int2": (["0", "-32768", "7"], NUMBER_DEFAULTS),
    "int4": (["2147483647", "-1"], NUMBER_DEFAULTS),
    "int8": (["9007199254740993", "-9223372036854775808"], [*NUMBER_DEFAULTS, "5000000000"]),
    "bigserial": (["1", "2"], []),
    "amount": (["3", "-3"], NUMBER_DEFAULTS),
    "boolean": (["t", "f"], ["true", "false", "'yes'", "random() > 1"]),
    "timestamp": (TIMESTAMPS, TIME_DEFAULTS),
    "timestamp(0)": (TIMESTAMPS, TIME_DEFAULTS),
    "timestamp(3)": (TIMESTAMPS, TIME_AND_INFINITY_DEFAULTS),
    "timestamp(4)": (TIMESTAMPS, TIME_DEFAULTS),
    "tick": (TIMESTAMPS, TIME_DEFAULTS),
    "timestamptz": (ZONED_TIMESTAMPS, TIME_AND_INFINITY_DEFAULTS),
    "timestamptz(0)": (ZONED_TIMESTAMPS, TIME_DEFAULTS),
    "timestamptz(2)": (ZONED_TIMESTAMPS, TIME_DEFAULTS),
    "moment": (ZONED_TIMESTAMPS, TIME_DEFAULTS),
    "json": (DOCUMENTS, JSON_DEFAULTS),
    "jsonb": (DOCUMENTS, JSON_DEFAULTS),
    "document": (DOCUMENTS, JSON_DEFAULTS),
    "bytea": (["\\x", "\\x20", "\\x00fbfffe", "\\x" + "a1" * 41], ["'\\x01'"]),
}
HEADER_TYPES = {
    **CONVERTER_TYPES,
    "date": (FINITE_TIMESTAMPS, ["CURRENT_DATE"]),
    "time": (TIMES_OF_DAY, []),
    "time(3)": (TIMES_OF_DAY, []),
    "timetz": ([f"{time_of_day}+02" for time_of_day in TIMES_OF_DAY], []),
    "float4": (FLOATS, ["1.5"]),
    "float8": (FLOATS, ["1.5"]),
    "numeric(12,2)": (["12.34", "0", "-0.05", "1000000"], ["0"]),
    "inet": (["192.0.2.1", "2001:db8::/32"], []),
}
COMMON_PAYLOAD_TYPES = ["json", "jsonb", "text"]

# With P for the topics' prefix: a regex, a replacement and values of the route column.
ROUTES = [
    (None, "P.${routedByValue}", ["order", "Order", ""]),
    (None, "${routedByValue}.events", ["P.order"]),
    (None, "P.$0-$1", ["a"]),
    (None, "P.order", ["anything at all", "é"]),
    (r"(\w+)-(?<kind>\w+)", "P.${kind}-$1", ["a-a", "P.order"]),
    (r"(?i)(order)(_v\d+)?", r"P\.$1$2", ["order", "Order", "order_v2", "P.Order"]),
    (r"(.*?)(?:Created|Paid)?", "P.$1", ["order", "OrderPaid"]),
    (r"com\.shop\.(?<routedByValue>\p{Alpha}+)", "P.${routedByValue}", ["com.shop.Order", "P."]),
]
PARTITION_COUNT = 3


class Column(NamedTuple):
    name: str
    definition: str
    values: list


class RandomOutbox:
    """`key` and `value` name the converters: string, json, json-schema or bytes."""

    def __init__(self, rng, name, prefix, key, value):
        self.rng = rng
        self.name = name
        self.columns = []
        self.options = {}
        self.placements = []
        self.partition = self.timestamp = None
        self.id_type = rng.choice(["uuid", "int8", "text"])
        self.id = self.choose_column_name("table.field.event.id", "id", "event_id", "EventId")
        self.add_route(prefix)
        self.key = self.choose_column_name(
            "table.field.event.key", "aggregateid", "aggregate_id", "Key é"
        )
        self.add_column(self.key, rng.choice(self.list_supported_types(key)))
        payload = self.choose_column_name("table.field.event.payload", "payload", "Body", "none")
        is_common_type = value != "bytes" and rng.random() < 0.6
        self.add_column(
            payload,
            rng.choice(
                COMMON_PAYLOAD_TYPES if is_common_type else self.list_supported_types(value)
            ),
        )
        self.options["route.tombstone.on.empty.payload"] = rng.random() < 0.5
        if value == "json":
            self.options["table.expand.json.payload"] = rng.random() < 0.6
            self.add_placements(
                "envelope", rng.sample(list(CONVERTER_TYPES), rng.choice([0, 0, 1, 4]))
            )
        self.add_placements("header", rng.sample(list(HEADER_TYPES), rng.choice([0, 3, 12])))
        self.add_partition_and_timestamp()
        if rng.random() < 0.3:
            self.placements.append(f"{rng.choice([self.id, self.key, payload])}:header")
        if self.placements:
            rng.shuffle(self.placements)
            entries = rng.choice([",", " , "]).join(self.placements)
            self.options["table.fields.additional.placement"] = entries
        rng.shuffle(self.columns)

    @staticmethod
    def list_supported_types(converter):
        if converter == "string":
            return [column_type for column_type in HEADER_TYPES if column_type != "bytea"]
        return ["bytea"] if converter == "bytes" else list(CONVERTER_TYPES)

    def choose_column_name(self, option, default, *others):
        name = self.rng.choice([default, default, *others])
        if name != default:
            self.options[option] = name
        return name

    def add_column(self, name, column_type):
        values, defaults = HEADER_TYPES[column_type]
        default = self.rng.choice(defaults) if defaults and self.rng.random() < 0.5 else None
        required = self.rng.random() < 0.4
        definition = (
            column_type + " NOT NULL" * required + (f" DEFAULT ({default})" if default else "")
        )
        # Debezium would send the default in place of a NULL.
        nullable = not (required or default or column_type in ("bigserial", "amount"))
        self.columns.append(Column(name, definition, values + [None] * nullable))

    def add_route(self, prefix):
        regex, replacement, values = self.rng.choice(ROUTES)
        name = self.choose_column_name("route.by.field", "aggregatetype", "aggregate_type", "Topic")
        values = [value.replace("P.", f"{prefix}.") for value in values]
        self.columns.append(Column(name, self.rng.choice(["text", "code NOT NULL"]), values))
        self.options["route.topic.replacement"] = replacement.replace("P", prefix)
        if regex:
            self.options["route.topic.regex"] = regex

    def add_placements(self, placement, column_types):
        for column_type in column_types:
            name = self.rng.choice(["c", "Col ", "ü_"]) + str(len(self.columns))
            self.add_column(name, column_type)
            aliases = ["", f":as-{name}", *[":type", ":id", ":a #b"] * (placement == "header")]
            placement_name = self.rng.choice([placement, placement.upper(), f" {placement} "])
            self.placements.append(f"{name}:{placement_name}{self.rng.choice(aliases)}")

    def add_partition_and_timestamp(self):
        if self.rng.random() < 0.3:
            self.partition = "part"
            self.columns.append(Column("part", "int4", [None, *map(str, range(PARTITION_COUNT))]))
            self.placements.append("part:partition")
        if self.rng.random() < 0.5:
            self.timestamp = self.rng.choice(["created_at", "timestamp", "commit"])
            column_type = self.rng.choice(["timestamp", "timestamp(3)", "timestamp(0)"])
            self.columns.append(Column(self.timestamp, column_type, [None, *RECENT_TIMESTAMPS]))
            self.options["table.field.event.timestamp"] = self.timestamp

    @property
    def definition(self):
        columns = "".join(f', "{name}" {definition}' for name, definition, _ in self.columns)
        return f'CREATE TABLE {self.name} ("{self.id}" {self.id_type} PRIMARY KEY{columns})'

    def generate_row(self, number):
        """Return a dict from column name to text value."""
        event_id = uuid.UUID(int=number) if self.id_type == "uuid" else number
        chosen = {column.name: self.rng.choice(column.values) for column in self.columns}
        return {self.id: str(event_id), **chosen}

    def write_row(self, connection, row):
        """Insert the row, and randomly update or delete it, which must produce no record."""
        names = sql.SQL(", ").join(map(sql.Identifier, row))
        values = sql.SQL(", ").join(map(sql.Literal, row.values()))
        where = f"""WHERE "{self.id}" = '{row[self.id]}'"""
        update = f'UPDATE {self.name} SET "{self.key}" = "{self.key}" {where}'
        next_statement = self.rng.choice(["", "", "", update, f"DELETE FROM {self.name} {where}"])
        insert = sql.SQL(f"INSERT INTO {self.name} ({{}}) VALUES ({{}}); {next_statement}")
        connection.execute(insert.format(names, values))
