-- The total size of the given tables, with their partitions and indexes.
SET LOCAL lock_timeout = '10ms';
WITH RECURSIVE tree AS (
    SELECT unnest(${table_oids}) AS oid
    UNION ALL
    SELECT inhrelid FROM pg_inherits, tree WHERE inhparent = tree.oid)
SELECT sum(pg_total_relation_size(oid)) AS bytes FROM tree
