-- Returns a row if the column is in a partition key at any level. Such a column has an internal
-- dependency on its own table.
SELECT FROM pg_partition_tree(${table_oid}::oid) p
JOIN pg_depend d ON d.classid = 'pg_class'::regclass AND d.objid = p.relid
    AND d.refclassid = d.classid AND d.refobjid = d.objid AND d.deptype = 'i'
JOIN pg_attribute a ON a.attrelid = d.objid AND a.attnum = d.objsubid
WHERE a.attname = ${column}
