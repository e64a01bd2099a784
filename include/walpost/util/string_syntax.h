/* Whitespace trimming and SQL unquoting, for the parsers of flags and settings. */
#pragma once

#include "walpost/util/buffer.h"

/* `text` without leading and trailing whitespace. */
struct bytes bytes_trim(struct bytes text);

/* As bytes_trim(), but returns a copy that the caller frees. */
char *string_copy_trimmed(const char *text, size_t size);

/*
 * Appends the quoted text that starts at `opening_quote` to `out`; a doubled quote is a literal
 * one. Returns the position after the closing quote, or NULL if there is none.
 */
const char *string_unquote(const char *opening_quote, struct buffer *out);
