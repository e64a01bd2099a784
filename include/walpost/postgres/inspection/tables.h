/* The outbox tables of an inspection: their columns, and their indexes by OID and by name. */
#pragma once

#include "walpost/postgres/inspection.h"

/* `columns` is the result of columns_build_batch_query() for the tables of `catalog`. */
void inspection_init_tables(struct inspection *inspection, const struct config *config,
                            const struct catalog *catalog, const struct baseline *baseline,
                            const PGresult *columns);
void inspection_deinit_tables(struct inspection *inspection);
