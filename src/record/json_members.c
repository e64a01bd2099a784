/*
 * Validates JSON by RFC 8259, in one pass and without recursion. Each skip_ function returns the
 * end of its token, or nullptr on a syntax error.
 */
#include "walpost/record/json_members.h"

#include "walpost/record/json_text.h"
#include "walpost/util/simd.h"
#include "walpost/util/utf8.h"

#define STRINGIFY(value) #value
#define EXPAND_AND_STRINGIFY(value) STRINGIFY(value)

static inline const char *skip_whitespace(const char *cursor, const char *end)
{
    while (cursor < end && *cursor <= ' ' &&
           (*cursor == ' ' || *cursor == '\n' || *cursor == '\r' || *cursor == '\t'))
        cursor++;
    return cursor;
}

static inline bool is_next_char(const char *cursor, const char *end, char expected)
{
    return cursor < end && *cursor == expected;
}

static inline const char *skip_string(const char *cursor, const char *end)
{
    if (!is_next_char(cursor, end, '"'))
        return nullptr;
    for (cursor++; cursor < end;) {
        if ((size_t)(end - cursor) >= SIMD_BLOCK_SIZE) {
            uint32_t special_mask = simd_match_byte(cursor, '"') | simd_match_byte(cursor, '\\') |
                                    simd_match_non_printable(cursor);
            cursor += simd_find_first_bit(special_mask);
            if (!special_mask)
                continue;
        }
        if (*cursor == '"')
            return cursor + 1;
        if (*cursor == '\\') {
            if (json_text_decode_escape(&cursor, end) < 0)
                return nullptr;
            continue;
        }
        size_t length = (signed char)*cursor >= ' ' ? 1
                        : (*cursor & 0x80)          ? utf8_get_char_length(cursor, end)
                                                    : 0;
        if (length == 0)
            return nullptr;
        cursor += length;
    }
    return nullptr;
}

static inline const char *skip_digits(const char *cursor, const char *end)
{
    const char *start = cursor;
    while (cursor < end && *cursor >= '0' && *cursor <= '9')
        cursor++;
    return cursor > start ? cursor : nullptr;
}

static const char *skip_number(const char *cursor, const char *end)
{
    cursor += is_next_char(cursor, end, '-');
    cursor = is_next_char(cursor, end, '0') ? cursor + 1 : skip_digits(cursor, end);
    if (cursor && is_next_char(cursor, end, '.'))
        cursor = skip_digits(cursor + 1, end);
    if (cursor && (is_next_char(cursor, end, 'e') || is_next_char(cursor, end, 'E'))) {
        cursor++;
        cursor = skip_digits(
            cursor + (is_next_char(cursor, end, '+') || is_next_char(cursor, end, '-')), end);
    }
    return cursor;
}

static inline const char *skip_literal(const char *cursor, const char *end, const char *literal)
{
    size_t size = strlen(literal);
    return (size_t)(end - cursor) >= size && memcmp(cursor, literal, size) == 0 ? cursor + size
                                                                                : nullptr;
}

static inline const char *skip_scalar(const char *cursor, const char *end)
{
    switch (cursor < end ? *cursor : 0) {
    case '"':
        return skip_string(cursor, end);
    case 't':
        return skip_literal(cursor, end, "true");
    case 'f':
        return skip_literal(cursor, end, "false");
    case 'n':
        return skip_literal(cursor, end, "null");
    default:
        return skip_number(cursor, end);
    }
}

/* Advances from the end of a name to the start of its value. */
static inline const char *skip_colon(const char *cursor, const char *end)
{
    cursor = cursor ? skip_whitespace(cursor, end) : end;
    return is_next_char(cursor, end, ':') ? skip_whitespace(cursor + 1, end) : nullptr;
}

static const char *skip_value(const char *cursor, const char *end, const char **invalid_reason)
{
    char closing_brackets[JSON_MAX_DEPTH - 1];
    size_t depth = 0;
    while (cursor) {
        bool is_container_start = is_next_char(cursor, end, '{') || is_next_char(cursor, end, '[');
        if (is_container_start && depth == sizeof closing_brackets) {
            *invalid_reason = "is nested more than " EXPAND_AND_STRINGIFY(JSON_MAX_DEPTH) " deep";
            return nullptr;
        }
        if (is_container_start)
            closing_brackets[depth++] = *cursor++ == '{' ? '}' : ']';
        else if (!(cursor = skip_scalar(cursor, end)))
            return nullptr;

        for (; depth > 0; cursor++, depth--, is_container_start = false) {
            cursor = skip_whitespace(cursor, end);
            if (!is_next_char(cursor, end, closing_brackets[depth - 1]))
                break;
        }
        if (depth == 0)
            return cursor;
        if (!is_container_start && !is_next_char(cursor, end, ','))
            return nullptr;
        cursor = skip_whitespace(cursor + !is_container_start, end);
        if (closing_brackets[depth - 1] == '}')
            cursor = skip_colon(skip_string(cursor, end), end);
    }
    return nullptr;
}

struct json_member_iterator json_members_begin(struct bytes json)
{
    return (struct json_member_iterator){.cursor = json.data, .end = json.data + json.size};
}

bool json_members_read_next(struct json_member_iterator *iterator, struct bytes *name,
                            struct bytes *value)
{
    const char *end = iterator->end;
    const char *cursor = skip_whitespace(iterator->cursor, end);
    bool is_first = !iterator->started;
    if (is_first && !is_next_char(cursor, end, '{')) {
        iterator->invalid_reason = "is not a JSON object";
        return false;
    }
    iterator->started = true;
    iterator->invalid_reason = "is not valid JSON";
    cursor = skip_whitespace(cursor + is_first, end);
    if (is_next_char(cursor, end, '}')) {
        if (skip_whitespace(cursor + 1, end) == end)
            iterator->invalid_reason = nullptr;
        return false;
    }
    if (!is_first && !is_next_char(cursor, end, ','))
        return false;

    const char *name_start = skip_whitespace(cursor + !is_first, end);
    const char *name_end = skip_string(name_start, end);
    const char *value_start = skip_colon(name_end, end);
    const char *value_end = skip_value(value_start, end, &iterator->invalid_reason);
    if (!value_end)
        return false;
    *name = (struct bytes){name_start, (size_t)(name_end - name_start)};
    *value = (struct bytes){value_start, (size_t)(value_end - value_start)};
    iterator->cursor = value_end;
    iterator->invalid_reason = nullptr;
    return true;
}
