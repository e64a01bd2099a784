/*
 * Escapes, compacts and unescapes JSON text. Printable ASCII is processed in SIMD blocks, and other
 * bytes one character at a time. docs/tuning.md has the measured gain.
 */
#include "walpost/record/json_text.h"

#include "walpost/util/simd.h"
#include "walpost/util/utf8.h"

static constexpr int MAX_ESCAPE_LENGTH = 6; /* for each byte of input */

static bool is_surrogate(unsigned unit)
{
    return unit >= 0xD800 && unit <= 0xDFFF;
}

/* Writes one UTF-16 unit of a string. */
static char *write_utf16_unit(char *out, unsigned unit)
{
    static const char letters[0x60] = {['"'] = '"',  ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f',
                                       ['\n'] = 'n', ['\r'] = 'r',  ['\t'] = 't'};
    bool has_short_escape = unit < sizeof letters && letters[unit];
    if (!has_short_escape && unit >= ' ' && !is_surrogate(unit))
        return utf8_encode_char(out, unit);
    *out++ = '\\';
    if (has_short_escape) {
        *out++ = letters[unit];
        return out;
    }
    *out++ = 'u';
    for (int shift = 12; shift >= 0; shift -= 4)
        *out++ = "0123456789ABCDEF"[unit >> shift & 0xF];
    return out;
}

/* Writes the character at `*in`, escaped, and advances `*in`. Returns nullptr if not UTF-8. */
static inline char *write_character(char *out, const char **in, const char *end)
{
    const unsigned char *text = (const unsigned char *)*in;
    if (text[0] >= ' ' && text[0] < 0x80 && text[0] != '"' && text[0] != '\\') {
        *out++ = *(*in)++;
        return out;
    }
    size_t length = utf8_get_char_length(*in, end);
    *in += length;
    if (length == 0)
        return nullptr;
    if (length == 1)
        return write_utf16_unit(out, text[0]);
    if (length < 4) {
        for (size_t i = 0; i < length; i++)
            *out++ = (char)text[i];
        return out;
    }
    unsigned code = utf8_decode_char((const char *)text, 4);
    return write_utf16_unit(write_utf16_unit(out, 0xD7C0 + (code >> 10)), 0xDC00 + (code & 0x3FF));
}

/*
 * An input from which two whole blocks can always be read: near its end, the remaining bytes are
 * copied to `padded`. The padding is NULs, which simd_match_non_printable() matches, so it is never
 * output.
 */
struct block_reader {
    const char *cursor;
    const char *end;
    bool is_padded;
    char padded[4 * SIMD_BLOCK_SIZE];
};

static inline bool block_reader_refill(struct block_reader *reader)
{
    size_t remaining = (size_t)(reader->end - reader->cursor);
    if (remaining < 2 * SIMD_BLOCK_SIZE && remaining > 0 && !reader->is_padded) {
        memset(reader->padded, 0, sizeof reader->padded);
        reader->cursor = memcpy(reader->padded, reader->cursor, remaining);
        reader->end = reader->cursor + remaining;
        reader->is_padded = true;
    }
    return remaining > 0;
}

static void block_reader_init(struct block_reader *reader, struct bytes text)
{
    reader->cursor = text.data;
    reader->end = text.data + text.size;
    reader->is_padded = false;
}

bool json_text_quote(struct buffer *out, struct bytes text)
{
    struct block_reader in;
    block_reader_init(&in, text);
    char *output = buffer_reserve(out, text.size * MAX_ESCAPE_LENGTH + 2 * SIMD_BLOCK_SIZE);
    *output++ = '"';
    while (block_reader_refill(&in)) {
        const char *block = in.cursor;
        uint32_t special_mask = simd_match_non_printable(block);
        uint32_t escape_mask = (simd_match_byte(block, '"') | simd_match_byte(block, '\\')) &
                               simd_mask_before_first(special_mask);
        size_t copied_count = 0;
        for (; escape_mask; escape_mask &= escape_mask - 1) {
            size_t next = simd_find_first_bit(escape_mask);
            output = simd_copy_block(output, block + copied_count, next - copied_count);
            *output++ = '\\';
            copied_count = next;
        }
        output = simd_copy_block(output, block + copied_count,
                                 simd_find_first_bit(special_mask) - copied_count);
        in.cursor += simd_find_first_bit(special_mask);
        while (special_mask && in.cursor < in.end && (signed char)*in.cursor < ' ')
            if (!(output = write_character(output, &in.cursor, in.end)))
                return false;
    }
    *output++ = '"';
    out->size = (size_t)(output - out->data);
    return true;
}

