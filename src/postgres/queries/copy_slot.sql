-- Creates the temporary copy of a slot that `walpost tail` reads.
SELECT slot_name FROM pg_catalog.pg_copy_logical_replication_slot(${slot}, 'walpost_tail_${pid}', true)
