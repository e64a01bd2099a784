-- Deletes or marks a batch of delivered rows, and returns the ids that it did not process.
-- The arguments call the table `t` and the batch `b`. It runs under the role's search_path, so
-- every function, operator and type is schema-qualified.
-- Only the distinct ids are joined to the table. A row is matched to its id's events by a hashed
-- subquery, so that rows which share an id cost no more than others.
WITH batch AS (
    SELECT id::${id_type} AS id, partition_key::${partition_key_type} AS partition_key, ordinal
    FROM ROWS FROM (
        pg_catalog.unnest(${ids}::pg_catalog.text[]),
        pg_catalog.unnest(${partition_keys}::pg_catalog.text[]))
    WITH ORDINALITY AS b (id, partition_key, ordinal)),
events AS (
    SELECT * FROM ROWS FROM (
        pg_catalog.unnest('{${id_ordinals}}'::bigint[]),
        pg_catalog.unnest('{${xids}}'::pg_catalog.xid[]),
        pg_catalog.unnest('{${transaction_delivered_flags}}'::boolean[]),
        pg_catalog.unnest('{${digests}}'::pg_catalog.text[]))
    AS e (ordinal, xid, is_transaction_delivered, digest)),
locks AS MATERIALIZED (
    SELECT transactionid FROM pg_catalog.pg_locks WHERE transactionid IS NOT NULL
        AND (pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid()) IS NOT TRUE),
processed AS (
    ${action} WHERE ${same_id} AND ${same_row} AND ${is_unlocked}
    RETURNING b.ordinal)
SELECT DISTINCT ON (ordinal) ordinal, xid, state FROM (
    SELECT ordinal, xid, 'invisible' AS state
    FROM events, (
        SELECT snapshot, pg_catalog.pg_snapshot_xmax(snapshot)::pg_catalog.text::bigint AS xmax
        FROM pg_catalog.pg_current_snapshot() snapshot OFFSET 0) s
    WHERE xid OPERATOR(pg_catalog.<>) 0 AND NOT pg_catalog.pg_visible_in_snapshot(
        -- Of the 64-bit transaction IDs that end in these 32 bits, the one nearest to xmax.
        ((((xid::pg_catalog.text::bigint OPERATOR(pg_catalog.-) s.xmax)
            OPERATOR(pg_catalog.+) 2147483648) OPERATOR(pg_catalog.&) 4294967295)
            OPERATOR(pg_catalog.+) (s.xmax OPERATOR(pg_catalog.-) 2147483648)
        )::pg_catalog.text::pg_catalog.xid8, s.snapshot)
    UNION ALL
    SELECT b.ordinal, t.xmax,
        CASE WHEN t.xmax IS NULL THEN 'absent' WHEN ${same_row} THEN 'skipped' ELSE 'changed' END
    FROM batch b LEFT JOIN ${table} ON ${same_id}
    WHERE NOT (b.ordinal OPERATOR(pg_catalog.=) ANY (SELECT ordinal FROM processed)
        AND ${is_unlocked})) unprocessed
ORDER BY ordinal, state OPERATOR(pg_catalog.<>) 'invisible', state OPERATOR(pg_catalog.<>) 'skipped'
