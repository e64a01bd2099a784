-- The names of a table's identity columns.
SELECT attname FROM pg_attribute
WHERE attrelid = ${table_oid} AND attidentity <> '' AND NOT attisdropped
