/* Maps between the OIDs and the names of built-in types. */
#include "walpost/protocol/pg_type.h"

#include "walpost/util/memory.h"

#include <string.h>

/* columns.sql substitutes record, any and anyarray for user-defined types that are unlike text. */
static const struct {
    uint32_t oid;
    const char *catalog_name;
    const char *display_name;
} types[] = {
    {PG_TYPE_BOOLEAN, "bool", "boolean"},
    {PG_TYPE_BYTEA, "bytea", "bytea"},
    {PG_TYPE_CHAR, "char", "\"char\""},
    {PG_TYPE_NAME, "name", "name"},
    {PG_TYPE_BIGINT, "int8", "bigint"},
    {PG_TYPE_SMALLINT, "int2", "smallint"},
    {PG_TYPE_INTEGER, "int4", "integer"},
    {PG_TYPE_TEXT, "text", "text"},
    {PG_TYPE_OID, "oid", "oid"},
    {PG_TYPE_TID, "tid", "tid"},
    {PG_TYPE_JSON, "json", "json"},
    {PG_TYPE_XML, "xml", "xml"},
    {PG_TYPE_REAL, "float4", "real"},
    {PG_TYPE_DOUBLE, "float8", "double precision"},
    {PG_TYPE_MONEY, "money", "money"},
    {PG_TYPE_INET, "inet", "inet"},
    {PG_TYPE_INTEGER_ARRAY, "_int4", "integer[]"},
    {PG_TYPE_TEXT_ARRAY, "_text", "text[]"},
    {PG_TYPE_VARCHAR_ARRAY, "_varchar", "varchar[]"},
    {PG_TYPE_BIGINT_ARRAY, "_int8", "bigint[]"},
    {PG_TYPE_OID_ARRAY, "_oid", "oid[]"},
    {PG_TYPE_BPCHAR, "bpchar", "char"},
    {PG_TYPE_VARCHAR, "varchar", "varchar"},
    {PG_TYPE_DATE, "date", "date"},
    {PG_TYPE_TIME, "time", "time"},
    {PG_TYPE_TIMESTAMP, "timestamp", "timestamp"},
    {PG_TYPE_TIMESTAMPTZ, "timestamptz", "timestamptz"},
    {PG_TYPE_INTERVAL, "interval", "interval"},
    {PG_TYPE_TIMETZ, "timetz", "timetz"},
    {PG_TYPE_NUMERIC, "numeric", "numeric"},
    {PG_TYPE_REFCURSOR, "refcursor", "refcursor"},
    {PG_TYPE_RECORD, "record", "record"},
    {PG_TYPE_ANY, "any", "user-defined"},
    {PG_TYPE_ANYARRAY, "anyarray", "array"},
    {PG_TYPE_UUID, "uuid", "uuid"},
    {PG_TYPE_UUID_ARRAY, "_uuid", "uuid[]"},
    {PG_TYPE_JSONB, "jsonb", "jsonb"},
};

uint32_t pg_type_find_oid(const char *catalog_name)
{
    for (size_t i = 0; i < ARRAY_LENGTH(types); i++)
        if (strcmp(types[i].catalog_name, catalog_name) == 0)
            return types[i].oid;
    return 0;
}

const char *pg_type_get_display_name(uint32_t oid)
{
    for (size_t i = 0; i < ARRAY_LENGTH(types); i++)
        if (types[i].oid == oid)
            return types[i].display_name;
    return nullptr;
}
