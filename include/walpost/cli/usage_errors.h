/* Collects the mistakes in flags and arguments, so that all are reported at once. */
#pragma once

#include "walpost/util/error.h"

/* Adds an ERROR_USAGE. `location` and `hint` may be NULL. */
void usage_errors_add(struct diagnostics *usage_errors, const char *location, const char *hint,
                      const char *format, ...) PRINTF(4, 5);
