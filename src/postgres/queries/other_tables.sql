-- The tables that are neither an outbox nor a partition, sorted for a binary search.
SELECT oid FROM pg_class
WHERE relkind IN ('r', 'p') AND NOT relispartition AND oid <> ALL ('{${outbox_oids}}')
ORDER BY oid
