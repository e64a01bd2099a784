/* Converts text from a database's encoding to UTF-8, by a table of that encoding's characters. */
#pragma once

#include "walpost/model/row.h"
#include "walpost/util/buffer.h"

/* Immutable once its characters are added. */
struct charset;

/* ASCII is implied. */
struct charset *charset_new(const char *encoding);
void charset_free(struct charset *charset);
DEFINE_AUTO(charset, struct charset *, charset_free)

/* Returns false unless `stored` has only bytes from 0x80 up, and `utf8` has 1 to 7 bytes. */
[[nodiscard]] bool charset_add_character(struct charset *charset, struct bytes stored,
                                         struct bytes utf8);

/*
 * The name in UTF-8, with U+FFFD for what has no equivalent. It is `name` itself if `charset` is
 * nullptr, and otherwise replaces the contents of `out`.
 */
const char *charset_convert_name(const struct charset *charset, const char *name,
                                 struct buffer *out);

/* Holds the last converted row. All zeros is empty. */
struct converted_row {
    struct buffer text;
    struct bytes *values;
    size_t value_capacity;
    struct buffer invalid_reason;
};

/*
 * Moves `row->values` to `row->stored_values`, and points it into `storage`. A value that cannot
 * be converted keeps its stored bytes, and sets `row->invalid_reason`.
 */
void charset_convert_row(const struct charset *charset, struct row *row,
                         struct converted_row *storage);
void converted_row_deinit(struct converted_row *storage);
