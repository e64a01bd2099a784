"""`walpost init` and `walpost drop`."""

import pytest

from stack import wait_until
from stack.outbox import TABLE

INSERT_ROW = "INSERT INTO outbox VALUES (1, 'order', 'k', '{}')"
SELECT_SLOTS = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"


@pytest.fixture
def outbox_without_slot(empty_outbox):
    empty_outbox.db.run_sql(TABLE + "; CREATE TABLE unrelated (x text)")
    return empty_outbox


def test_init_is_idempotent_and_drop_reverts_it(empty_outbox):
    outbox = empty_outbox
    assert "--create-table" in outbox.call("init", code=78).log
    outbox.call("init", "--create-table")
    before = outbox.get_slot()
    outbox.call("init", "--create-table")
    assert outbox.get_slot() == before
    assert outbox.db.run_sql(SELECT_SLOTS) == [(outbox.name,)]
    outbox.call("drop")
    assert (
        outbox.db.run_sql(SELECT_SLOTS) == outbox.db.run_sql("SELECT 1 FROM pg_publication") == []
    )


def test_print_changes_nothing_and_its_sql_is_enough(outbox_without_slot):
    script = outbox_without_slot.call("init", "--print").output
    assert (
        outbox_without_slot.db.run_sql(SELECT_SLOTS)
        == outbox_without_slot.db.run_sql("SELECT 1 FROM pg_publication")
        == []
    )
    for statement in script.split("COMMIT;\n"):
        outbox_without_slot.db.run_sql(statement + "COMMIT")
    assert outbox_without_slot.call("init", "--print").output == "-- Nothing is missing.\n"


def test_a_table_with_rows_requires_existing_rows(outbox_without_slot):
    outbox_without_slot.db.run_sql(INSERT_ROW)
    assert "--existing-rows" in outbox_without_slot.call("init", code=78).log
    assert outbox_without_slot.db.run_sql("SELECT 1 FROM pg_publication") == []
    outbox_without_slot.call("init", "--existing-rows", "skip")
    assert outbox_without_slot.db.run_sql(SELECT_SLOTS) == [(outbox_without_slot.name,)]


def test_a_row_committed_during_slot_creation_is_detected(outbox_without_slot):
    with outbox_without_slot.db.connect(autocommit=False) as writer:
        writer.execute(INSERT_ROW)
        init = outbox_without_slot.spawn("init")
        init.wait_for_log(f"open transaction of process {writer.info.backend_pid}")
    assert init.wait() == 78
    assert "has rows" in init.log
    wait_until(lambda: not outbox_without_slot.db.run_sql(SELECT_SLOTS))


@pytest.mark.parametrize("rows", [None, "skip", "send"])
def test_an_init_interrupted_while_waiting_for_a_transaction_leaves_no_slot(
    outbox_without_slot, rows
):
    flags = ["--existing-rows", rows] if rows else []
    flags += ["--order-by", "id"] if rows == "send" else []
    with outbox_without_slot.db.connect(autocommit=False) as writer:
        writer.execute("INSERT INTO unrelated VALUES ('x')")
        relay = outbox_without_slot.spawn("run", "--init", *flags)
        relay.wait_for_log("open transaction")
        assert relay.stop() == 0
        wait_until(lambda: not outbox_without_slot.db.run_sql(SELECT_SLOTS))
    outbox_without_slot.call("init")
    assert outbox_without_slot.db.run_sql(SELECT_SLOTS) == [(outbox_without_slot.name,)]


def test_concurrent_inits_both_succeed(empty_outbox):
    inits = [empty_outbox.spawn("init", "--create-table") for _ in range(2)]
    assert [init.wait() for init in inits] == [0, 0]


def test_the_applications_delete_works_with_no_primary_key(empty_outbox):
    outbox = empty_outbox
    outbox.db.run_sql(TABLE.replace("PRIMARY KEY", ""))
    outbox.call("init")
    outbox.db.run_sql(f"{INSERT_ROW}; DELETE FROM outbox; TRUNCATE outbox")
    assert [record.id for record in outbox.drain("--init")] == ["1"]


def test_a_lost_slot_is_replaced_only_on_request(outbox_without_slot):
    outbox_without_slot.call("init")
    outbox_without_slot.db.run_sql(
        "SELECT pg_drop_replication_slot(%s)", [outbox_without_slot.name]
    )
    assert "--new-slot" in outbox_without_slot.call("run", "--init", code=66).log
    outbox_without_slot.call("init", env={"WALPOST_NEW_SLOT": "true"}, code=64)
    assert outbox_without_slot.db.run_sql(SELECT_SLOTS) == []
    outbox_without_slot.call("init", "--new-slot")
    assert outbox_without_slot.db.run_sql(SELECT_SLOTS) == [(outbox_without_slot.name,)]


def test_a_table_removed_from_the_publication_is_not_treated_as_new(outbox_without_slot):
    outbox_without_slot.call("init")
    outbox_without_slot.db.run_sql("CREATE TABLE second (LIKE outbox)")
    outbox_without_slot.env["WALPOST_TABLE"] = "outbox,second"
    outbox_without_slot.call("init")
    outbox_without_slot.db.run_sql(
        f"ALTER PUBLICATION {outbox_without_slot.name} DROP TABLE outbox"
    )
    assert "does not carry" in outbox_without_slot.call("init", code=66).log
    before = outbox_without_slot.get_slot().confirmed
    outbox_without_slot.call("init", "--new-slot")
    assert outbox_without_slot.get_slot().confirmed == before


def test_an_inactive_slot_of_another_plugin_requires_new_slot(outbox_without_slot):
    outbox_without_slot.db.run_sql(
        "SELECT pg_create_logical_replication_slot(%s, 'test_decoding')",
        [outbox_without_slot.name + "x"],
    )
    assert "--new-slot" in outbox_without_slot.call("init", code=78).log
    outbox_without_slot.call("init", "--new-slot")


def test_row_filters_are_compared_after_normalization(outbox_without_slot):
    if outbox_without_slot.db.server.version < 15:
        pytest.skip("row filters need Postgres 15")
    outbox_without_slot.call("init", "--row-filter", "aggregate_type in ('a','b') and id>0")
    outbox_without_slot.call(
        "init", "--row-filter", "(AGGREGATE_TYPE IN ('a', 'b')) AND id > 0 -- mine"
    )
    assert "row filter" in outbox_without_slot.call("init", "--row-filter", "id > 1", code=78).log
    assert "not given" in outbox_without_slot.call("init", code=78).log


def test_the_slot_is_a_failover_slot(new_postgres, new_outbox):
    outbox = new_outbox(new_postgres(at_least=17), create=False)
    outbox.call("init", "--create-table")
    assert outbox.db.run_sql("SELECT failover FROM pg_replication_slots") == [(True,)]


def test_drop_refuses_undelivered_events_and_keeps_a_user_created_publication(outbox):
    outbox.insert_event(1)
    assert "undelivered" in outbox.call("drop", code=78).log
    outbox.call("drop", "--force")
    assert outbox.db.run_sql(SELECT_SLOTS) == []
    assert outbox.db.query_value("SELECT pubname FROM pg_publication") == outbox.name
