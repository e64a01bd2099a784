/* The files in sql/, fitted to one table. */
#pragma once

#include "walpost/model/config.h"
#include "walpost/util/error.h"

/*
 * The statements that create an outbox table and its functions, for one transaction. `schema` and
 * `name` are as the catalog would hold them, with no quotes. The functions take their defaults from
 * --slot and --messages, and --partition-by-day chooses the table. The function that emits logical
 * messages is there only with --messages. The caller frees the text. NULL and ERROR_USAGE if the
 * functions cannot be named after the table.
 */
char *outbox_schema_build_sql(const struct config *config, const char *schema, const char *name,
                              struct error *err);
