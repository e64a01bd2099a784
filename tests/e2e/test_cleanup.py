"""--after-publish: rows are deleted or marked once Kafka has them, and only then."""

import pytest

from stack import Outbox, Writers, assert_remains_true, wait_until

DELETE = ("--after-publish", "delete")
MODES = pytest.mark.parametrize("mode", [(), ("--exactly-once",)], ids=["plain", "exactly_once"])
EVENT_COLUMNS = "aggregate_type text, aggregate_id text, payload jsonb"


def select_ids(outbox, where="true"):
    return [row[0] for row in outbox.db.run_sql(f"SELECT id FROM outbox WHERE {where} ORDER BY id")]


def wait_for_ids(outbox, expected, where="true"):
    wait_until(lambda: select_ids(outbox, where) == expected, f"the table to contain {expected}")


@MODES
def test_rows_are_deleted_only_once_kafka_has_them(outbox, mode):
    relay = outbox.start(*DELETE, *mode, proxied=True)
    outbox.insert_event(1)
    wait_for_ids(outbox, [])
    outbox.kafka.drop_traffic()
    outbox.insert_event(2)
    assert_remains_true(lambda: select_ids(outbox) == [2], 1)
    outbox.kafka.restore()
    wait_for_ids(outbox, [])
    assert [record.id for record in outbox.read()] == ["1", "2"]
    assert relay.stop() == 0


def test_mark_sets_literal_values_and_timestamps(outbox):
    outbox.db.run_sql("""
        CREATE TYPE state AS ENUM ('NEW', 'SENT');
        ALTER TABLE outbox ADD status state DEFAULT 'NEW', ADD "ProcessedAt" timestamptz,
            ADD note text, ADD owner text DEFAULT 'poller', ADD sent boolean""")
    outbox.insert_events(5000)
    action = "mark:status=SENT, processed_at, note='it''s, \\ --', owner=NULL, sent=true"
    assert len(outbox.drain("--after-publish", action)) == 5000
    assert outbox.db.run_sql(
        """SELECT DISTINCT status::text, "ProcessedAt" > now() - interval '1h', note, owner, sent
        FROM outbox"""
    ) == [("SENT", True, "it's, \\ --", None, True)]


@MODES
def test_every_row_is_delivered_and_marked_despite_sigkill(outbox, enter_context, mode):
    outbox.db.run_sql("ALTER TABLE outbox ADD published_at timestamptz")
    flags = ("--after-publish", "mark:published_at", *mode)
    with Writers(outbox.db.get_conninfo()) as writers:
        for _ in range(3):
            relay = outbox.start(*flags)
            writers.wait_commits(40)
            relay.kill()
            marked = {str(row_id) for row_id in select_ids(outbox, "published_at IS NOT NULL")}
            with outbox.kafka.create_reader(prefix=outbox.prefix) as reader:
                reader.read_until(lambda records, marked=marked: marked <= {r.id for r in records})
    outbox.drain(*flags)
    assert select_ids(outbox, "published_at IS NULL") == []
    delivery_report = outbox.wait_complete()
    assert not mode or delivery_report.duplicates == 0


@MODES
def test_a_locked_row_is_reported_and_cleaned_up_after_a_restart(outbox, mode):
    outbox.db.run_sql("SELECT insert_event(1), insert_event(2), insert_event(3)")
    with outbox.db.connect(autocommit=False) as locker:
        locker.execute("SELECT 1 FROM outbox WHERE id = 2 FOR UPDATE")
        relay = outbox.start(*DELETE, *mode, ready=False)
        relay.wait_for_log("the row with id 2 is locked")
        relay.wait_for_log(f"process {locker.info.backend_pid}")
        lsn = outbox.insert_event(4)
        wait_for_ids(outbox, [2])
        assert outbox.get_slot().confirmed < lsn
        relay.kill()
    records = outbox.drain(*DELETE, *mode)
    assert select_ids(outbox) == []
    assert {record.id for record in records} == {"1", "2", "3", "4"}
    assert not mode or len(records) == 4


