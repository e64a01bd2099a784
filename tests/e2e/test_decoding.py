"""A row that Postgres cannot convert or filter costs one event, or is a clear exit."""

import json

import pytest

from stack import Outbox

TABLE = """CREATE TABLE outbox (
    id bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, payload text)"""
UNCONVERTIBLE_TEXT = "convert_from('\\x419d', 'WIN1252')"
FILTER = "length(decode(aggregate_id, 'hex')) > 0"


@pytest.fixture
def create_outbox(new_database, kafka, name):
    def create(encoding):
        database = new_database(name, f"ENCODING '{encoding}' TEMPLATE template0")
        return Outbox(database, kafka, name).create(TABLE)

    return create


def insert_payloads(outbox, *expressions):
    rows = ", ".join(f"('order', 'k', {expression})" for expression in expressions)
    # The savepoint makes the cleanup compare each row's contents.
    outbox.db.run_sql(
        f"BEGIN; SAVEPOINT s; INSERT INTO outbox (aggregate_type, aggregate_id, payload)"
        f" VALUES {rows}; COMMIT"
    )


def test_an_unconvertible_byte_is_one_bad_event(create_outbox):
    outbox = create_outbox("WIN1252")
    insert_payloads(outbox, "'€1'", UNCONVERTIBLE_TEXT, "'€3'")
    dead_letter_flags = ("--dead-letter-topic", f"{outbox.name}_dead")
    reason = 'column "payload" has a character in encoding WIN1252'
    expected = ["€1".encode(), "€3".encode()]

    lines = [json.loads(x) for x in outbox.call("tail", "--until-caught-up").output.splitlines()]
    assert [reason in line.get("bad_event", "") for line in lines] == [False, True, False]
    assert "holds undelivered events" in outbox.call("drop", code=78).log
    outbox.call("init", "--new-slot")

    outbox.call("replay", *dead_letter_flags)
    assert [record.value for record in outbox.read()] == expected
    records = outbox.drain("--after-publish", "delete", *dead_letter_flags)
    assert [record.value for record in records] == expected * 2
    assert outbox.db.query_value("SELECT count(*) FROM outbox") == 0
    assert "WIN1252" in outbox.call("dead-letters", "list", *dead_letter_flags).output


@pytest.mark.parametrize(
    ("encoding", "text"), [("WIN1251", "ключ"), ("EUC_JP", "鍵ｱ丂"), ("EUC_TW", "鑰乂")]
)
def test_names_and_values_are_converted(create_outbox, encoding, text):
    outbox = create_outbox(encoding)
    outbox.drop_slot()
    with outbox.db.connect(client_encoding="UTF8") as connection:
        connection.execute(f"""
            CREATE TABLE "{text}" (id int, aggregate_type text, aggregate_id text, "{text}" text);
            CREATE PUBLICATION "{text}" FOR TABLE "{text}" """)
        outbox.create_slot()
        connection.execute(f"""INSERT INTO "{text}" VALUES (1, 'order', '{text}', 'a{text}b')""")
    (record,) = outbox.drain("--table", text, "--publication", text, "--payload-column", text)
    assert (record.key.decode(), record.value.decode()) == (text, f"a{text}b")


def test_a_failing_row_filter_is_an_exit_that_a_new_slot_gets_past(empty_outbox, exactly_once):
    outbox = empty_outbox.set_exactly_once(exactly_once)
    if int(outbox.db.query_value("SHOW server_version_num")) < 150000:
        pytest.skip("row filters need Postgres 15")
    outbox.db.run_sql(f"{TABLE}; ALTER TABLE outbox ALTER aggregate_id SET NOT NULL")
    outbox.call("init", "--row-filter", FILTER)
    for key in ("01", "zz", "03"):
        outbox.db.run_sql("INSERT INTO outbox VALUES (DEFAULT, 'order', %s, 'x')", [key])

    for _ in range(2):
        log = outbox.call("run", "--row-filter", FILTER, code=65).log
        assert "init --new-slot" in log
        assert '"z"' not in log  # Postgres's message quotes the value.
    assert outbox.read_ids() == [1]
    outbox.call("tail", "--until-caught-up", "--row-filter", FILTER, code=65)
    assert "--force" in outbox.call("drop", code=65).log

    corrected = ("--row-filter", "aggregate_id <> ''")
    outbox.call("init", "--new-slot", *corrected, "--existing-rows", "send", "--where", "id > 1")
    if exactly_once:
        outbox.call("run", "--retire-checkpoint", *corrected)
    outbox.db.run_sql("INSERT INTO outbox VALUES (4, 'order', 'other', 'x')")
    assert sorted(record.id for record in outbox.drain(*corrected)) == ["1", "2", "3", "4"]
