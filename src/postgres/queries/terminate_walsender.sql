-- Terminates a backend. Its start time guards against a process ID that has been reused.
SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity
WHERE pid = ${pid} AND backend_start = ${backend_start}
