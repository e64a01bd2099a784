"""The catalog baseline in the publication's comment: what is a gap, what is not, and recovery.

tests/migrations combines the single-session statements at random. These tests check the messages,
and the cases that need a second session, another role or another server.
"""

import re
import string
from pathlib import Path

import pytest

from stack import ROOT, Database, Postgres, Unavailable, find_postgres_bin, wait_until

STORED_COMMENT = Path(__file__).parent / "stored" / "publication-comment-0.1.0.txt"
PUBLICATION_OPTIONS = "WITH (publish = 'insert', publish_via_partition_root = true)"
CREATE_LIKE_OLD = "CREATE TABLE outbox (LIKE old INCLUDING ALL)"

running_or_stopped = pytest.mark.parametrize(
    "is_running", [True, False], ids=["running", "stopped"]
)


def get_insert_sql(number, table="outbox"):
    columns = "aggregate_type, aggregate_id, event_type, payload"
    return f"INSERT INTO {table} ({columns}) VALUES ('order', 'k', 'Placed', '{number}')"


def insert_event(outbox, number, table="outbox"):
    """Return an LSN at or after the commit."""
    outbox.db.run_sql(get_insert_sql(number, table))
    return outbox.db.get_lsn()


def execute_sql(outbox, sql):
    """Run the statements in one transaction, with {publication} and {insert} replaced."""
    outbox.db.run_sql(sql.format(publication=outbox.name, insert=get_insert_sql(2)))


def read_payloads(outbox):
    return [int(record.value) for record in outbox.read()]


def drain_payloads(outbox, *flags):
    return [int(record.value) for record in outbox.drain(*flags)]


def get_comment(outbox):
    query = "SELECT obj_description(oid, 'pg_publication') FROM pg_publication"
    return outbox.db.query_value(query) or ""


def assert_gap(process, subject):
    assert process.wait() == 66
    text = process.log
    assert "events may be missing" in text
    assert subject in text
    assert re.search(r"since .*\d{4}-\d\d-\d\d", text)
    assert "walpost init --accept-gap" in text


def assert_gap_until_accepted(outbox, subject):
    assert_gap(outbox.spawn("run"), subject)
    outbox.call("init", "--accept-gap")
    insert_event(outbox, 100)
    assert drain_payloads(outbox)[-1] == 100


def create_publication_and_slot(outbox, target="TABLE outbox"):
    execute_sql(outbox, f"CREATE PUBLICATION {{publication}} FOR {target} {PUBLICATION_OPTIONS}")
    outbox.create_slot()


@pytest.fixture
def new_outbox_on_version(postgres, new_postgres, new_outbox):
    """The factory returns an outbox with nothing created, on Postgres `version` or newer."""

    def create_outbox(version):
        server = None if postgres.version >= version else new_postgres(at_least=version)
        return new_outbox(server, create=False)

    return create_outbox


@pytest.fixture
def initialized(empty_outbox):
    empty_outbox.call("init", "--create-table")
    return empty_outbox


@pytest.fixture
def partitioned(empty_outbox):
    empty_outbox.call("init", "--create-table", "--partition-by-day")
    return empty_outbox


def create_table_only(outbox):
    outbox.db.run_sql((Path(__file__).parents[2] / "sql" / "outbox.sql").read_text())
    return outbox


@pytest.fixture
def unpublished(empty_outbox):
    """The table of `init --create-table`, with no publication and no slot."""
    return create_table_only(empty_outbox)


def create_current_partition(outbox):
    """Every later insert of the test goes to this partition, even after midnight."""
    outbox.db.run_sql("ALTER TABLE outbox ALTER created_at SET DEFAULT '2100-01-01'")
    bounds = "FROM ('2099-01-01') TO ('2101-01-01')"
    outbox.db.run_sql(f"CREATE TABLE current_partition PARTITION OF outbox FOR VALUES {bounds}")
    return "current_partition"


# Changes that are reverted before walpost can see them

DROP_MEMBERSHIP = "ALTER PUBLICATION {publication} DROP TABLE outbox"
ADD_MEMBERSHIP = "ALTER PUBLICATION {publication} ADD TABLE outbox"
LOSE_ONE_EVENT = f"{DROP_MEMBERSHIP}; {{insert}}; {ADD_MEMBERSHIP}"

