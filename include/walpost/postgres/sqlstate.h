/* The SQLSTATEs that walpost handles, under the condition names of the Postgres manual. */
#pragma once

#include "walpost/util/error.h"

#include <string.h>

#define SQLSTATE_CLASS_CONNECTION_EXCEPTION "08"
#define SQLSTATE_CLASS_DATA_EXCEPTION "22"
#define SQLSTATE_CLASS_TRANSACTION_ROLLBACK "40"
#define SQLSTATE_CLASS_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION "42"
#define SQLSTATE_CLASS_INSUFFICIENT_RESOURCES "53"
#define SQLSTATE_CLASS_OPERATOR_INTERVENTION "57"
#define SQLSTATE_CLASS_SYSTEM_ERROR "58"
#define SQLSTATE_CLASS_INTERNAL_ERROR "XX"
#define SQLSTATE_PROTOCOL_VIOLATION "08P01"
#define SQLSTATE_INVALID_PARAMETER_VALUE "22023"
#define SQLSTATE_READ_ONLY_SQL_TRANSACTION "25006"
#define SQLSTATE_INVALID_AUTHORIZATION_SPECIFICATION "28000"
#define SQLSTATE_INVALID_PASSWORD "28P01"
#define SQLSTATE_INVALID_CATALOG_NAME "3D000"
#define SQLSTATE_INVALID_SCHEMA_NAME "3F000"
#define SQLSTATE_INSUFFICIENT_PRIVILEGE "42501"
#define SQLSTATE_SYNTAX_ERROR "42601"
#define SQLSTATE_UNDEFINED_OBJECT "42704"
#define SQLSTATE_DATATYPE_MISMATCH "42804"
#define SQLSTATE_INVALID_COLUMN_REFERENCE "42P10"
#define SQLSTATE_TOO_MANY_CONNECTIONS "53300"
#define SQLSTATE_OBJECT_NOT_IN_PREREQUISITE_STATE "55000"
#define SQLSTATE_OBJECT_IN_USE "55006"
#define SQLSTATE_LOCK_NOT_AVAILABLE "55P03"
#define SQLSTATE_QUERY_CANCELED "57014"
#define SQLSTATE_UNDEFINED_FILE "58P01"

/* `expected` is a SQLSTATE or a class. */
static inline bool sqlstate_matches(const char *sqlstate, const char *expected)
{
    return strncmp(sqlstate, expected, strlen(expected)) == 0;
}

static inline bool error_has_sqlstate(const struct error *err, const char *expected)
{
    return sqlstate_matches(err->sqlstate, expected);
}
