-- Returns a row if the table or one of its partitions has a page. It needs no privilege on them.
SELECT WHERE pg_relation_size(${table_oid}::oid) > 0
    OR EXISTS (SELECT FROM pg_partition_tree(${table_oid}::oid) WHERE pg_relation_size(relid) > 0)
