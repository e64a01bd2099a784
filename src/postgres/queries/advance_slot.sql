-- Advances a slot to its own confirmed_flush_lsn, which moves only its restart_lsn.
SET LOCAL statement_timeout = '2s';
SELECT pg_catalog.pg_replication_slot_advance(slot_name, confirmed_flush_lsn)
FROM pg_catalog.pg_replication_slots WHERE slot_name = ${slot}