def test_cleanup_never_deadlocks_with_the_application(outbox):
    outbox.db.run_sql("SELECT insert_event(1), insert_event(2)")
    with outbox.db.connect(autocommit=False, options="-c lock_timeout=20s") as application:
        application.execute("UPDATE outbox SET id = id WHERE id = 2")
        relay = outbox.start(*DELETE, ready=False)
        relay.wait_for_log("the row with id 2 is locked")
        application.execute("UPDATE outbox SET id = id WHERE id = 1")
    wait_for_ids(outbox, [])
    relay.wait_ready()


def test_a_locked_table_does_not_block_delivery(outbox):
    outbox.insert_event(1)
    with outbox.db.connect(autocommit=False) as migration:
        migration.execute("LOCK outbox IN SHARE MODE")
        relay = outbox.start(*DELETE, ready=False)
        assert len(outbox.read(1)) == 1
        relay.wait_for_log("another session has locked it")
    wait_for_ids(outbox, [])


def test_slow_cleanup_is_reported(outbox):
    outbox.db.run_sql("""
        CREATE FUNCTION block_delete() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            WHILE NOT EXISTS (SELECT FROM unrelated) LOOP PERFORM pg_sleep(0.05); END LOOP;
            RETURN OLD;
        END $$;
        CREATE TRIGGER block_delete BEFORE DELETE ON outbox
            FOR EACH ROW EXECUTE FUNCTION block_delete()""")
    relay = outbox.start(*DELETE)
    outbox.insert_event(1)
    relay.wait_for_log("cleanup is slow")
    outbox.write_unrelated_wal(1)
    wait_for_ids(outbox, [])
    relay.wait_ready()


def test_a_row_that_is_not_yet_visible_is_waited_for(new_postgres, new_outbox):
    postgres = new_postgres({"synchronous_commit": "local"})
    outbox = new_outbox(postgres)
    # Started first, since a relay that knows of the standby defers such an event.
    relay = outbox.start(*DELETE)
    postgres.configure(synchronous_standby_names="absent")
    postgres.run_sql("CHECKPOINT")  # The checkpointer is what turns the setting on.
    with outbox.db.connect(options="-c synchronous_commit=on") as writer:
        writer.pgconn.send_query(b"SELECT insert_event(1)")
        waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        wait_until(lambda: postgres.run_sql(waiting))
        assert_remains_true(lambda: select_ids(outbox) == [], 0.5)
        postgres.configure(synchronous_standby_names="")
        wait_until(lambda: not postgres.run_sql(waiting))
        writer.close()
    assert [record.id for record in outbox.read(1)] == ["1"]
    outbox.wait_confirmed()
    assert select_ids(outbox) == []
    assert relay.stop() == 0


@pytest.mark.parametrize(
    "second_insert",
    ["insert_event(1, 'order', 'other')", "insert_event(1, 'payment')"],
    ids=["key", "topic"],
)
def test_a_reused_id_does_not_get_an_undelivered_row_deleted(outbox, second_insert):
    outbox.insert_event(1)
    # The bad event stops the relay after the first use of the id, and before the second.
    outbox.insert_event(2, None)
    outbox.db.run_sql(f"DELETE FROM outbox WHERE id = 1; SELECT {second_insert}")
    outbox.call("run", "--until-caught-up", *DELETE, code=65)
    assert [record.id for record in outbox.read()] == ["1"]
    assert select_ids(outbox) == [1, 2]

    outbox.drain(*DELETE, "--dead-letter-topic", f"{outbox.name}_dead")
    assert select_ids(outbox) == []


