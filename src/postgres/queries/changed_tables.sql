-- Returns a row for the table, or each partition, that was rewritten, truncated, dropped, replaced,
-- attached or detached since the snapshot. Catalog tables are read as of the snapshot, while the
-- functions see the current state.
WITH RECURSIVE snapshot_tables (oid) AS (
    SELECT ${table_oid}::oid
    UNION ALL
    SELECT inhrelid FROM snapshot_tables
    JOIN pg_inherits ON inhparent = snapshot_tables.oid
    JOIN pg_class c ON c.oid = inhrelid
    WHERE relispartition AND NOT inhdetachpending),
current_tables (oid) AS (
    SELECT ${table_name}::regclass::oid
    UNION SELECT relid FROM pg_partition_tree(${table_name}))
SELECT FROM snapshot_tables FULL JOIN current_tables USING (oid) JOIN pg_class c USING (oid)
WHERE snapshot_tables.oid IS NULL OR current_tables.oid IS NULL
    OR relfilenode <> coalesce(pg_relation_filenode(c.oid), 0)
