-- An LSN above every earlier commit. An asynchronous commit may lie beyond the flushed WAL, which
-- is all that a walsender reads. Assigning a transaction ID makes this commit flush it.
SET LOCAL synchronous_commit = local;
SELECT lsn,
    CASE WHEN lsn > pg_catalog.pg_current_wal_flush_lsn() THEN pg_catalog.pg_current_xact_id() END
FROM pg_catalog.pg_current_wal_insert_lsn() lsn
