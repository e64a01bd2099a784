/* Escapes arbitrary bytes for a terminal or a log. */
#pragma once

#include "walpost/util/buffer.h"

/*
 * Appends `text` as valid UTF-8. Invalid bytes, control characters and those that break or reorder
 * a line become \xNN, except that a line feed becomes `line_break`.
 */
void printable_append_bytes(struct buffer *out, struct bytes text, const char *line_break);

static inline void printable_append_string(struct buffer *out, const char *text,
                                           const char *line_break)
{
    printable_append_bytes(out, bytes_from_string(text), line_break);
}