static int parse_hex_digit(char digit)
{
    if (digit >= '0' && digit <= '9')
        return digit - '0';
    digit |= 0x20;
    return digit >= 'a' && digit <= 'f' ? digit - 'a' + 10 : -1;
}

int json_text_decode_escape(const char **cursor, const char *end)
{
    static const char letters[] = "\"\\/bfnrt";
    const char *text = *cursor;
    if (end - text < 2)
        return -1;
    const char *letter = memchr(letters, text[1], sizeof letters - 1);
    if (letter) {
        *cursor += 2;
        return "\"\\/\b\f\n\r\t"[letter - letters];
    }
    if (text[1] != 'u' || end - text < 6)
        return -1;
    int unit = 0;
    for (int i = 2; i < 6; i++) {
        if (parse_hex_digit(text[i]) < 0)
            return -1;
        unit = unit * 16 + parse_hex_digit(text[i]);
    }
    *cursor += 6;
    return unit;
}

/* Bit N of the result is the XOR of bits 0 to N. It maps a mask of quotes to a mask of strings. */
static inline uint32_t compute_prefix_xor(uint32_t bits)
{
    bits ^= bits << 1;
    bits ^= bits << 2;
    bits ^= bits << 4;
    bits ^= bits << 8;
    return bits ^ bits << 16;
}

bool json_text_compact(struct buffer *out, struct bytes json)
{
    struct block_reader in;
    block_reader_init(&in, json);
    char *output = buffer_reserve(out, json.size * MAX_ESCAPE_LENGTH + 2 * SIMD_BLOCK_SIZE);
    uint32_t in_string = 0; /* all ones or all zeros */
    while (block_reader_refill(&in)) {
        const char *block = in.cursor;
        uint32_t special_mask = simd_match_non_printable(block) | simd_match_byte(block, '\\');
        uint32_t string_mask =
            compute_prefix_xor(simd_match_byte(block, '"') & simd_mask_before_first(special_mask)) ^
            in_string;
        uint32_t space_mask =
            simd_match_byte(block, ' ') & ~string_mask & simd_mask_before_first(special_mask);
        size_t copied_count = 0;
        for (; space_mask; space_mask &= space_mask - 1) {
            output = simd_copy_block(output, block + copied_count,
                                     simd_find_first_bit(space_mask) - copied_count);
            copied_count = simd_find_first_bit(space_mask) + 1;
        }
        output = simd_copy_block(output, block + copied_count,
                                 simd_find_first_bit(special_mask) - copied_count);
        in.cursor += simd_find_first_bit(special_mask);
        in_string = 0U - (string_mask >> (SIMD_BLOCK_SIZE - 1));
        if (!special_mask || in.cursor == in.end)
            continue;

        if (!in_string) {
            in.cursor++;
        } else if (*in.cursor == '\\') {
            int unit = json_text_decode_escape(&in.cursor, in.end);
            output = unit < 0 ? nullptr : write_utf16_unit(output, (unsigned)unit);
        } else {
            do
                output = write_character(output, &in.cursor, in.end);
            while (output && in.cursor < in.end && (signed char)*in.cursor < ' ');
        }
        if (!output)
            return false;
    }
    out->size = (size_t)(output - out->data);
    return true;
}

struct bytes json_text_unquote(struct buffer *storage, struct bytes quoted)
{
    const char *cursor = quoted.data + 1;
    const char *end = quoted.data + quoted.size - 1;
    if (!memchr(cursor, '\\', (size_t)(end - cursor)))
        return (struct bytes){cursor, (size_t)(end - cursor)};

    char *start = buffer_reserve(storage, quoted.size);
    char *output = start;
    while (cursor < end) {
        if (*cursor != '\\') {
            *output++ = *cursor++;
            continue;
        }
        int code = json_text_decode_escape(&cursor, end);
        if (code >= 0xD800 && code < 0xDC00 && *cursor == '\\') {
            int low = json_text_decode_escape(&cursor, end);
            code = low >= 0xDC00 && low <= 0xDFFF ? ((code - 0xD7C0) << 10) + (low & 0x3FF) : -1;
        }
        if (code < 0 || is_surrogate((unsigned)code))
            return (struct bytes){};
        output = utf8_encode_char(output, (unsigned)code);
    }
    storage->size += (size_t)(output - start);
    return (struct bytes){start, (size_t)(output - start)};
}
