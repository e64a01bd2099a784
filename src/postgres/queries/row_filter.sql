-- A table's row filter in the publication. It runs under the role's search_path, so that the
-- filter is deparsed for the path under which the scan evaluates it.
SELECT pg_catalog.pg_get_expr(prqual, prrelid) AS filter
FROM pg_catalog.pg_publication_rel
JOIN pg_catalog.pg_publication p ON p.oid OPERATOR(pg_catalog.=) prpubid
WHERE pubname OPERATOR(pg_catalog.=) ${publication}
    AND prrelid OPERATOR(pg_catalog.=) '${table_oid}' AND prqual IS NOT NULL
