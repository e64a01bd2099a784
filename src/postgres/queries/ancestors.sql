-- The table with the given OID and each table that it inherits from. No rows if it was dropped.
WITH RECURSIVE ancestors AS (
    SELECT oid FROM pg_catalog.pg_class WHERE oid = ${oid}
    UNION ALL
    SELECT inhparent FROM pg_catalog.pg_inherits JOIN ancestors ON inhrelid = ancestors.oid
)
SELECT oid FROM ancestors