REVERTED_CHANGES = {
    "membership and grant": (
        f"{DROP_MEMBERSHIP}; {{insert}}; GRANT SELECT ON outbox TO PUBLIC; {ADD_MEMBERSHIP}",
        "public.outbox",
    ),
    "inserts off": (
        "ALTER PUBLICATION {publication} SET (publish = 'truncate'); {insert};"
        " ALTER PUBLICATION {publication} SET (publish = 'insert, truncate')",
        "publication",
    ),
    "child": (
        "CREATE TABLE child (seq bigint DEFAULT 0) INHERITS (outbox);"
        f" {get_insert_sql(2, 'child')}; DROP TABLE child",
        "public.outbox",
    ),
    "replacement published after an insert": (
        f"ALTER TABLE outbox RENAME TO old; {CREATE_LIKE_OLD}; {{insert}};"
        " ALTER PUBLICATION {publication} SET TABLE outbox",
        "public.outbox",
    ),
}


@running_or_stopped
@pytest.mark.parametrize("change", REVERTED_CHANGES)
def test_a_reverted_change_is_a_gap_until_accepted(initialized, change, is_running):
    outbox, (sql, subject) = initialized, REVERTED_CHANGES[change]
    relay = outbox.start() if is_running else None
    execute_sql(outbox, sql)
    lsn = insert_event(outbox, 3)
    if relay:
        assert_gap(relay, subject)
    assert outbox.get_slot().confirmed < lsn
    assert_gap_until_accepted(outbox, subject)
    assert set(read_payloads(outbox)) == {3, 100}


def test_every_command_reports_a_gap_and_none_erases_it(initialized):
    execute_sql(initialized, LOSE_ONE_EVENT)
    for command in (["check"], ["init"], ["init", "--create-table"], ["run", "--init"], ["run"]):
        assert_gap(initialized.spawn(*command), "public.outbox")


@pytest.mark.parametrize(
    "change",
    ["OWNER TO pg_monitor", "RENAME TO renamed; ALTER PUBLICATION renamed RENAME TO {publication}"],
    ids=["owner", "name"],
)
def test_any_rewrite_of_the_publication_row_is_a_gap(initialized, change):
    execute_sql(initialized, f"ALTER PUBLICATION {{publication}} {change}")
    assert_gap_until_accepted(initialized, initialized.name)


@pytest.mark.parametrize(
    "change",
    [
        "ALTER PUBLICATION {publication} DROP TABLES IN SCHEMA public; {insert};"
        " ALTER PUBLICATION {publication} ADD TABLES IN SCHEMA public",
        f"CREATE SCHEMA other; ALTER TABLE outbox SET SCHEMA other;"
        f" {get_insert_sql(2, 'other.outbox')}; ALTER TABLE other.outbox SET SCHEMA public",
    ],
    ids=["schema removed", "table moved"],
)
def test_a_table_that_left_a_schema_publication_is_a_gap(new_outbox_on_version, change):
    outbox = create_table_only(new_outbox_on_version(15))
    create_publication_and_slot(outbox, "TABLES IN SCHEMA public")
    outbox.drain()
    execute_sql(outbox, change)
    assert_gap_until_accepted(outbox, "public.outbox")


def test_a_reverted_row_filter_is_a_gap(new_outbox_on_version):
    outbox = new_outbox_on_version(15)
    outbox.call("init", "--create-table")
    set_table = "ALTER PUBLICATION {publication} SET TABLE outbox"
    execute_sql(outbox, f"{set_table} WHERE (seq < 0); {{insert}}; {set_table}")
    assert_gap_until_accepted(outbox, "public.outbox")


@pytest.mark.parametrize("owner", ["postgres", "{publication}"], ids=["built-in", "other"])
def test_a_change_of_owner_does_not_hide_a_late_membership(initialized, owner):
    execute_sql(initialized, "CREATE ROLE {publication}")
    execute_sql(
        initialized,
        f"ALTER TABLE outbox RENAME TO old; {CREATE_LIKE_OLD}; DROP TABLE old;"
        " ALTER TABLE outbox OWNER TO pg_monitor; {insert}",
    )
    execute_sql(initialized, f"ALTER TABLE outbox OWNER TO {owner}; {ADD_MEMBERSHIP}")
    assert_gap_until_accepted(initialized, "public.outbox")


