/* Standard output. Commands do not check each write; `main` checks once, before exit. */
#pragma once

#include "walpost/util/error.h"

enum output_result {
    OUTPUT_WRITTEN,
    OUTPUT_CLOSED, /* EPIPE: the reader has exited, as `head` does. This is not a failure. */
    OUTPUT_FAILED,
};

/* Reports on everything printed since the last call. Writes `err` only for OUTPUT_FAILED. */
[[nodiscard]] enum output_result output_flush(struct error *err);

/*
 * Prints `format`, replacing each % with the next argument, a string in which each of
 * `special_characters` is escaped with a backslash.
 */
void output_print_escaped(const char *special_characters, const char *format, ...);
