"""Transactions, names, encodings and settings that most applications never have."""

import pytest
from psycopg import sql

from stack import Outbox, assert_remains_true


def test_a_prepared_transaction_is_delivered_at_commit_prepared(outbox):
    relay = outbox.start()
    outbox.db.run_sql("BEGIN; SELECT insert_event(1); PREPARE TRANSACTION 'kept'")
    outbox.db.run_sql("BEGIN; SELECT insert_event(2); PREPARE TRANSACTION 'undone'")
    try:
        outbox.wait_confirmed(outbox.insert_event(3))
        assert relay.stop() == 0
    finally:
        outbox.db.run_sql("ROLLBACK PREPARED 'undone'")
        outbox.db.run_sql("COMMIT PREPARED 'kept'")
    outbox.drain()
    assert outbox.read_ids() == [3, 1]


def test_rolled_back_rows_of_a_spilled_transaction_are_not_sent(outbox):
    outbox.db.run_sql(
        """DO $$ BEGIN FOR n IN 1..900 LOOP
               BEGIN
                   PERFORM insert_event(n);
                   PERFORM 1 / (n % 3);
               EXCEPTION WHEN division_by_zero THEN END;
           END LOOP; END $$;
           INSERT INTO outbox VALUES (1, 'order', 'k', '1'), (901, 'order', 'k', '1')
               ON CONFLICT DO NOTHING;
           INSERT INTO outbox VALUES (2, 'order', 'k', '1')
               ON CONFLICT (id) DO UPDATE SET payload = '2'"""
    )
    outbox.drain(env={"PGOPTIONS": "-c logical_decoding_work_mem=64kB"})
    assert outbox.read_ids() == [n for n in range(1, 902) if n % 3]


def test_toasted_payloads_arrive_whole_and_updates_do_not(outbox):
    outbox.kafka.create_topics(outbox.get_topic(), config={"max.message.bytes": 8 << 20})
    outbox.db.run_sql(
        f"""ALTER PUBLICATION {outbox.name} SET (publish = 'insert, update, delete');
            ALTER TABLE outbox ALTER payload SET STORAGE EXTERNAL, ADD note text;
            INSERT INTO outbox VALUES (1, 'order', 'k', to_jsonb(repeat('a', 500000)))"""
    )
    outbox.db.run_sql("UPDATE outbox SET note = 'seen'")
    outbox.db.run_sql(
        "INSERT INTO outbox SELECT 2, aggregate_type, aggregate_id, payload FROM outbox"
    )
    outbox.db.run_sql("INSERT INTO outbox VALUES (3, 'order', 'k', to_jsonb(repeat('b', 5000000)))")
    outbox.db.run_sql("DELETE FROM outbox")
    outbox.db.run_sql("VACUUM outbox")
    small, large = b'"%s"' % (b"a" * 500_000), b'"%s"' % (b"b" * 5_000_000)
    assert [record.value for record in outbox.drain()] == [small, small, large]


TEXT_PAYLOAD_TABLE = (
    "CREATE TABLE outbox (id bigint, aggregate_type text, aggregate_id text, payload text)"
)


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [("LATIN1", b"caf\xe9", "café".encode()), ("SQL_ASCII", b"caf\xe9 \xff", b"caf\xe9 \xff")],
)
def test_text_is_converted_to_utf8_unless_the_encoding_is_sql_ascii(
    new_database, kafka, name, encoding, stored, expected
):
    database = new_database(name, f"ENCODING '{encoding}' TEMPLATE template0")
    outbox = Outbox(database, kafka, name).create(TEXT_PAYLOAD_TABLE)
    text = f"convert_from('\\x{stored.hex()}', '{encoding}')"
    database.run_sql(f"INSERT INTO outbox VALUES (1, 'order', {text}, {text})")
    (record,) = outbox.drain(env={"PGCLIENTENCODING": "WIN1251"})
    assert (record.key, record.value) == (expected, expected)


