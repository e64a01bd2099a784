-- The present state of what decides whether inserts into the given tables are published.
-- A catalog row is identified by its OID, and its version by xmin: freezing and VACUUM FULL keep
-- both. A table's `memberships` lists the rows on which its publication depends.
SELECT jsonb_build_object(
    'version', 1,
    'system', (SELECT system_identifier::text FROM pg_control_system()),
    'database', (SELECT oid FROM pg_database WHERE datname = current_database()),
    'publication', p.oid,
    'publication_xmin', p.xmin,
    'tables', (
        SELECT coalesce(jsonb_object_agg(c.oid, jsonb_build_object(
            -- A cast to regclass would ignore the snapshot, and give a later name.
            'name', (SELECT format('%I.%I', nspname, c.relname) FROM pg_namespace
                     WHERE oid = c.relnamespace),
            'has_children', relkind = 'r' AND relhassubclass,
            'has_type_column', EXISTS (
                SELECT FROM pg_attribute WHERE attrelid = c.oid
                    AND lower(replace(attname, '_', '')) IN ('eventtype', 'type') OFFSET 0),
            'memberships', CASE WHEN p.puballtables THEN ARRAY['all'] ELSE ARRAY(
                WITH RECURSIVE ancestors (id, schema_id, path, is_partition) AS (
                    SELECT c.oid, c.relnamespace, '', c.relispartition
                    UNION ALL
                    SELECT a.oid, a.relnamespace, path || ' via ' || i.xmin, a.relispartition
                    FROM ancestors
                    JOIN pg_inherits i ON inhrelid = id AND is_partition
                    JOIN pg_class a ON a.oid = inhparent)
                SELECT membership FROM ancestors, LATERAL (
                    SELECT 'table ' || oid || path FROM pg_publication_rel
                    WHERE prrelid = id AND prpubid = p.oid
                    UNION ALL
                    SELECT unnest(ARRAY['schema ' || s.oid, 'moved ' || d.xmin || path])
                    FROM ${schema_members} s, pg_depend d
                    WHERE pnnspid = schema_id AND pnpubid = p.oid
                        AND classid = 'pg_class'::regclass AND objid = id
                        AND refclassid = 'pg_namespace'::regclass) m (membership)
                ORDER BY 1) END)), '{}')
        FROM unnest(${table_oids}) requested (id),
            LATERAL (SELECT * FROM pg_class WHERE oid = id OFFSET 0) c)) AS baseline
FROM pg_publication p WHERE pubname = ${publication}
