-- One row: the server's settings, the slot, and the publication's comment.
-- Columns that only some versions have are read through to_jsonb().
WITH slots AS MATERIALIZED (SELECT *, to_jsonb(r) AS all_columns FROM pg_replication_slots r)
SELECT current_database() AS current_database,
    current_setting('application_name') AS application_name,
    current_setting('wal_level') AS wal_level,
    pg_is_in_recovery() AS in_recovery,
    current_setting('synchronous_standby_names') AS synchronous_standby_names,
    current_setting('synchronized_standby_slots', true) AS synchronized_slots,
    nullif(current_setting('idle_replication_slot_timeout', true), '0') AS idle_slot_timeout,
    current_setting('hot_standby_feedback')::bool AS hot_standby_feedback,
    current_setting('max_slot_wal_keep_size') = '-1' AS unlimited_retention,
    extract(epoch FROM current_setting('wal_sender_timeout')::interval) * 1000
        AS wal_sender_timeout_ms,
    current_setting('max_wal_senders') AS max_wal_senders,
    current_setting('max_replication_slots') AS max_replication_slots,
    (SELECT count(*) FROM slots) AS used_slot_count,
    EXISTS (SELECT FROM slots WHERE slot_type = 'physical' AND NOT temporary) AS has_standbys,
    other.slot_name AS inactive_slot,
    other.plugin AS inactive_slot_plugin,
    s.slot_name IS NOT NULL AS slot_exists,
    s.plugin,
    s.database,
    s.active_pid,
    s.two_phase,
    s.confirmed_flush_lsn,
    s.wal_status = 'unreserved' AS is_unreserved,
    s.all_columns->>'failover' AS failover,
    s.all_columns->>'synced' AS synced,
    -- Postgres 16 reports any invalidated slot as conflicting. One that lost WAL has no restart_lsn.
    coalesce(s.all_columns->>'invalidation_reason', CASE
        WHEN s.all_columns->>'conflicting' = 'true' AND s.restart_lsn IS NOT NULL
            THEN 'rows_removed'
        WHEN s.wal_status = 'lost' THEN 'wal_removed' END) AS invalidation_reason,
    CASE WHEN NOT pg_is_in_recovery()
        THEN s.confirmed_flush_lsn > pg_current_wal_insert_lsn() END AS is_beyond_wal_end,
    CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
        ELSE pg_current_wal_insert_lsn() END AS wal_end,
    floor(extract(epoch FROM now())) AS time_s,
    (SELECT obj_description(oid, 'pg_publication') FROM pg_publication
        WHERE pubname = ${publication}) AS comment
FROM (SELECT) one_row
LEFT JOIN slots s ON s.slot_name = ${slot}
LEFT JOIN (
    SELECT slot_name, plugin FROM slots
    WHERE database = current_database() AND plugin <> 'pgoutput' AND NOT active
    ORDER BY slot_name LIMIT 1) other ON true
