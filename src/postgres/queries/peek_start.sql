-- This walsender's process ID, and the end of the WAL that it can read now.
SELECT pg_backend_pid() AS pid,
    CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
        ELSE pg_current_wal_flush_lsn() END AS end_lsn
