-- What `walpost status` prints. The inner column names are the members of its JSON output.
SELECT to_json(report) AS json, report.*,
    pg_size_pretty(lag_bytes) AS lag,
    pg_size_pretty(retained_bytes) AS retained,
    pg_size_pretty(safe_bytes) AS safe
FROM (
    SELECT slot_name AS slot, database, plugin, active,
        active_pid AS holder_pid,
        application_name AS holder_name,
        client_addr AS holder_address,
        wal_status,
        confirmed_flush_lsn AS confirmed_lsn,
        greatest(wal_end - confirmed_flush_lsn, 0) AS lag_bytes,
        wal_end - restart_lsn AS retained_bytes,
        safe_wal_size AS safe_bytes
    FROM pg_replication_slots LEFT JOIN pg_stat_activity ON pid = active_pid, (
        SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
            ELSE pg_current_wal_lsn() END AS wal_end) wal
    WHERE slot_name = ${slot}) report
