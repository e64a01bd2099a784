-- An expression for a table's OID. Unlike a cast to regclass, it needs no privilege on the schema.
(SELECT oid FROM pg_class
 WHERE relname = ${name} AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = ${schema}))