def test_savepoints_updates_and_absent_rows_are_cleaned(outbox):
    outbox.db.run_sql("""
        ALTER TABLE outbox ADD attempts int;
        BEGIN; SAVEPOINT s; SELECT insert_event(1); RELEASE s; SELECT insert_event(2),
        insert_event(3), insert_event(4), insert_event(5);
        UPDATE outbox SET payload = '0' WHERE id = 5; DELETE FROM outbox WHERE id = 3; COMMIT;
        UPDATE outbox SET attempts = 1 WHERE id = 2;
        UPDATE outbox SET payload = '"never sent"' WHERE id = 4""")
    relay = outbox.call("run", "--until-caught-up", *DELETE)
    assert set(select_ids(outbox)) - {5} == {4}
    assert "not its contents" in relay.log


@pytest.mark.parametrize(
    ("id_type", "values"),
    [
        ("uuid", ["00000000-0000-4000-8000-000000000001"]),
        ("text", ["", "NULL", "a,b", "{\"\\'}", " é\n"]),
        ("char(4)", ["ab"]),
        ("bytea", ["\\x00ff"]),
        ("numeric", ["1.10"]),
    ],
)
def test_ids_of_any_type_are_found(empty_outbox, id_type, values):
    outbox = empty_outbox.create(
        f"CREATE TABLE outbox (id {id_type} PRIMARY KEY, aggregate_type text,"
        " aggregate_id boolean, payload bytea)"
    )
    insert = f"INSERT INTO outbox VALUES (%s::text::{id_type}, 'order', true, '\\x0001')"
    with outbox.db.connect() as db, db.transaction():
        for value in values:
            with db.transaction():
                db.execute(insert, [value])
    assert len(outbox.drain(*DELETE)) == len(values)
    assert select_ids(outbox) == []


def test_a_database_in_another_encoding_is_cleaned(new_database, kafka, name):
    outbox = Outbox(new_database(name, "ENCODING LATIN1 TEMPLATE template0"), kafka, name).create()
    outbox.db.run_sql("BEGIN; SAVEPOINT s; SELECT insert_event(1, 'order', 'Zoë'); COMMIT")
    assert [record.key for record in outbox.drain(*DELETE)] == ["Zoë".encode()]
    assert select_ids(outbox) == []


def test_cleanup_deletes_rows_written_before_a_migration(outbox):
    outbox.insert_event(1)
    outbox.db.run_sql("ALTER TABLE outbox ALTER payload TYPE text USING 'was ' || payload::text")
    outbox.insert_event(2)
    assert len(outbox.drain(*DELETE)) == 2
    assert select_ids(outbox) == []


def test_cleanup_survives_a_postgres_crash(new_postgres, new_outbox):
    postgres = new_postgres({"synchronous_commit": "off", "wal_writer_delay": "10s"})
    outbox = new_outbox(postgres)
    outbox.start(*DELETE)
    for number in (1, 2):
        outbox.db.run_sql(f"SET synchronous_commit = on; SELECT insert_event({number})")
        wait_for_ids(outbox, [])
        postgres.crash()
        postgres.start()
        wait_for_ids(outbox, [])
    assert [record.id for record in outbox.read()] == ["1", "2"]


@pytest.mark.parametrize(
    ("setup", "action", "expected_message"),
    [
        ("", "delete", "GRANT SELECT, DELETE ON"),
        ("GRANT SELECT, DELETE ON outbox TO {0}", "mark:at", "GRANT SELECT, UPDATE ON"),
        (
            "GRANT ALL ON outbox TO {0}; ALTER TABLE outbox ENABLE ROW LEVEL SECURITY",
            "delete",
            "BYPASSRLS",
        ),
        ("GRANT ALL ON outbox TO {0}", "mark:sent_at", "sent_at"),
        ("GRANT ALL ON outbox TO {0}", "mark:sent", "mark:published=true"),
        ("GRANT ALL ON outbox TO {0}", "mark:sent=maybe", "boolean"),
        (
            "GRANT ALL ON outbox TO {0}; ALTER TABLE outbox REPLICA IDENTITY NOTHING;"
            " CREATE PUBLICATION other FOR TABLE outbox",
            "delete",
            "publishes more than inserts",
        ),
    ],
    ids=["no_delete", "no_update", "row_security", "column", "no_time", "value", "identity"],
)
def test_cleanup_is_validated_before_any_event_is_sent(
    outbox, name, setup, action, expected_message
):
    outbox.db.run_sql(
        f"CREATE ROLE {name} LOGIN REPLICATION; ALTER TABLE outbox ADD at timestamp, ADD sent bool;"
        + setup.format(name)
    )
    outbox.insert_event(1)
    flags = ["--postgres", outbox.db.get_conninfo(user=name), "--after-publish", action]
    for command in ("check", "run"):
        result = outbox.call(command, *flags, code=78)
        assert expected_message in result.log + result.output
    assert outbox.read() == []


