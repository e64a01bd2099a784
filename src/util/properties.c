#include "walpost/util/properties.h"

#include "walpost/util/utf8.h"

#include <ctype.h>
#include <stdint.h>

static constexpr int END_OF_INPUT = -1;

static int peek_byte(const struct properties *properties)
{
    return properties->remaining.size > 0 ? (unsigned char)properties->remaining.data[0]
                                          : END_OF_INPUT;
}

static bool consume_literal(struct properties *properties, const char *text)
{
    size_t size = strlen(text);
    if (properties->remaining.size < size || memcmp(properties->remaining.data, text, size) != 0)
        return false;
    properties->remaining =
        (struct bytes){properties->remaining.data + size, properties->remaining.size - size};
    return true;
}

static char consume_byte(struct properties *properties)
{
    properties->remaining.size--;
    return *properties->remaining.data++;
}

static bool is_whitespace(int c)
{
    return c == ' ' || c == '\t' || c == '\f';
}

static bool is_at_line_end(const struct properties *properties)
{
    return peek_byte(properties) == END_OF_INPUT || peek_byte(properties) == '\r' ||
           peek_byte(properties) == '\n';
}

static bool consume_line_end(struct properties *properties)
{
    bool is_consumed = consume_literal(properties, "\r\n") || consume_literal(properties, "\n") ||
                       consume_literal(properties, "\r");
    properties->completed_line_count += is_consumed;
    return is_consumed;
}

/* The next byte of the logical line, which continues after a trailing backslash. */
static int peek_logical_byte(struct properties *properties)
{
    while (peek_byte(properties) == '\\' &&
           (properties->remaining.size == 1 || properties->remaining.data[1] == '\r' ||
            properties->remaining.data[1] == '\n')) {
        consume_byte(properties);
        consume_line_end(properties);
        while (is_whitespace(peek_byte(properties)))
            consume_byte(properties);
    }
    return is_at_line_end(properties) ? END_OF_INPUT : peek_byte(properties);
}

static void skip_whitespace(struct properties *properties)
{
    while (is_whitespace(peek_logical_byte(properties)))
        consume_byte(properties);
}

static bool read_utf16_unit(struct properties *properties, uint32_t *unit)
{
    char digits[5] = {};
    for (size_t i = 0; i < 4; i++) {
        if (!isxdigit(peek_logical_byte(properties)))
            return false;
        digits[i] = consume_byte(properties);
    }
    *unit = (uint32_t)strtoul(digits, nullptr, 16);
    return true;
}

static bool read_code_point(struct properties *properties, struct buffer *out)
{
    uint32_t code, low;
    if (!read_utf16_unit(properties, &code) || (code & 0xFC00) == 0xDC00)
        return false;
    if ((code & 0xFC00) == 0xD800) {
        if (peek_logical_byte(properties) == END_OF_INPUT || !consume_literal(properties, "\\u") ||
            !read_utf16_unit(properties, &low) || (low & 0xFC00) != 0xDC00)
            return false;
        code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    char encoded[4];
    buffer_append(out, encoded, (size_t)(utf8_encode_char(encoded, code) - encoded));
    return true;
}

static bool read_unescaped(struct properties *properties, bool is_key, struct buffer *out)
{
    static const char escape_letters[] = "tnrf", control_characters[] = "\t\n\r\f";
    out->size = 0;
    buffer_reserve(out, 0);
    for (int next; (next = peek_logical_byte(properties)) != END_OF_INPUT;) {
        if (is_key && (is_whitespace(next) || next == '=' || next == ':'))
            break;
        if (consume_literal(properties, "\\u")) {
            if (!read_code_point(properties, out))
                return false;
            continue;
        }
        bool is_escaped = consume_literal(properties, "\\");
        char c = consume_byte(properties);
        const char *letter = is_escaped && c ? strchr(escape_letters, c) : nullptr;
        buffer_append(out, letter ? &control_characters[letter - escape_letters] : &c, 1);
    }
    return true;
}

static void skip_to_entry(struct properties *properties)
{
    consume_literal(properties, "\xEF\xBB\xBF");
    do {
        skip_whitespace(properties);
        if (peek_byte(properties) == '#' || peek_byte(properties) == '!')
            while (!is_at_line_end(properties))
                consume_byte(properties);
    } while (consume_line_end(properties));
}

bool properties_read_next(struct properties *properties)
{
    properties->is_malformed = false;
    skip_to_entry(properties);
    if (peek_byte(properties) == END_OF_INPUT)
        return false;
    properties->line_number = properties->completed_line_count + 1;
    if (read_unescaped(properties, true, &properties->key)) {
        skip_whitespace(properties);
        if (consume_literal(properties, "=") || consume_literal(properties, ":"))
            skip_whitespace(properties);
        if (read_unescaped(properties, false, &properties->value))
            return true;
    }
    properties->is_malformed = true;
    return false;
}

bool properties_check_end(const struct properties *properties, struct error *err)
{
    if (!properties->is_malformed)
        return true;
    error_write(err, ERROR_USAGE, "line %zu has a malformed \\u escape", properties->line_number);
    return error_set_hint(err, "Write a backslash as \\\\.");
}

void properties_deinit(struct properties *properties)
{
    buffer_deinit(&properties->key);
    buffer_deinit(&properties->value);
}