@pytest.mark.parametrize("change", ["child", "membership and grant"])
def test_a_gap_is_reported_for_a_replaced_outbox_that_still_exists(initialized, change):
    execute_sql(initialized, REVERTED_CHANGES[change][0])
    execute_sql(
        initialized, f"ALTER TABLE outbox RENAME TO old; {CREATE_LIKE_OLD}; {ADD_MEMBERSHIP}"
    )
    assert_gap(initialized.spawn("run"), "public.outbox")


def test_a_rolled_back_removal_does_not_hide_an_insert_before_the_table_was_published(initialized):
    execute_sql(
        initialized,
        f"BEGIN; ALTER TABLE outbox RENAME TO old; {CREATE_LIKE_OLD}; {{insert}};"
        " ALTER PUBLICATION {publication} SET TABLE outbox; SAVEPOINT attempt;"
        " ALTER PUBLICATION {publication} DROP TABLE outbox; ROLLBACK TO attempt; COMMIT",
    )
    assert_gap(initialized.spawn("run"), "public.outbox")


def test_a_reported_gap_survives_the_replacement_of_its_table(initialized):
    execute_sql(initialized, LOSE_ONE_EVENT)
    assert_gap(initialized.spawn("run"), "public.outbox")
    execute_sql(
        initialized,
        f"ALTER TABLE outbox RENAME TO old; {CREATE_LIKE_OLD}; DROP TABLE old; {ADD_MEMBERSHIP}",
    )
    assert_gap_until_accepted(initialized, "public.outbox")


# Gaps that leave no trace once their cause is gone


def test_a_child_that_receives_the_inserts_is_a_gap_even_after_it_is_dropped(initialized):
    relay = initialized.start()
    initialized.db.run_sql(f"""
        CREATE TABLE child () INHERITS (outbox);
        CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN INSERT INTO child VALUES (NEW.*); RETURN NULL; END $$;
        CREATE TRIGGER route BEFORE INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION route();
        {get_insert_sql(1)}""")
    assert_gap(relay, "public.child")
    assert "public.child" in initialized.call("init", "--accept-gap", code=None).log
    assert initialized.relays[-1].exit_code in (66, 78)
    initialized.db.run_sql("DROP FUNCTION route CASCADE; DROP TABLE child")
    initialized.db.run_sql("ANALYZE outbox")
    assert_gap_until_accepted(initialized, "public.child")


def test_an_unlogged_partition_is_a_gap_even_after_it_is_logged(partitioned):
    partition = create_current_partition(partitioned)
    relay = partitioned.start()
    execute_sql(partitioned, f"ALTER TABLE {partition} SET UNLOGGED; {{insert}}")
    assert_gap(relay, partition)
    execute_sql(partitioned, f"ALTER TABLE {partition} SET LOGGED")
    assert_gap_until_accepted(partitioned, partition)


def test_a_foreign_partition_is_a_gap(empty_outbox):
    outbox = empty_outbox
    outbox.db.run_sql("""
        CREATE TABLE outbox (id serial, aggregate_type text, aggregate_id text, event_type text,
            payload jsonb) PARTITION BY LIST (aggregate_type);
        CREATE TABLE local_partition PARTITION OF outbox DEFAULT;
        CREATE FOREIGN DATA WRAPPER without_handler;
        CREATE SERVER remote FOREIGN DATA WRAPPER without_handler""")
    outbox.call("init")
    outbox.db.run_sql(
        "CREATE FOREIGN TABLE remote PARTITION OF outbox FOR VALUES IN ('') SERVER remote"
    )
    assert_gap(outbox.spawn("run"), "public.remote")
    outbox.db.run_sql("DROP FOREIGN TABLE remote")
    assert_gap_until_accepted(outbox, "public.remote")


def test_an_insert_into_a_partition_with_a_pending_detach_is_a_gap(partitioned):
    outbox, db = partitioned, partitioned.db
    db.run_sql("DROP TABLE outbox_default")
    partition = create_current_partition(outbox)
    relay = outbox.start()
    with db.connect() as writer, db.connect() as migration:
        writer.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {get_insert_sql(1)}")
        detach = f"ALTER TABLE outbox DETACH PARTITION {partition} CONCURRENTLY"
        migration.pgconn.send_query(detach.encode())
        wait_until(
            lambda: db.run_sql("SELECT 1 FROM pg_inherits WHERE inhdetachpending"), "the detach"
        )
        writer.execute(get_insert_sql(2))
        assert_gap(relay, partition)
        writer.execute("COMMIT")
        while migration.pgconn.get_result():
            pass
    db.run_sql("CREATE TABLE outbox_default PARTITION OF outbox DEFAULT")
    assert_gap_until_accepted(outbox, partition)


