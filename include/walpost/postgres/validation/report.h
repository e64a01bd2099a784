/* How the checks of validation.h add their diagnostics. */
#pragma once

#include "walpost/postgres/validation.h"

#define ACCEPT_GAP_HINT                                                                            \
    "`walpost init --accept-gap --existing-rows send` to go on and resend the rows that are in "   \
    "the table (--where narrows them), or with `skip` to accept the loss."

/*
 * Each returns the added diagnostic, valid until the next is added, so that the caller can set its
 * hint. An ERROR_GAP also gets the start of the gap, and validation_set_gap_hint() as its default.
 */
struct error *validation_add_error(const struct validation_context *context, enum error_kind kind,
                                   const char *format, ...) PRINTF(3, 4);
struct error *validation_add_warning(const struct validation_context *context, const char *format,
                                     ...) PRINTF(2, 3);

/* Both are false if `context->baseline` is nullptr. */
bool validation_has_baseline(const struct validation_context *context);
bool validation_is_table_recorded(const struct validation_context *context,
                                  const struct catalog_table *table);
