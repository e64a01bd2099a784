-- Limits each call's duration, and ends the session, with its slot, if walpost is gone or suspended.
SET statement_timeout = '${timeout_s}s';
SET idle_session_timeout = '60s';
SET tcp_user_timeout = '30s';
SET work_mem = '16MB';
SELECT pg_catalog.pg_backend_pid() AS pid