def test_a_lost_privilege_is_reported_until_it_is_restored(outbox, name):
    outbox.db.run_sql(
        f"CREATE ROLE {name} LOGIN REPLICATION; GRANT SELECT, DELETE ON outbox TO {name}"
    )
    relay = outbox.start("--postgres", outbox.db.get_conninfo(user=name), *DELETE)
    outbox.db.run_sql("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY; SELECT insert_event(1)")
    relay.wait_for_log("BYPASSRLS")
    assert select_ids(outbox) == [1]
    outbox.db.run_sql("ALTER TABLE outbox DISABLE ROW LEVEL SECURITY")
    wait_for_ids(outbox, [])
    relay.wait_ready()


def test_a_table_with_no_index_works_with_a_warning(empty_outbox):
    outbox = empty_outbox.create(f"CREATE TABLE outbox (id bigint, {EVENT_COLUMNS})")
    outbox.db.run_sql(
        "SELECT insert_event(1), insert_event(1), insert_event(2), insert_event(NULL)"
    )
    relay = outbox.call("run", "--until-caught-up", *DELETE)
    assert "CREATE INDEX ON" in relay.log
    assert 'that has no "id"' in relay.log
    assert select_ids(outbox) == [None]


def test_marking_the_partition_key_is_refused(empty_outbox):
    outbox = empty_outbox.create(
        f"CREATE TABLE outbox (id bigint, {EVENT_COLUMNS}, at timestamptz)"
        " PARTITION BY LIST ((at IS NULL));"
        " CREATE TABLE fresh PARTITION OF outbox FOR VALUES IN (true)"
    )
    result = outbox.call("run", "--after-publish", "mark:at", code=78)
    assert "partition key" in result.log


def count_rows_read(outbox, table="outbox"):
    """Once walpost's backends have exited, which flushes their statistics."""
    backends = """SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = 'walpost'"""
    wait_until(lambda: not outbox.db.query_value(f"SELECT EXISTS ({backends})"))
    return outbox.db.query_value(
        """SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_user_tables
        WHERE relname LIKE %s""",
        [table],
    )


@pytest.mark.parametrize("action", ["delete", "mark:at"])
def test_rows_that_share_an_id_are_read_once_per_batch(empty_outbox, action):
    outbox = empty_outbox.create(
        f"CREATE TABLE outbox (id bigint, {EVENT_COLUMNS}, at timestamptz);"
        " CREATE INDEX ON outbox (id)"
    )
    row_count = 1000
    outbox.db.run_sql(
        f"""BEGIN; SAVEPOINT s; INSERT INTO outbox
        SELECT 1, 'order', 'k', to_jsonb(n) FROM generate_series(1, {row_count}) n; COMMIT"""
    )
    outbox.call("run", "--until-caught-up", "--after-publish", action)
    assert count_rows_read(outbox) < 50 * row_count
    assert select_ids(outbox, "at IS NULL") == []


