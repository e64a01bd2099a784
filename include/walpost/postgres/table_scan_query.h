/* The query for one table's rows: the columns and rows that its publication sends, in order. */
#pragma once

#include "walpost/postgres/inspection.h"

/* Zeroed, it is safe to release. */
struct table_scan_query {
    char *from_clause; /* FROM and WHERE */
    char *select_sql;  /* the whole query, whose order has no ties */
    char *description; /* the order and the filter, in words */
};

/* ERROR_USAGE if neither the table nor --order-by gives an order. Release `query` either way. */
[[nodiscard]] bool table_scan_query_init(struct table_scan_query *query, PGconn *conn,
                                         const struct config *config,
                                         const struct outbox_table *table, struct error *err);
void table_scan_query_deinit(struct table_scan_query *query);
