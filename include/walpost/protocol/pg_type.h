/* The built-in Postgres types that walpost distinguishes. Their OIDs are the same in every release.
 */
#pragma once

#include <stdint.h>

enum pg_type_oid : uint32_t {
    PG_TYPE_BOOLEAN = 16,
    PG_TYPE_BYTEA = 17,
    PG_TYPE_CHAR = 18,
    PG_TYPE_NAME = 19,
    PG_TYPE_BIGINT = 20,
    PG_TYPE_SMALLINT = 21,
    PG_TYPE_INTEGER = 23,
    PG_TYPE_TEXT = 25,
    PG_TYPE_OID = 26,
    PG_TYPE_TID = 27,
    PG_TYPE_JSON = 114,
    PG_TYPE_XML = 142,
    PG_TYPE_REAL = 700,
    PG_TYPE_DOUBLE = 701,
    PG_TYPE_MONEY = 790,
    PG_TYPE_INET = 869,
    PG_TYPE_INTEGER_ARRAY = 1007,
    PG_TYPE_TEXT_ARRAY = 1009,
    PG_TYPE_VARCHAR_ARRAY = 1015,
    PG_TYPE_BIGINT_ARRAY = 1016,
    PG_TYPE_OID_ARRAY = 1028,
    PG_TYPE_BPCHAR = 1042,
    PG_TYPE_VARCHAR = 1043,
    PG_TYPE_DATE = 1082,
    PG_TYPE_TIME = 1083,
    PG_TYPE_TIMESTAMP = 1114,
    PG_TYPE_TIMESTAMPTZ = 1184,
    PG_TYPE_INTERVAL = 1186,
    PG_TYPE_TIMETZ = 1266,
    PG_TYPE_NUMERIC = 1700,
    PG_TYPE_REFCURSOR = 1790,
    PG_TYPE_RECORD = 2249,
    PG_TYPE_ANY = 2276,
    PG_TYPE_ANYARRAY = 2277,
    PG_TYPE_UUID = 2950,
    PG_TYPE_UUID_ARRAY = 2951,
    PG_TYPE_JSONB = 3802,
};

/* Types below this OID are built in. Enums, domains and extension types are at or above it. */
static constexpr uint32_t PG_FIRST_USER_OID = 10'000;

/* Returns the OID of the type whose pg_type.typname is `catalog_name`, or 0 if it is not listed. */
uint32_t pg_type_find_oid(const char *catalog_name);

/* Returns the name of type `oid` for messages, or nullptr if it is not listed. */
const char *pg_type_get_display_name(uint32_t oid);
