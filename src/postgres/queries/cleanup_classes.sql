-- For each of the given tables, the index of the first one that is equal to it in everything that
-- decides whether the cleanup's statement is valid. A table with partitions, a parent or rules is
-- equal only to itself.
SELECT min(table_number) OVER (PARTITION BY definition) - 1 AS first_index
FROM unnest(${table_oids}) WITH ORDINALITY requested (id, table_number)
LEFT JOIN LATERAL (
    SELECT ROW(
        CASE WHEN relkind <> 'r' OR relispartition OR relhasrules OR relrowsecurity THEN c.oid END,
        relowner, relacl, relreplident, has_schema_privilege(relnamespace, 'USAGE'),
        ARRAY(SELECT ROW(attnum, attname, atttypid, atttypmod, attgenerated, attidentity, attacl)
              FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT ROW(indkey, indisprimary, indisreplident, indisvalid, indimmediate,
                         indpred IS NULL)
              FROM pg_index WHERE indrelid = c.oid ORDER BY indexrelid),
        ARRAY(SELECT to_jsonb(r) - 'oid' - 'prrelid' FROM pg_publication_rel r
              WHERE prrelid = c.oid ORDER BY prpubid),
        ARRAY(SELECT pnpubid FROM ${schema_members} s WHERE pnnspid = relnamespace ORDER BY 1)
    )::text COLLATE "C" AS definition
    FROM pg_class c WHERE c.oid = id OFFSET 0) c ON true
ORDER BY table_number