# init --accept-gap


def test_accept_gap_is_refused_while_the_table_is_unpublished(initialized):
    execute_sql(initialized, DROP_MEMBERSHIP)
    assert "public.outbox" in initialized.call("init", "--accept-gap", code=66).log
    assert initialized.db.run_sql("SELECT 1 FROM pg_publication_rel") == []
    execute_sql(initialized, ADD_MEMBERSHIP)
    assert_gap_until_accepted(initialized, "public.outbox")


def test_accept_gap_waits_for_an_open_transaction_and_sends_its_rows(initialized):
    outbox = initialized
    execute_sql(outbox, f"{DROP_MEMBERSHIP}; {{insert}}")
    with outbox.db.connect(autocommit=False) as writer:
        writer.execute(get_insert_sql(3))
        execute_sql(outbox, ADD_MEMBERSHIP)
        init = outbox.spawn("init", "--accept-gap", "--existing-rows", "send")
        init.wait_for_log("open transaction")
    assert init.wait() == 0
    assert drain_payloads(outbox) == [2, 3]


# Harmless statements

HARMLESS_STATEMENTS = [
    "ALTER TABLE outbox ADD extra int DEFAULT random() * 10",
    "ALTER TABLE outbox ALTER extra TYPE bigint",
    "ALTER TABLE outbox DROP extra",
    "CREATE INDEX ON outbox (seq)",
    "GRANT ALL ON outbox TO PUBLIC",
    "REVOKE ALL ON outbox FROM PUBLIC",
    "ALTER TABLE outbox OWNER TO pg_monitor",
    "TRUNCATE outbox",
    "VACUUM (FULL, ANALYZE) outbox",
    "VACUUM (FULL, FREEZE) pg_publication, pg_publication_rel, pg_class, pg_depend, pg_description",
    "CLUSTER pg_publication USING pg_publication_oid_index",
]
ROTATION_STATEMENTS = [
    "SELECT outbox_rotate(keep => '0', days_ahead => 9)",
    "CREATE TABLE past (LIKE outbox)",
    "ALTER TABLE outbox ATTACH PARTITION past FOR VALUES FROM ('2001-01-01') TO ('2001-01-02')",
    "ALTER TABLE outbox DETACH PARTITION outbox_default",
    "ALTER TABLE outbox DETACH PARTITION past CONCURRENTLY",
]


@running_or_stopped
@pytest.mark.parametrize("table", ["initialized", "partitioned"])
def test_harmless_statements_report_nothing(request, table, is_running):
    outbox = request.getfixturevalue(table)
    statements = HARMLESS_STATEMENTS + (ROTATION_STATEMENTS if table == "partitioned" else [])
    relay = outbox.start() if is_running else None
    for number, statement in enumerate(statements):
        outbox.db.run_sql(statement)
        lsn = insert_event(outbox, number)
        if relay:
            relay.wait_for(lambda lsn=lsn: outbox.get_slot().confirmed >= lsn, statement)
    if relay:
        assert relay.stop() == 0
    assert drain_payloads(outbox) == list(range(len(statements)))


@running_or_stopped
@pytest.mark.parametrize("target", ["TABLE outbox", "ALL TABLES"])
def test_replacing_the_outbox_in_one_transaction_is_harmless(unpublished, target, is_running):
    outbox = unpublished
    create_publication_and_slot(outbox, target)
    outbox.drain()
    relay = outbox.start() if is_running else None
    insert_event(outbox, 1)
    publish = f"{ADD_MEMBERSHIP}; ALTER PUBLICATION {{publication}} DROP TABLE old;"
    publish = "" if target == "ALL TABLES" else publish
    execute_sql(
        outbox, f"ALTER TABLE outbox RENAME TO old; {CREATE_LIKE_OLD}; {publish} {{insert}}"
    )
    outbox.db.run_sql("GRANT SELECT ON outbox TO PUBLIC")
    lsn = insert_event(outbox, 3)
    if relay:
        relay.wait_for(lambda: outbox.get_slot().confirmed >= lsn, "the events to be confirmed")
        assert relay.stop() == 0
    assert drain_payloads(outbox) == [1, 2, 3]


