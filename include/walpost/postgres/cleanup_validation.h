/* Whether --after-publish can work: columns, values, privileges, replica identity and indexes. */
#pragma once

#include "walpost/postgres/columns.h"
#include "walpost/postgres/connection.h"

/* Changes nothing. False only if the server could not be queried. With `keep`, adds nothing. */
[[nodiscard]] bool cleanup_validate_tables(PGconn *conn, const struct config *config,
                                           const struct outbox_table *tables, size_t table_count,
                                           struct diagnostics *diagnostics, struct error *err);
