-- What cleanup.sql needs to know about a table and its id column. No row if either is missing.
WITH RECURSIVE target AS (
    SELECT c.oid, c.relkind, a.attname, a.atttypid
    FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
    -- With a join to pg_namespace, Postgres would visit the table of that name in every schema.
    WHERE c.relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = ${schema})
        AND c.relname = ${name} AND a.attname = ${id_column}),
-- The table and its partitions. pg_partition_tree() would lock them all.
members (oid, relkind) AS (
    SELECT oid, relkind FROM target
    UNION ALL
    SELECT inhrelid, (SELECT relkind FROM pg_class WHERE oid = inhrelid)
    FROM members, LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = oid OFFSET 0) i
    WHERE relkind = 'p'),
-- The first column of the partition key, if its type and operator class are built in.
partition_key AS (
    SELECT attname, atttypid, format('pg_catalog.%I', typname) AS type_name
    FROM pg_partitioned_table
    JOIN pg_attribute ON attrelid = partrelid AND attnum = partattrs[0]
    JOIN pg_type t ON t.oid = atttypid
    WHERE partrelid = (SELECT oid FROM target) AND partclass[0] < 16384 AND t.oid < 10000
        AND typcategory <> 'A'),
-- The id's type, followed through domains to its base type.
types AS (
    SELECT oid, typnamespace, typname, typbasetype FROM pg_type
    WHERE oid = (SELECT atttypid FROM target)
    UNION ALL
    SELECT base_type.* FROM types, LATERAL (
        SELECT oid, typnamespace, typname, typbasetype FROM pg_type
        WHERE oid = types.typbasetype OFFSET 0) base_type)
SELECT target.oid,
    target.relkind = 'p' AS is_partitioned,
    format('%s.%I', typnamespace::regnamespace, typname) AS id_type,
    -- An extension type's equality operator comes from its operator class, which only a superuser
    -- can create.
    coalesce((
        SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
        FROM pg_opclass
        JOIN pg_am m ON m.oid = opcmethod AND amname = 'btree'
        JOIN pg_amop ON amopfamily = opcfamily AND amoplefttype = opcintype
            AND amoprighttype = opcintype AND amopstrategy = 3
        JOIN pg_operator o ON o.oid = amopopr
        WHERE opcdefault AND opcintype = types.oid), 'OPERATOR(pg_catalog.=)') AS id_equals,
    NOT EXISTS (
        SELECT FROM members WHERE relkind <> 'p' AND NOT EXISTS (
            SELECT FROM pg_index i
            WHERE i.indrelid = members.oid AND i.indisvalid AND i.indpred IS NULL
                AND target.attname = (SELECT attname FROM pg_attribute
                                      WHERE attrelid = i.indrelid AND attnum = i.indkey[0])
            OFFSET 0)) AS is_indexed,
    partition_key.attname AS partition_column,
    partition_key.atttypid AS partition_type_oid,
    partition_key.type_name AS partition_type,
    partition_key.attname <> target.attname AND EXISTS (
        SELECT FROM members, LATERAL (
            SELECT FROM pg_index i
            WHERE i.indrelid = members.oid
                AND partition_key.attname = (SELECT attname FROM pg_attribute
                                             WHERE attrelid = i.indrelid AND attnum = i.indkey[0])
            OFFSET 0) i) AS has_partition_key_index
FROM target JOIN types ON typbasetype = 0 LEFT JOIN partition_key ON true
