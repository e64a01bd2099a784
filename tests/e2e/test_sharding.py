"""Several tables on one slot, and one table on several slots."""

import collections

import pytest

from stack import Writers, wait_until

HASH_EXPRESSIONS = {
    "text": "hashtext(coalesce(aggregate_id, ''))",
    "uuid": "coalesce(uuid_hash(aggregate_id), 0)",
    "bigint": "coalesce(hashint8(aggregate_id), 0)",
    "bytea": "coalesce(hashtext(encode(aggregate_id, 'hex')), 0)",
}


def build_shard_flags(outbox, count, key_type="text"):
    """Return the flags of each shard, as docs/outbox.md gives them."""
    return [
        (
            *("--slot", f"{outbox.name}_{shard}_of_{count}"),
            *("--row-filter", f"({HASH_EXPRESSIONS[key_type]} & 2147483647) % {count} = {shard}"),
        )
        for shard in range(count)
    ]


@pytest.fixture
def row_filter_outbox(postgres, new_postgres, new_outbox):
    """An outbox with nothing created, on a server that has row filters."""
    return new_outbox(None if postgres.version >= 15 else new_postgres(at_least=15), create=False)


def test_one_slot_serves_a_schema_for_each_tenant(empty_outbox):
    outbox, db = empty_outbox, empty_outbox.db
    tenants = ["a", "b", "c"]
    flags = [f"--table={tenant}.outbox" for tenant in tenants]
    flags += ["--topic", outbox.get_topic("{@schema}.{@table}")]
    db.run_sql("; ".join(f"CREATE SCHEMA {tenant}" for tenant in tenants))
    outbox.call("init", "--create-table", "--partition-by-day", *flags[:1], *flags[3:])
    outbox.call("init", "--create-table", *flags)

    def emit_events():
        """The tenants' ids are the same, and b has no events."""
        db.run_sql("""
            SELECT a.outbox_emit('order', 'k', NULL, '1', id),
                   c.outbox_emit('order', 'k', NULL, '3', id)
            FROM (SELECT gen_random_uuid() FROM generate_series(1, 50)) ids (id)""")

    def count_rows():
        return db.query_value("SELECT count(*) FROM (TABLE a.outbox UNION ALL TABLE c.outbox) rows")

    def count_records():
        return collections.Counter((record.topic, record.value) for record in outbox.read())

    def build_expected_counts(count):
        return {
            (outbox.get_topic("a.outbox"), b"1"): count,
            (outbox.get_topic("c.outbox"), b"3"): count,
        }

    emit_events()
    outbox.drain(*flags)
    assert (count_records(), count_rows()) == (build_expected_counts(50), 100)
    outbox.call("replay", *flags, "--after-publish", "delete")
    assert (count_records(), count_rows()) == (build_expected_counts(100), 0)

    emit_events()
    with db.connect(autocommit=False) as migration:
        migration.execute("LOCK a.outbox IN SHARE MODE")
        outbox.start(*flags, "--after-publish", "delete", ready=False)
        wait_until(lambda: count_rows() == 50, "the other tenant's rows to be deleted")
    wait_until(lambda: count_rows() == 0)
    assert count_records() == build_expected_counts(150)


@pytest.mark.parametrize(
    ("key_type", "key"),
    [
        ("text", "n::text"),
        ("uuid", "md5(n::text)::uuid"),
        ("bigint", "n - 50"),
        ("bytea", "int4send(n)"),
    ],
)
def test_every_event_is_in_exactly_one_shard(row_filter_outbox, key_type, key):
    outbox = row_filter_outbox
    outbox.db.run_sql(
        "CREATE TABLE outbox (id serial PRIMARY KEY, aggregate_type text,"
        f" aggregate_id {key_type}, payload jsonb)"
    )
    shard_flags = [
        (*flags, f"--header=shard='{number}'")
        for number, flags in enumerate(build_shard_flags(outbox, 3, key_type))
    ]
    for flags in shard_flags:
        outbox.call("init", *flags)
    outbox.db.run_sql(
        f"INSERT INTO outbox (aggregate_type, aggregate_id) SELECT 'order', {key}"
        " FROM (SELECT nullif(n % 100, 0) FROM generate_series(1, 300) n) keys (n)"
    )
    for flags in shard_flags:
        outbox.call("run", "--until-caught-up", *flags)
    streamed = outbox.read()
    assert sorted(int(record.id) for record in streamed) == list(range(1, 301))
    key_shards = {(record.key, record.get_header("shard")) for record in streamed}
    assert len(key_shards) == 100
    assert len({shard for _, shard in key_shards}) == 3

    outbox.call("replay", *shard_flags[1], "--after-publish", "delete")
    counts = collections.Counter(record.id for record in outbox.read())
    shard_ids = {record.id for record in streamed if record.get_header("shard") == b"1"}
    assert {event for event, count in counts.items() if count == 2} == shard_ids
    assert outbox.db.query_value("SELECT count(*) FROM outbox") == 300 - len(shard_ids)


def test_run_rejects_the_publication_of_another_shard(row_filter_outbox):
    outbox = row_filter_outbox.create()
    first, second = build_shard_flags(outbox, 2)
    outbox.call("init", *first)
    for mismatched_flags in ([*first[:2], *second[2:]], first[:2]):
        result = outbox.call("run", *mismatched_flags, code=None)
        assert result.exit_code in (66, 78)
        assert "filter" in result.log


def test_resharding_loses_no_event_and_keeps_the_order(row_filter_outbox):
    outbox = row_filter_outbox.create()
    old, new = build_shard_flags(outbox, 2), build_shard_flags(outbox, 3)
    for flags in old:
        outbox.call("init", *flags)
    with Writers(outbox.db.get_conninfo()) as writers:
        relays = [outbox.start(*flags) for flags in old]
        writers.wait_commits(30)
        for flags in new:
            outbox.call("init", "--existing-rows", "skip", *flags)
        relays[0].kill()
        assert relays[1].stop() == 0
        for flags in old:
            outbox.call("run", "--until-caught-up", *flags)
            outbox.call("drop", "--force", *flags)
        for flags in new:
            outbox.start(*flags)
        writers.wait_commits(30)
    outbox.wait_complete()
