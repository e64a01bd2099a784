/* Splits and unescapes lines of COPY's text format in place, with no allocation. */
#include "walpost/protocol/copy_text.h"

static char unescape_character(char letter)
{
    static const char letters[] = "bfnrtv";
    const char *found = memchr(letters, letter, sizeof(letters) - 1);
    if (!found)
        return letter;
    return "\b\f\n\r\t\v"[found - letters];
}

static struct bytes read_value(char *start, const char *end)
{
    char *out = memchr(start, '\\', (size_t)(end - start));
    if (!out)
        return (struct bytes){start, (size_t)(end - start)};
    if (end - start == 2 && start[0] == '\\' && start[1] == 'N')
        return (struct bytes){};
    for (const char *in = out; in < end; in++) {
        if (*in == '\\' && in + 1 < end)
            *out++ = unescape_character(*++in);
        else
            *out++ = *in;
    }
    return (struct bytes){start, (size_t)(out - start)};
}

bool copy_text_split_line(char *line, size_t size, struct bytes *values, size_t value_count)
{
    if (size == 0 || line[size - 1] != '\n')
        return false;
    char *line_end = line + size - 1;
    for (size_t i = 0; i < value_count; i++) {
        char *tab = memchr(line, '\t', (size_t)(line_end - line));
        values[i] = read_value(line, tab ? tab : line_end);
        if (!tab)
            return i + 1 == value_count;
        line = tab + 1;
    }
    return false;
}
