-- An expression in catch_up_limits.sql: the LSN that all of synchronized_standby_slots have reached,
-- or NULL. A copy is not a failover slot, so Postgres does not apply this limit to it.
(SELECT CASE WHEN bool_and(p.restart_lsn IS NOT NULL) THEN min(p.restart_lsn) ELSE '0/0' END
FROM pg_catalog.regexp_split_to_table(
    pg_catalog.current_setting('synchronized_standby_slots'), ',') listed
LEFT JOIN pg_catalog.pg_replication_slots p ON p.slot_type = 'physical'
    AND p.invalidation_reason IS NULL AND p.slot_name = lower(btrim(listed, E' \t"'))
WHERE btrim(listed) <> '' AND relay_slot.failover
HAVING count(*) > 0)
