#include "walpost/util/string_syntax.h"

#include "walpost/util/string.h"

#include <ctype.h>

struct bytes bytes_trim(struct bytes text)
{
    for (; text.size > 0 && isspace((unsigned char)*text.data); text.size--)
        text.data++;
    while (text.size > 0 && isspace((unsigned char)text.data[text.size - 1]))
        text.size--;
    return text;
}

char *string_copy_trimmed(const char *text, size_t size)
{
    struct bytes trimmed = bytes_trim((struct bytes){text, size});
    return string_format("%.*s", (int)trimmed.size, trimmed.data);
}

const char *string_unquote(const char *opening_quote, struct buffer *out)
{
    for (const char *cursor = opening_quote + 1; *cursor; cursor++) {
        if (*cursor == *opening_quote && *++cursor != *opening_quote)
            return cursor;
        buffer_append(out, cursor, 1);
    }
    return nullptr;
}
