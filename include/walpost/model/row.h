/*
 * A row, whatever its source: named, typed values in Postgres's text form (UTF-8, ISO dates, UTC,
 * bytea in hex).
 */
#pragma once

#include "walpost/model/position.h"
#include "walpost/util/bytes.h"
#include "walpost/util/memory.h"
#include "walpost/util/string.h"

struct column {
    char *name;
    uint32_t type_oid; /* OID of the built-in type, seen through domains; any other OID is text */
    int32_t type_modifier;      /* atttypmod, or -1 */
    uint32_t declared_type_oid; /* OID in the Relation message, which may be a domain's; else 0 */

    /* From the catalog. Filled in only if router_needs_catalog() is true. */
    bool not_null;
    char *default_sql;              /* the DEFAULT expression, or NULL */
    struct string_list enum_labels; /* empty unless the type is an enum */
};

/* The layout of a table's rows. It does not change once a row of it has been routed. */
struct relation {
    char *schema;
    char *name;
    struct column *columns;
    size_t column_count;
    /* names of the columns that are not published, if the catalog was queried for them */
    struct string_list unpublished_columns;

    /* The router's cached column binding for this relation. */
    void *binding;
    void (*binding_free)(void *binding);
};

struct relation *relation_new(const char *schema, const char *name);
/* The returned pointer is valid until the next column is added. */
struct column *relation_add_column(struct relation *relation, const char *name, uint32_t type_oid,
                                   int32_t type_modifier);
void relation_free(struct relation *relation);
DEFINE_AUTO(relation, struct relation *, relation_free)

struct row {
    struct relation *relation;
    const struct bytes *values; /* one for each column; borrowed from the source */
    struct position position;   /* zeros if the row does not come from the WAL */
    int64_t commit_time_us;     /* since 1970; 0 if unknown */
    uint32_t xid;               /* 0 if unknown */

    /* Set by a source that knows the row can never be sent, such as a malformed message. */
    const char *invalid_reason;

    const char *database; /* the name of the source database, or NULL if unknown */

    /* `values` in the database's encoding, if they were converted from it; otherwise NULL. */
    const struct bytes *stored_values;
};
