-- A slot's position, how far a copy of it may be read, and the free slots and walsenders.
SELECT s.confirmed_flush_lsn, s.restart_lsn,
    least(pg_catalog.pg_current_wal_flush_lsn(), ${failover_limit}) AS max_readable_lsn,
    pg_catalog.current_setting('max_replication_slots')::int
        - (SELECT count(*) FROM pg_catalog.pg_replication_slots) AS free_slot_count,
    pg_catalog.current_setting('max_wal_senders')::int
        - (SELECT count(*) FROM pg_catalog.pg_stat_replication) AS free_sender_count
FROM pg_catalog.pg_replication_slots s, pg_catalog.pg_replication_slots relay_slot
WHERE s.slot_name = ${slot} AND relay_slot.slot_name = ${relay_slot}
