-- A hash of the results of the queries that the validation reads the catalog with.
SELECT hashtextextended(concat(
    current_setting('synchronous_standby_names'),
    pg_is_in_recovery(),
    (SELECT facts::text FROM (${publication_query}) facts),
    (SELECT string_agg(facts::text, '') FROM (${tables_query}) facts),
    (SELECT string_agg(facts::text, '') FROM (${columns_query}) facts),
    (${baseline_query})), 0)::text
