#include "walpost/observability/printable.h"

#include "walpost/util/utf8.h"

static bool is_printable(unsigned code_point)
{
    static const unsigned unsafe_ranges[][2] = {
        {0x00, 0x08}, {0x0A, 0x1F}, {0x7F, 0x9F}, {0x2028, 0x202E}, {0x2066, 0x2069}};
    for (size_t i = 0; i < ARRAY_LENGTH(unsafe_ranges); i++)
        if (code_point >= unsafe_ranges[i][0] && code_point <= unsafe_ranges[i][1])
            return false;
    return true;
}

void printable_append_bytes(struct buffer *out, struct bytes text, const char *line_break)
{
    for (size_t offset = 0; offset < text.size;) {
        const char *cursor = text.data + offset;
        size_t length = utf8_get_char_length(cursor, text.data + text.size);
        bool is_safe = length > 0 && is_printable(utf8_decode_char(cursor, length));
        if (is_safe)
            buffer_append(out, cursor, length);
        else if (*cursor == '\n')
            buffer_append_string(out, line_break);
        else
            buffer_printf(out, "\\x%02x", (unsigned char)*cursor);
        offset += is_safe ? length : 1;
    }
}
