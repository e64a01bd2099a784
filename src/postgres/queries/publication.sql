-- One row, whether or not the publication exists.
SELECT p.oid,
    p.pubinsert,
    p.pubupdate OR p.pubdelete AS publishes_updates_or_deletes,
    p.pubviaroot,
    concat(CASE WHEN p.pubupdate THEN ', update' END,
           CASE WHEN p.pubdelete THEN ', delete' END,
           CASE WHEN p.pubtruncate THEN ', truncate' END) AS other_operations,
    NOT p.puballtables AND NOT EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid)
        AS is_empty,
    pg_has_role(p.pubowner, 'USAGE') AND NOT current_setting('transaction_read_only')::bool
        AS is_writable,
    (SELECT json_object_agg(prrelid, prrelid::regclass ORDER BY prrelid) FROM pg_publication_rel
        WHERE prpubid = p.oid AND ${has_no_tables}) AS unlisted_tables,
    (SELECT xmin FROM pg_description
        WHERE objoid = p.oid AND classoid = 'pg_publication'::regclass) AS comment_version
FROM (SELECT) one_row
LEFT JOIN pg_publication p ON p.pubname = ${publication}
