/* Analyses --row-filter with the planner, which needs no privilege on the table and runs nothing.
 */
#pragma once

#include "walpost/postgres/catalog.h"
#include "walpost/util/buffer.h"

/* Adds `filter` in parentheses. */
void row_filter_append_sql(const char *filter, struct buffer *sql);

/*
 * Sets `filter_differs` and `filter_drops_null_key` in each of the catalog's tables. ERROR_SETUP if
 * Postgres cannot parse the flag for a table that has a filter.
 */
[[nodiscard]] bool row_filter_analyze(PGconn *conn, const struct config *config,
                                      struct catalog *catalog, struct error *err);
