/* Reads the rows that are in the outbox tables, from one snapshot, in an order that repeats. */
#pragma once

#include "walpost/postgres/inspection.h"

struct table_scan;

/*
 * Tries each table's query, with --where, --order-by and the row filter, and logs the order. `conn`
 * and `inspection` must outlive the scan. Fails with ERROR_USAGE if the flags are at fault.
 */
struct table_scan *table_scan_new(PGconn *conn, const struct config *config,
                                  const struct inspection *inspection, struct error *err);
void table_scan_free(struct table_scan *scan);
DEFINE_AUTO(table_scan, struct table_scan *, table_scan_free)

/*
 * Starts a read-only transaction, in an exported `snapshot` or with NULL at the present. From here
 * on only the scan may use its connection. It opens a second one, to see when DDL waits for its
 * locks.
 */
[[nodiscard]] bool table_scan_begin(struct table_scan *scan, const char *snapshot,
                                    struct error *err);

/* How many rows there are. Reads the tables, and only before the first row. */
[[nodiscard]] bool table_scan_count_rows(struct table_scan *scan, uint64_t *row_count,
                                         struct error *err);

/* Returns the next row, valid until the next call, or a NULL relation at the end. Blocks. */
[[nodiscard]] bool table_scan_read_row(struct table_scan *scan, struct row *row, struct error *err);

/* The next row will be the one that followed the first `row_count`. */
void table_scan_rewind(struct table_scan *scan, uint64_t row_count);
