-- One row for each column of the given tables, with domains resolved to their base types.
-- Also one row, with an empty name, for each of the given types.
-- OFFSET 0 keeps a lateral subquery an index lookup: a join may scan a whole catalog.
WITH RECURSIVE chain AS (
    SELECT table_number, attrelid, attnum, attname, attgenerated, atttypid, atttypid AS type,
        atttypmod AS modifier, attnotnull AS not_null
    FROM unnest(${table_oids}) WITH ORDINALITY AS requested (id, table_number),
        LATERAL (SELECT * FROM pg_attribute
                 WHERE attrelid = id AND attnum > 0 AND NOT attisdropped OFFSET 0) a
    UNION ALL
    SELECT 0, 0, 0::smallint, '', '', type, type, -1, false FROM unnest(${type_oids}) AS type
    UNION ALL
    SELECT table_number, attrelid, attnum, attname, attgenerated, atttypid, typbasetype,
        greatest(modifier, typtypmod), not_null OR typnotnull
    FROM chain, LATERAL (SELECT * FROM pg_type WHERE oid = type OFFSET 0) t
    WHERE typtype = 'd')
SELECT attname,
    atttypid,
    -- Records treat every type that is not built in as text. A type that is unlike text is given
    -- as the pseudo-type of its family (anyarray, record, any), which a JSON converter refuses.
    CASE WHEN t.oid < 10000 OR typcategory IN ('S', 'E') THEN t.oid
        WHEN typcategory = 'A' THEN 2277 WHEN typcategory = 'C' THEN 2249 ELSE 2276 END
        AS record_type,
    modifier,
    not_null,
    CASE WHEN atttypid = t.oid THEN default_sql
        ELSE 'CAST(' || default_sql || ' AS ' || format_type(atttypid, NULL) || ')' END
        AS default_sql,
    CASE WHEN typtype = 'e' THEN (
        SELECT json_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid)
        END AS enum_labels,
    table_number - 1 AS table_index
FROM chain
CROSS JOIN LATERAL (SELECT * FROM pg_type WHERE oid = type OFFSET 0) t
LEFT JOIN LATERAL (
    -- With no relation, pg_get_expr() takes no lock. Only a generated column refers to others.
    SELECT pg_get_expr(adbin, 0) AS default_sql FROM pg_attrdef
    WHERE adrelid = attrelid AND adnum = attnum AND attgenerated = '' OFFSET 0) d ON true
WHERE typtype <> 'd'
ORDER BY table_number, attnum
