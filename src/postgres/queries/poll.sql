-- What the monitor polls: the slot, and whether the catalog's digest is still the validated one.
SELECT *, extract(epoch FROM clock_timestamp() - statement_timestamp()) * 1000000 AS duration_us
FROM (
    SELECT s.slot_name IS NOT NULL AS slot_exists,
        s.active_pid,
        s.confirmed_flush_lsn,
        s.restart_lsn,
        s.safe_wal_size IS NULL AS is_unlimited,
        s.safe_wal_size,
        CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
            ELSE pg_current_wal_flush_lsn() END AS wal_end,
        floor(extract(epoch FROM statement_timestamp())) AS time_s,
        (${digest})::text = ${validated_digest} AS is_catalog_unchanged
    FROM (SELECT) one_row
    LEFT JOIN pg_replication_slots s ON s.slot_name = ${slot}
    OFFSET 0) status
