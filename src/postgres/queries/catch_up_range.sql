-- Replaces the temporary copy of a slot, and reads its pgoutput messages up to an LSN.
SELECT pg_catalog.pg_drop_replication_slot('${copy}') WHERE ${has_copy};
SELECT pg_catalog.pg_copy_logical_replication_slot(${source_slot}, '${copy}', true);
${use_role_search_path}
${use_server_encoding}
COPY (
    SELECT data
    FROM pg_catalog.pg_logical_slot_get_binary_changes('${copy}', '${end_lsn}', NULL, ${options}))
TO STDOUT (FORMAT binary)
