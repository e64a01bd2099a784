/*
 * Reads the text of java.util.Properties: comments, `=`, `:` or whitespace separators, continued
 * lines and escapes. The text is UTF-8, with any line ends and an optional BOM. As in Java, a value
 * keeps its trailing whitespace.
 */
#pragma once

#include "walpost/util/buffer.h"
#include "walpost/util/error.h"

/* Set `remaining` and leave the others zero; or set `remaining` again to reuse the buffers. */
struct properties {
    struct bytes remaining;
    struct buffer key; /* of the last entry read, unescaped; see buffer_get_string() */
    struct buffer value;
    size_t line_number; /* where that entry starts, from 1 */
    size_t completed_line_count;
    bool is_malformed; /* the result of the last properties_read_next() */
};

/* Reads the next entry. Returns false at the end of the input, or at a malformed \u escape. */
[[nodiscard]] bool properties_read_next(struct properties *properties);

/*
 * Call after properties_read_next() has returned false. Fails with ERROR_USAGE if it stopped at a
 * malformed escape. The message has the line number but none of the text, which may be a secret.
 */
[[nodiscard]] bool properties_check_end(const struct properties *properties, struct error *err);

void properties_deinit(struct properties *properties);
static inline void auto_properties(struct properties *properties)
{
    properties_deinit(properties);
}