def test_converting_the_outbox_to_a_partition_of_its_replacement_is_harmless(initialized):
    initialized.db.run_sql(
        "CREATE TABLE next (LIKE outbox INCLUDING DEFAULTS) PARTITION BY RANGE (created_at);"
        " ALTER TABLE next ALTER seq SET DEFAULT 0; ALTER TABLE outbox ALTER seq DROP IDENTITY;"
        " ALTER TABLE outbox ALTER seq SET DEFAULT 0"
    )
    insert_event(initialized, 1)
    execute_sql(
        initialized,
        "ALTER TABLE outbox RENAME TO old; ALTER TABLE next RENAME TO outbox;"
        " ALTER TABLE outbox ATTACH PARTITION old DEFAULT;"
        " ALTER PUBLICATION {publication} SET TABLE outbox; {insert}",
    )
    assert drain_payloads(initialized) == [1, 2]


# The comment


def test_only_run_stores_a_first_baseline_and_drop_removes_it(unpublished):
    outbox, user_text = unpublished, "Ask the 'platform' team.\nCosts $1 \\ day"
    create_publication_and_slot(outbox)
    outbox.db.run_sql(f"COMMENT ON PUBLICATION {outbox.name} IS $text${user_text}$text$")
    outbox.call("check")
    outbox.call("tail", "--until-caught-up")
    assert get_comment(outbox) == user_text
    outbox.drain()
    assert get_comment(outbox).startswith(f"{user_text}\n")
    execute_sql(outbox, LOSE_ONE_EVENT)
    assert_gap(outbox.spawn("run"), "public.outbox")
    outbox.call("drop", "--force")
    assert get_comment(outbox).rstrip("\n") == user_text


def test_a_running_relay_restores_a_baseline_that_was_overwritten(initialized):
    relay = initialized.start()
    execute_sql(initialized, "COMMENT ON PUBLICATION {publication} IS 'overwritten'")
    initialized.wait_confirmed(insert_event(initialized, 1))
    assert relay.stop() == 0
    assert get_comment(initialized).startswith("overwritten\n")
    execute_sql(initialized, LOSE_ONE_EVENT)
    assert_gap(initialized.spawn("run"), "public.outbox")


@pytest.mark.parametrize(
    "erase",
    [
        "COMMENT ON PUBLICATION {publication} IS NULL",
        "DROP PUBLICATION {publication}; CREATE PUBLICATION {publication} FOR TABLE outbox",
    ],
    ids=["comment removed", "publication recreated"],
)
def test_a_running_relay_stores_a_gap_that_was_made_with_the_baseline_erased(initialized, erase):
    relay = initialized.start()
    execute_sql(initialized, f"{LOSE_ONE_EVENT}; {erase}")
    assert_gap(relay, initialized.name)
    assert_gap_until_accepted(initialized, initialized.name)


def test_two_slots_on_one_publication_accept_a_gap_separately(unpublished):
    outbox = unpublished
    create_publication_and_slot(outbox)
    outbox.db.run_sql(
        "SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [outbox.name + "_2"]
    )
    second_slot = ("--slot", outbox.name + "_2", "--publication", outbox.name)
    outbox.drain()
    outbox.drain(*second_slot)
    execute_sql(outbox, LOSE_ONE_EVENT)
    assert_gap_until_accepted(outbox, "public.outbox")
    assert_gap(outbox.spawn("run", *second_slot), "public.outbox")


def test_the_sql_of_init_print_stores_the_baseline(unpublished):
    for statements in unpublished.call("init", "--print").output.split("COMMIT;\n"):
        unpublished.db.run_sql(statements + "COMMIT")
    execute_sql(unpublished, LOSE_ONE_EVENT)
    assert_gap(unpublished.spawn("run"), "public.outbox")


