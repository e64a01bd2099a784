-- A row if one transaction both gave the table its name and added it to the publication.
-- A table's row type is rewritten when it is created, renamed or given another owner. The
-- attribute row of its ctid column is written only when it is created.
-- A delete that was rolled back overwrites cmin, so any command may then have come earlier.
SELECT r.xmin, CASE WHEN r.xmax = '0' THEN r.cmin::text::int8 ELSE 4294967296 END AS cmin
FROM pg_publication_rel r
JOIN pg_class c ON c.oid = r.prrelid
JOIN pg_type t ON t.oid = c.reltype
WHERE c.oid = ${table_oid}
    AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = ${publication})
    AND (r.xmin = (SELECT xmin FROM pg_attribute WHERE attrelid = c.oid AND attname = 'ctid')
        OR r.xmin = t.xmin AND NOT EXISTS (
            SELECT FROM pg_shdepend d
            WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'o'
                AND d.xmin = r.xmin)
        -- A built-in role, such as the bootstrap superuser, has no row in pg_shdepend. A change of
        -- owner also rewrites the rows of all the table's indexes and of its TOAST table.
        AND (c.relowner >= 16384 OR (
            SELECT bool_and(xmin = r.xmin) FROM pg_class
            WHERE oid = ANY (ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = c.oid)
                || c.reltoastrelid)) IS NOT TRUE))