def test_names_may_contain_quotes_whitespace_and_backslashes(
    new_database, kafka, name, exactly_once
):
    special_name = "a'b\"c\\d, %s é"
    outbox = Outbox(new_database(f"{name} {special_name}"), kafka, name).set_exactly_once(
        exactly_once
    )
    table = sql.Identifier(special_name, special_name)
    create = "CREATE SCHEMA {}; " + TEXT_PAYLOAD_TABLE.replace("outbox", "{}")
    outbox.db.run_sql(sql.SQL(create).format(sql.Identifier(special_name), table))
    with outbox.db.connect() as session:
        flags = ["--table", table.as_string(session), "--publication", special_name]
    outbox.call("init", *flags)
    for number in (1, 2):
        outbox.db.run_sql(sql.SQL("INSERT INTO {} VALUES ({}, 'order', 'k')").format(table, number))
        outbox.drain(*flags)
    assert outbox.read_ids() == [1, 2]


def test_a_roles_strict_settings_do_not_break_the_connections(outbox, name):
    outbox.db.run_sql(
        f"""CREATE ROLE {name} LOGIN REPLICATION;
            ALTER ROLE {name} SET idle_session_timeout = 500;
            ALTER ROLE {name} SET idle_in_transaction_session_timeout = 500;
            ALTER ROLE {name} SET default_transaction_read_only = on;
            ALTER ROLE {name} SET default_transaction_isolation = serializable;
            ALTER ROLE {name} SET standard_conforming_strings = off"""
    )
    outbox.env["WALPOST_POSTGRES"] = outbox.db.get_conninfo(user=name)
    relay = outbox.start()
    assert_remains_true(
        lambda: relay.get_metric("postgres_reconnects_total") == 0, 1.5, "no reconnect"
    )
    assert relay.stop() == 0
    outbox.db.run_sql("SET synchronous_commit = off; SELECT insert_event(1)")
    outbox.drain()
    assert outbox.read_ids() == [1]


def test_until_caught_up_ends_with_a_transaction_left_open(outbox):
    outbox.db.run_sql("SET synchronous_commit = off; SELECT insert_event(1)")
    with outbox.db.connect(autocommit=False) as session:
        session.execute("SELECT insert_event(2)")
        outbox.drain()
        assert outbox.read_ids() == [1]


RANGE_PARTITIONED_TABLE = """
CREATE TABLE outbox (id bigint, aggregate_type text, aggregate_id text, payload jsonb)
    PARTITION BY RANGE (id);
CREATE TABLE outbox_rest PARTITION OF outbox DEFAULT;
CREATE TABLE outbox_1 PARTITION OF outbox FOR VALUES FROM (0) TO (10)"""


def test_rows_moved_out_of_the_default_partition_keep_their_ids(empty_outbox):
    outbox = empty_outbox.create(RANGE_PARTITIONED_TABLE)
    outbox.insert_event(11)
    outbox.db.run_sql(
        """CREATE TEMP TABLE moved AS TABLE outbox_rest; DELETE FROM outbox_rest;
           CREATE TABLE outbox_2 PARTITION OF outbox FOR VALUES FROM (10) TO (20);
           INSERT INTO outbox TABLE moved"""
    )
    outbox.drain()
    assert outbox.read_ids() == [11, 11]


def test_rows_published_under_a_partitions_name_are_not_skipped(empty_outbox):
    outbox = empty_outbox.create(RANGE_PARTITIONED_TABLE)
    via_root = f"ALTER PUBLICATION {outbox.name} SET (publish_via_partition_root = %s)"
    outbox.db.run_sql(via_root % "false")
    outbox.insert_event(11)
    lsn = outbox.insert_event(1)
    outbox.db.run_sql(f"DROP TABLE outbox_1; {via_root % 'true'}")
    assert "outbox_1" in outbox.call("run", code=65).log
    assert outbox.read_ids() == [11]
    assert outbox.get_slot().confirmed < lsn


def test_an_unlogged_partition_is_a_gap(empty_outbox):
    outbox = empty_outbox.create(RANGE_PARTITIONED_TABLE)
    relay = outbox.start()
    outbox.db.run_sql(
        "CREATE UNLOGGED TABLE outbox_2 PARTITION OF outbox FOR VALUES FROM (10) TO (20)"
    )
    outbox.insert_event(11)
    assert relay.wait() == 66
    assert "outbox_2 SET LOGGED" in relay.log