def test_a_publication_of_0_1_0_needs_no_manual_step(unpublished):
    outbox = unpublished
    outbox.name = outbox.env["WALPOST_SLOT"] = "stored"
    outbox.db.run_sql("CREATE SCHEMA acme; CREATE TABLE acme.outbox (LIKE outbox INCLUDING ALL)")
    create_publication_and_slot(outbox, "TABLE outbox, acme.outbox")
    outbox.db.run_sql(f"COMMENT ON PUBLICATION stored IS '{STORED_COMMENT.read_text()}'")
    insert_event(outbox, 1, "acme.outbox")
    outbox.db.run_sql("DROP SCHEMA acme CASCADE")
    insert_event(outbox, 3)
    assert drain_payloads(outbox, "--init") == [1, 3]
    execute_sql(outbox, LOSE_ONE_EVENT)
    assert_gap(outbox.spawn("run"), "public.outbox")
    outbox.call("drop", "--force")
    assert outbox.db.run_sql("SELECT 1 FROM pg_publication") == []


# A role that does not own the publication


def create_non_owner_role(outbox):
    """Return flags for a role with only the privileges that docs/security.md lists for `run`."""
    outbox.db.run_sql(f"CREATE ROLE {outbox.name} LOGIN REPLICATION")
    return "--postgres", outbox.db.get_conninfo(user=outbox.name)


def test_a_non_owner_compares_with_the_stored_baseline(initialized):
    flags = create_non_owner_role(initialized)
    relay = initialized.start(*flags)
    execute_sql(initialized, LOSE_ONE_EVENT)
    assert_gap(relay, "public.outbox")
    assert_gap(initialized.spawn("run", *flags), "public.outbox")
    assert "--print" in initialized.call("init", "--accept-gap", *flags, code=78).log
    initialized.db.run_sql(initialized.call("init", "--accept-gap", "--print", *flags).output)
    insert_event(initialized, 3)
    assert drain_payloads(initialized, *flags) == [3]


def test_a_non_owner_with_no_stored_baseline_and_no_checkpoint_halts(unpublished):
    outbox = unpublished
    create_publication_and_slot(outbox)
    outbox.kafka.create_topics(uncompacted := f"{outbox.name}-uncompacted", partitions=1)
    relay = outbox.start(*create_non_owner_role(outbox), "--checkpoint-topic", uncompacted)
    relay.wait_for_log("that the publication was changed")
    outbox.wait_confirmed(insert_event(outbox, 1))
    execute_sql(outbox, LOSE_ONE_EVENT)
    lsn = outbox.db.get_lsn()
    relay.wait_state("halted").wait_reason("events may be missing")
    assert relay.stop() == 66
    assert outbox.get_slot().confirmed < lsn
    assert get_comment(outbox) == ""


# Tables that were dropped, renamed or left out of --table


@pytest.fixture
def two_tenants(empty_outbox):
    empty_outbox.db.run_sql("CREATE SCHEMA acme")
    empty_outbox.call("init", "--create-table", "--table", "outbox,acme.outbox")
    insert_event(empty_outbox, 1, "acme.outbox")
    insert_event(empty_outbox, 2)
    return empty_outbox


@pytest.mark.parametrize(
    "removal",
    ["DROP SCHEMA acme CASCADE", "ALTER PUBLICATION {publication} DROP TABLE acme.outbox"],
    ids=["dropped", "unpublished"],
)
def test_pending_events_of_a_removed_tenant_are_sent(two_tenants, removal):
    execute_sql(two_tenants, removal)
    assert drain_payloads(two_tenants) == [1, 2]


@pytest.mark.parametrize("run_count", [1, 3], ids=["retired", "pruned"])
def test_init_adds_a_new_table_with_the_name_of_a_retired_one(two_tenants, run_count):
    both_tables = ("--table", "outbox,acme.outbox")
    two_tenants.db.run_sql("DROP SCHEMA acme CASCADE")
    for _ in range(run_count):
        two_tenants.db.run_sql("SELECT pg_logical_emit_message(true, 'unrelated', '')")
        assert drain_payloads(two_tenants) == [1, 2]
    assert ("retired_lsn" in get_comment(two_tenants)) == (run_count == 1)
    two_tenants.db.run_sql("CREATE SCHEMA acme")
    two_tenants.call("init", "--create-table", *both_tables)
    insert_event(two_tenants, 3, "acme.outbox")
    assert drain_payloads(two_tenants, *both_tables) == [1, 2, 3]


def test_init_does_not_add_a_replacement_of_a_table_that_was_not_retired(two_tenants):
    two_tenants.db.run_sql("DROP TABLE acme.outbox; CREATE TABLE acme.outbox (LIKE outbox)")
    log = two_tenants.call("init", "--table", "outbox,acme.outbox", code=66).log
    assert "does not carry table acme.outbox" in log


