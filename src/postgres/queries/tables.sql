-- One row for each distinct --table.
-- A cast to regclass would need USAGE on the schema, and pg_publication_tables locks every
-- published table, so names and memberships are derived from the catalogs. OFFSET 0 keeps a
-- lateral subquery an index lookup: a join may scan a catalog, which grows with every table.
WITH RECURSIVE requested (flag_index, given_schema, name) AS (VALUES ${requested}),
pub AS (SELECT * FROM pg_publication WHERE pubname = ${publication}),
members AS MATERIALIZED (
    SELECT prrelid, ${member_options} FROM pg_publication_rel
    WHERE prpubid = (SELECT oid FROM pub)),
schemas AS (SELECT pnnspid FROM ${schema_members} s WHERE pnpubid = (SELECT oid FROM pub)),
resolved AS (
    SELECT DISTINCT ON (2, 3) flag_index,
        coalesce(
            given_schema,
            (SELECT nspname
             FROM unnest(current_setting('walpost.schemas')::name[])
                WITH ORDINALITY path (entry, rank)
             JOIN pg_namespace n ON nspname = entry
             JOIN pg_class ON relnamespace = n.oid
             WHERE relname = name ORDER BY rank LIMIT 1),
            (current_setting('walpost.schemas')::name[])[1],
            'public') AS schema,
        name
    FROM requested ORDER BY 2, 3, 1),
found AS MATERIALIZED (
    SELECT resolved.*, c.* FROM resolved
    LEFT JOIN LATERAL (
        SELECT c.oid, relkind, relnamespace, relreplident FROM pg_class c
        WHERE relname = name
            AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = schema)
        LIMIT 1) c ON true),
descendants (root, member, detach_xid) AS (
    SELECT oid, oid, NULL::xid FROM found
    UNION ALL
    SELECT root, inhrelid, CASE WHEN inhdetachpending THEN i.xmin END
    FROM descendants, LATERAL (SELECT xmin, * FROM pg_inherits WHERE inhparent = member OFFSET 0) i),
unsupported AS (
    SELECT root,
        min(member::regclass::text) FILTER (WHERE relpersistence <> 'p' OR relkind = 'f')
            AS unlogged_table,
        min(member::regclass::text) FILTER (WHERE NOT relispartition
            AND member NOT IN (SELECT oid FROM found WHERE oid IS NOT NULL))
            AS unsupported_child,
        bool_or(member <> root) AS has_children,
        -- A snapshot that is older than the detach still routes rows to the partition, and
        -- pgoutput no longer finds its parent. Vacuum, pg_dump and walpost insert nothing.
        min(member::regclass::text) FILTER (WHERE detach_xid IS NOT NULL AND EXISTS (
            SELECT FROM pg_stat_activity
            WHERE datname = current_database() AND usesysid IS NOT NULL
                AND age(backend_xmin) >= age(detach_xid) AND pid <> pg_backend_pid()
                AND application_name NOT IN ('pg_dump', 'walpost'))) AS detaching_partition
    FROM descendants,
        LATERAL (SELECT relpersistence, relkind, relispartition FROM pg_class
                 WHERE oid = member OFFSET 0) c
    GROUP BY root),
ancestors (leaf, ancestor, height) AS (
    SELECT oid, oid, 0 FROM found
    UNION ALL
    SELECT leaf, inhparent, height + 1
    FROM ancestors, LATERAL (SELECT inhparent FROM pg_inherits WHERE inhrelid = ancestor OFFSET 0) i
    WHERE (SELECT relispartition FROM pg_class WHERE oid = ancestor)),
published AS (
    SELECT leaf, (array_agg(ancestor ORDER BY height DESC))[1] AS top,
        bool_or(ancestor = leaf AND is_implicit) AS is_implicit
    FROM (SELECT ancestors.*,
              puballtables OR (SELECT relnamespace FROM pg_class WHERE oid = ancestor)
                  IN (SELECT pnnspid FROM schemas) AS is_implicit
          FROM ancestors, pub) a
    WHERE is_implicit OR ancestor IN (SELECT prrelid FROM members)
    GROUP BY leaf)
