-- The identity of this connection's backend, for terminate_walsender.sql, and of its server process.
-- The shared lock blocks nothing. It marks the backend for legacy_holder.sql.
SELECT pid, backend_start,
    (extract(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1000000)::bigint AS server_start_us,
    pg_catalog.pg_try_advisory_lock_shared(pg_catalog.hashtext('walpost checkpoint'))
FROM pg_catalog.pg_stat_activity WHERE pid = pg_catalog.pg_backend_pid()
