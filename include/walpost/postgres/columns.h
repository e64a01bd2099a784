/* What the catalog knows about a table's columns beyond what pgoutput sends. */
#pragma once

#include "walpost/model/row.h"

#include <libpq-fe.h>

struct outbox_table {
    uint32_t oid;
    bool is_partitioned;
    bool had_type_column;      /* when it was recorded in the baseline */
    char *sql_name;            /* qualified and quoted */
    struct relation *relation; /* the columns that the publication sends, with catalog facts */
};

/* One query for the columns of table `oid`. The caller frees it. */
char *columns_build_query(uint32_t oid);

/* The table's columns, from that query's result. */
struct relation *columns_parse_relation(const PGresult *result, const char *schema,
                                        const char *name);

/*
 * The same for many tables in one round trip. Ask for each `table_index` in `oids` in turn, with
 * `*next_row` at 0 for the first. The DEFAULT of a domain's column is given as CAST(expression AS
 * domain).
 */
char *columns_build_batch_query(const uint32_t *oids, size_t count);
struct relation *columns_parse_next_relation(const PGresult *result, size_t table_index,
                                             int *next_row, const char *schema, const char *name);

/* The query for columns_annotate_relation(), for a streamed relation of table `oid`. The caller
 * frees it. */
char *columns_build_annotation_query(uint32_t oid, const struct relation *relation);

/*
 * Resolves each column's type by the OID in the Relation message, since the table's may have
 * changed since. NOT NULL and DEFAULT are not in the WAL, so they are those of the present column
 * of the same name, as in Debezium.
 */
void columns_annotate_relation(const PGresult *result, struct relation *relation);