SELECT f.oid, schema, name, format('%I.%I', schema, name) AS sql_name, relkind,
    unlogged_table, unsupported_child, has_children, detaching_partition,
    top IS NOT NULL AS is_published,
    CASE WHEN top <> f.oid AND (SELECT pubviaroot FROM pub) THEN top::regclass END AS published_as,
    CASE WHEN f.oid IS NULL THEN (
        SELECT min(format('%I.%I', nspname, relname))
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE lower(relname) = lower(name) AND c.relkind IN ('r', 'p')
            AND c.oid NOT IN (SELECT oid FROM found WHERE oid IS NOT NULL)) END AS similar_table,
    relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index
        WHERE indrelid = f.oid AND (indisreplident OR indisprimary AND relreplident = 'd')
        OFFSET 0) AS has_replica_identity,
    -- The privilege is NULL for a table that was dropped after this snapshot was taken.
    has_schema_privilege(relnamespace, 'USAGE')
        AND has_any_column_privilege(f.oid, 'SELECT') IS NOT FALSE
        AND NOT row_security_active(f.oid) AS is_readable,
    (SELECT string_agg(chr(10) || attname || chr(10), '') FROM pg_attribute
     WHERE attrelid = f.oid AND attnum > 0 AND CASE
        WHEN prattrs IS NOT NULL AND NOT is_implicit THEN attnum <> ALL (prattrs)
        ELSE attgenerated <> '' AND attgenerated::text
            IS DISTINCT FROM (SELECT to_jsonb(pub)->>'pubgencols' FROM pub) END)
        AS unpublished_columns,
    -- pg_get_expr() locks the relation from which it takes the column names. So it is given the
    -- widest built-in view, and each of that view's names is replaced by the table's own.
    CASE WHEN prqual IS NOT NULL AND NOT is_implicit THEN (
        SELECT string_agg(coalesce(
            (SELECT quote_ident(own.attname) FROM pg_attribute given, pg_attribute own
             WHERE given.attrelid = source.oid AND given.attname::text = token[1]
                AND own.attrelid = f.oid AND own.attnum = given.attnum AND source.oid <> f.oid),
            token[1]), '' ORDER BY token_index)
        FROM (SELECT coalesce((
                SELECT c.oid FROM pg_class c
                WHERE relname = 'routines'
                    AND relnamespace = to_regnamespace('information_schema')
                    AND relnatts >= ALL (SELECT attnum[1]::int
                        FROM regexp_matches(prqual::text, ':varattno ([0-9]+)', 'g') attnum)),
                f.oid) AS oid) source,
            regexp_matches(pg_get_expr(prqual, source.oid), '''[^'']*''|"[^"]*"|\w+|.', 'g')
                WITH ORDINALITY tokens (token, token_index)) END AS row_filter,
    CASE WHEN ${has_row_filter} THEN (
        SELECT json_agg(json_build_array(attname, format_type(atttypid, atttypmod), attnotnull)
                        ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = f.oid AND attnum > 0 AND atttypid BETWEEN 1 AND 9999)
        END AS filter_columns,
    EXISTS (SELECT FROM pg_proc
            WHERE proname = (name || '_emit_message')::name AND pronamespace = relnamespace
            OFFSET 0) AS has_message_function,
    CASE WHEN flag_index = 0 THEN (
        SELECT json_object_agg(prrelid, prrelid::regclass ORDER BY prrelid) FROM members
        WHERE prrelid NOT IN (SELECT ancestor FROM ancestors WHERE ancestor IS NOT NULL))
        END AS unlisted_tables
FROM found f
LEFT JOIN unsupported ON root = f.oid
LEFT JOIN published ON leaf = f.oid
LEFT JOIN members ON prrelid = f.oid
ORDER BY flag_index
