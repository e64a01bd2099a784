/* Extracts the id and digest by which cleanup finds a row. Used on the loop's thread. */
#pragma once

#include "walpost/postgres/cleanup_executor.h"

struct row_identifier;

struct row_identifier *row_identifier_new(const struct record_template *template);
void row_identifier_free(struct row_identifier *identifier);

/*
 * Fills in `out` but for its strings, which it returns until the next call: the id with its
 * terminator, then any `key_candidates`. That is NULL, after a warning, for a row that has no
 * usable id. The table in `out` lives as long as `identifier`.
 */
struct bytes row_identifier_identify(struct row_identifier *identifier, const struct row *row,
                                     struct cleanup_row *out);
