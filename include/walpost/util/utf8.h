/* Validates, decodes and encodes UTF-8. The per-character functions are inline. */
#pragma once

#include "walpost/util/bytes.h"

bool utf8_is_valid(struct bytes text);

/* The longest prefix of `text`, of at most `max_size` bytes, that ends on a character boundary. */
struct bytes utf8_truncate(struct bytes text, size_t max_size);

/* The length of the valid character at `cursor`, which is before `end`, or 0. */
static inline size_t utf8_get_char_length(const char *cursor, const char *end)
{
    const unsigned char *text = (const unsigned char *)cursor;
    if (text[0] < 0x80)
        return 1;
    size_t length = text[0] < 0xE0 ? 2 : text[0] < 0xF0 ? 3 : 4;
    if (text[0] < 0xC2 || text[0] > 0xF4 || (size_t)(end - cursor) < length)
        return 0;
    /* The second byte rules out overlong forms, surrogates and code points above U+10FFFF. */
    unsigned min_second_byte = text[0] == 0xE0 ? 0xA0 : text[0] == 0xF0 ? 0x90 : 0x80;
    unsigned max_second_byte = text[0] == 0xED ? 0x9F : text[0] == 0xF4 ? 0x8F : 0xBF;
    if (text[1] < min_second_byte || text[1] > max_second_byte)
        return 0;
    for (size_t i = 2; i < length; i++)
        if ((text[i] & 0xC0) != 0x80)
            return 0;
    return length;
}

/* The code point of the character at `cursor`, whose utf8_get_char_length() is `length`. */
static inline unsigned utf8_decode_char(const char *cursor, size_t length)
{
    unsigned code_point = (unsigned char)cursor[0] & (length == 1 ? 0x7FU : 0x7FU >> length);
    for (size_t i = 1; i < length; i++)
        code_point = code_point << 6 | ((unsigned char)cursor[i] & 0x3FU);
    return code_point;
}

/* Writes `code_point`, which must not be a surrogate, at `out`. Returns the end of its bytes. */
static inline char *utf8_encode_char(char *out, unsigned code_point)
{
    static const unsigned char lead_bytes[] = {0x00, 0xC0, 0xE0, 0xF0};
    int continuation_count = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    *out++ = (char)(lead_bytes[continuation_count] | code_point >> 6 * continuation_count);
    while (continuation_count-- > 0)
        *out++ = (char)(0x80 | (code_point >> 6 * continuation_count & 0x3F));
    return out;
}
