/* The statements that create and alter the publication. */
#pragma once

#include "walpost/postgres/catalog.h"
#include "walpost/util/buffer.h"

/* Each adds statements to `sql`, every one ending with a semicolon and a line feed. */
void publication_append_create_sql(const struct config *config, const struct catalog *catalog,
                                   struct buffer *sql);
/* Adds `table` with --row-filter, after taking it out if it is in. */
void publication_append_add_table_sql(const struct config *config,
                                      const struct catalog_table *table, struct buffer *sql);
void publication_append_set_option_sql(const struct config *config, const char *option,
                                       struct buffer *sql);
/* Adds inserts to what it publishes. */
void publication_append_publish_inserts_sql(const struct config *config,
                                            const struct catalog *catalog, struct buffer *sql);
