-- Keeps the client connection check running during the next replication command. Only SQL starts
-- its timer, which stops if it expires between commands. The sleep lets the timer restart with an
-- interval that lasts until that command arrives.
SELECT set_config('client_connection_check_interval', '1s', false), pg_sleep(${interval_ms} / 1000.0)
WHERE current_setting('client_connection_check_interval') <> '0'
