-- The slot's position, if walpost 0.1.0 holds it. That release confirms LSNs with no checkpoint, and
-- does not take the lock of identify_walsender.sql.
SELECT confirmed_flush_lsn
FROM pg_replication_slots
JOIN pg_stat_activity holder ON holder.pid = active_pid
WHERE slot_name = ${slot}
    AND application_name IN ('walpost', current_setting('application_name'))
    AND NOT EXISTS (SELECT FROM pg_locks WHERE pid = active_pid AND locktype = 'advisory')