def test_a_locked_row_that_shares_its_id_is_retried(empty_outbox):
    outbox = empty_outbox.create(f"CREATE TABLE outbox (id bigint, {EVENT_COLUMNS})")
    outbox.db.run_sql("SELECT insert_event(1, 'order', 'a'), insert_event(1, 'order', 'b')")
    with outbox.db.connect(autocommit=False) as locker:
        locker.execute("SELECT FROM outbox WHERE aggregate_id = 'b' FOR UPDATE")
        relay = outbox.start(*DELETE, ready=False)
        relay.wait_for_log("the row with id 1 is locked")
        assert select_ids(outbox) == [1]
    wait_for_ids(outbox, [])


def test_only_the_partition_of_a_row_is_locked_and_searched(empty_outbox):
    outbox = empty_outbox.create(f"""
        CREATE TABLE outbox (id bigint, {EVENT_COLUMNS}) PARTITION BY LIST (aggregate_id);
        CREATE TABLE used PARTITION OF outbox FOR VALUES IN ('k', 'updated', 'a"\\,b');
        CREATE TABLE unused PARTITION OF outbox DEFAULT;
        CREATE INDEX ON outbox (id)""")
    # The partition key is not part of the record, so a row may be found under another value.
    relay = outbox.start(*DELETE, "--key-column", "id")
    with outbox.db.connect(autocommit=False) as migration:
        migration.execute("LOCK unused")
        outbox.insert_event(1)
        outbox.wait_confirmed(outbox.insert_event(2, key='a"\\,b'))
    assert select_ids(outbox) == []
    outbox.db.run_sql("SELECT insert_event(3); UPDATE outbox SET aggregate_id = 'updated'")
    wait_for_ids(outbox, [])
    assert relay.stop() == 0


@pytest.mark.parametrize(
    "obstacle",
    [
        "CREATE TABLE obstacle (id bigint REFERENCES outbox)",
        """CREATE TABLE obstacle (id bigint);
        CREATE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF OLD.id NOT IN (SELECT id FROM obstacle) THEN RETURN OLD; END IF;
            RAISE WARNING 'deleting %', OLD;
            RAISE check_violation USING MESSAGE = OLD::text;
        END $$;
        CREATE TRIGGER reject BEFORE DELETE ON outbox FOR EACH ROW EXECUTE FUNCTION reject()""",
    ],
    ids=["foreign_key", "trigger"],
)
def test_a_rejected_row_is_named_and_keeps_no_other_row(outbox, obstacle):
    outbox.db.run_sql(f"""{obstacle};
        SELECT insert_event(n, 'order', 'secret') FROM generate_series(1, 500) n;
        INSERT INTO obstacle VALUES (77), (400)""")
    relay = outbox.start(*DELETE, ready=False)
    wait_for_ids(outbox, [77, 400])
    relay.wait_for_log("the row with id 77:")
    outbox.db.run_sql("DELETE FROM obstacle WHERE id = 77")
    wait_for_ids(outbox, [400])
    outbox.db.run_sql("DELETE FROM obstacle")
    outbox.wait_confirmed()
    assert select_ids(outbox) == []
    assert "secret" not in relay.log


def test_many_tables_are_created_separately_and_validated_together(empty_outbox, postgres):
    outbox = empty_outbox
    tables = [word for number in range(20) for word in ("--table", f"outbox_{number}")]
    outbox.call("init", "--create-table", *tables)
    transaction_count = outbox.db.query_value(
        "SELECT count(DISTINCT xmin::text) FROM pg_type WHERE typname ~ '^outbox_[0-9]+$'"
    )
    assert transaction_count == 20

    outbox.db.run_sql("ALTER TABLE outbox_13 DROP CONSTRAINT outbox_13_pkey")
    log_size = len(postgres.log)
    result = outbox.call("check", *DELETE, *tables, env={"PGOPTIONS": "-c log_statement=all"})
    assert '"outbox_13" starts with column' in result.log + result.output
    assert postgres.log[log_size:].count("EXPLAIN WITH batch") == 2