def test_adding_a_table_does_not_replace_an_unreadable_baseline(two_tenants):
    comment = re.sub(r'"version": ?1', '"version": 2', get_comment(two_tenants))
    two_tenants.db.run_sql(f"COMMENT ON PUBLICATION {two_tenants.name} IS $text${comment}$text$")
    flags = ("--create-table", "--table", "outbox,acme.outbox,added")
    assert "later release" in two_tenants.call("init", *flags, code=66).log
    assert get_comment(two_tenants) == comment


def test_a_listed_table_that_was_dropped_is_drained_before_the_error(two_tenants):
    two_tenants.db.run_sql("DROP SCHEMA acme CASCADE")
    log = two_tenants.call("run", "--table", "outbox,acme.outbox", code=78).log
    assert "acme.outbox" in log
    assert "Did you mean" not in log
    assert read_payloads(two_tenants) == [1, 2]


def test_a_published_table_missing_from_the_table_flag_is_rejected(two_tenants):
    assert "acme.outbox" in two_tenants.call("run", code=78).log
    assert drain_payloads(two_tenants, "--table", "outbox,acme.outbox") == [1, 2]


@running_or_stopped
def test_a_renamed_outbox_needs_only_the_new_name(initialized, is_running):
    relay = initialized.start() if is_running else None
    execute_sql(initialized, "{insert}; ALTER TABLE outbox RENAME TO events")
    relay = relay or initialized.spawn("run")
    assert relay.wait() == 78
    assert re.search(r"--table '?public\.events", relay.log)
    assert read_payloads(initialized) == [2]
    insert_event(initialized, 3, "events")
    assert drain_payloads(initialized, "--table", "events") == [2, 3]


@pytest.mark.parametrize(
    "change",
    [DROP_MEMBERSHIP, "ALTER TABLE current_partition SET UNLOGGED"],
    ids=["unpublished", "unlogged"],
)
def test_a_renamed_outbox_is_still_validated(partitioned, change):
    create_current_partition(partitioned)
    execute_sql(partitioned, f"{change}; {{insert}}; ALTER TABLE outbox RENAME TO events")
    lsn = partitioned.db.get_lsn()
    assert_gap(partitioned.spawn("run"), "public.")
    assert partitioned.get_slot().confirmed < lsn


def test_an_all_tables_publication_sends_only_recorded_tables(unpublished):
    outbox = unpublished
    create_publication_and_slot(outbox, "ALL TABLES")
    outbox.db.run_sql("CREATE TABLE tenant (LIKE outbox INCLUDING ALL)")
    outbox.drain("--table", "outbox,tenant")
    outbox.db.run_sql("CREATE TABLE other (LIKE outbox INCLUDING ALL)")
    for number, table in enumerate(["tenant", "other", "outbox"]):
        insert_event(outbox, number, table)
    outbox.db.run_sql("DROP TABLE tenant, other")
    assert drain_payloads(outbox) == [0, 2]


@pytest.mark.parametrize(
    ("change", "column"),
    [
        ("RENAME aggregate_id TO entity_id", "aggregate_id"),
        ("RENAME event_type TO kind", "event_type"),
        ("DROP event_type", "event_type"),
    ],
)
def test_a_column_change_stops_the_relay_and_makes_no_dead_letter(initialized, change, column):
    outbox, dead_letter_topic = initialized, f"{initialized.name}-dead-letters"
    relay = outbox.start("--dead-letter-topic", dead_letter_topic)
    insert_after_change = "INSERT INTO outbox (aggregate_type, payload) VALUES ('order', '3')"
    execute_sql(outbox, f"{{insert}}; COMMIT; ALTER TABLE outbox {change}; {insert_after_change}")
    lsn = outbox.db.get_lsn()
    assert relay.wait() == 78
    assert column in relay.log
    assert [(record.value, record.get_header("type")) for record in outbox.read()] == [
        (b"2", b"Placed")
    ]
    assert outbox.kafka.read(dead_letter_topic) == []
    assert outbox.get_slot().confirmed < lsn


# init


@pytest.mark.parametrize("mode", ["send", "unset", "interrupted"])
def test_adding_a_table_waits_for_its_open_writers(initialized, mode):
    outbox = initialized
    outbox.db.run_sql("CREATE TABLE second (LIKE outbox INCLUDING ALL)")
    outbox.env["WALPOST_TABLE"] = "outbox,second"
    send_rows = ("--existing-rows", "send")
    with outbox.db.connect(autocommit=False) as writer:
        writer.execute(get_insert_sql(1, "second"))
        init = outbox.spawn("init", *(() if mode == "unset" else send_rows))
        init.wait_for_log("open transaction")
        if mode == "interrupted":
            assert init.stop() != 0
    if mode == "send":
        assert init.wait() == 0
    else:
        if mode == "unset":
            assert init.wait() == 78
            assert "has rows" in init.log
        assert "init has not finished" in outbox.call("run", "--until-caught-up").log
        outbox.call("init", *send_rows)
    assert drain_payloads(outbox) == [1]


def test_a_row_filter_that_drops_null_keys_is_refused(new_outbox_on_version):
    outbox = new_outbox_on_version(15)
    row_filter = "(hashtext(aggregate_id) & 2147483647) % 2 = 0"
    flags = ("--row-filter", row_filter)
    assert "NULL" in outbox.call("init", "--create-table", *flags, code=78).log
    assert outbox.db.run_sql("SELECT 1 FROM pg_publication") == []
    create_table_only(outbox)
    assert "coalesce" in outbox.call("init", *flags, code=78).log
    create_publication_and_slot(outbox, f"TABLE outbox WHERE ({row_filter})")
    assert "NULL" in outbox.call("check", *flags, code=78).log
    assert "NULL" in outbox.call("run", *flags, code=78).log
    outbox.db.run_sql("ALTER TABLE outbox ALTER aggregate_id SET NOT NULL")
    outbox.call("run", "--until-caught-up", *flags)


def test_run_needs_the_message_prefix_that_init_recorded(empty_outbox):
    empty_outbox.call("init", "--create-table", "--messages", "outbox")
    empty_outbox.db.run_sql("SELECT outbox_emit_message('order', 'k', 'Placed', '1')")
    assert "--messages" in empty_outbox.call("run", code=78).log
    assert drain_payloads(empty_outbox, "--messages", "outbox") == [1]


def test_pg_upgrade_starts_a_new_baseline(enter_context, new_outbox):
    options = {"hba": ["local all all trust"], "initdb": ["--data-checksums"]}
    try:
        old_server, new_server = (
            enter_context(Postgres(bin_dir=find_postgres_bin(version), **options))
            for version in (17, 18)
        )
    except Unavailable as reason:
        pytest.skip(f"needs Postgres 17 and 18: {reason}")
    outbox = new_outbox(old_server, create=False)
    outbox.call("init", "--create-table")
    insert_event(outbox, 1)
    outbox.drain()
    old_server.stop()
    new_server.stop()
    # pg_upgrade writes its sockets and scripts to the working directory.
    upgrade = [new_server.bin_dir / "pg_upgrade", "--username", "postgres", "--no-sync"]
    upgrade += ["-b", old_server.bin_dir, "-d", old_server.data, "-D", new_server.data]
    upgrade += ["-p", old_server.port, "-P", new_server.port]
    new_server.run_tool("/usr/bin/env", f"--chdir={new_server.dir}", *upgrade)
    new_server.start()

    outbox.db = Database(new_server, outbox.db.name)
    outbox.env["WALPOST_POSTGRES"] = outbox.db.get_conninfo()
    insert_event(outbox, 3)
    assert drain_payloads(outbox) == [1, 3]
    execute_sql(outbox, LOSE_ONE_EVENT)
    assert_gap(outbox.spawn("run"), "public.outbox")


@pytest.mark.parametrize("change", ["DROP TABLE outbox", "ALTER TABLE outbox RENAME TO old"])
def test_the_baseline_takes_table_names_from_its_snapshot(outbox, change):
    """With a later name recorded, the table's replacement would be accepted as a new outbox."""
    oid = outbox.db.query_value("SELECT 'outbox'::regclass::oid")
    query = string.Template((ROOT / "src/postgres/queries/baseline.sql").read_text()).substitute(
        publication=f"'{outbox.name}'",
        table_oids=f"'{{{oid}}}'::oid[]",
        schema_members="(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid)",
    )
    with outbox.db.connect() as connection:
        connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM pg_class")
        outbox.db.run_sql(change)
        (baseline,) = connection.execute(query).fetchone()
    assert baseline["tables"][str(oid)]["name"] == "public.outbox"
