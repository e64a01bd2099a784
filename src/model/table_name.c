#include "walpost/model/table_name.h"

#include "walpost/util/string.h"
#include "walpost/util/string_syntax.h"

#include <ctype.h>

/* Returns the position after the identifier. */
static const char *read_unquoted_identifier(const char *text, struct buffer *identifier)
{
    for (unsigned char c; (c = (unsigned char)*text); text++) {
        if (!(isalpha(c) || c == '_' || c >= 0x80 ||
              (identifier->size > 0 && (isdigit(c) || c == '$'))))
            break;
        char lower = (char)tolower(c);
        buffer_append(identifier, &lower, 1);
    }
    return text;
}

static char *read_identifier(const char **text)
{
    AUTO(buffer) struct buffer identifier = {};
    const char *start = *text + strspn(*text, " \t");
    const char *end = *start == '"' ? string_unquote(start, &identifier)
                                    : read_unquoted_identifier(start, &identifier);
    if (!end || identifier.size == 0)
        return nullptr;
    *text = end + strspn(end, " \t");
    return buffer_take_string(&identifier);
}

bool table_name_parse(const char *text, struct table_name *out, struct error *err)
{
    const char *cursor = text;
    *out = (struct table_name){.text = string_copy(text), .name = read_identifier(&cursor)};
    if (out->name && *cursor == '.') {
        cursor++;
        out->schema = out->name;
        out->name = read_identifier(&cursor);
    }
    if (out->name && !*cursor)
        return true;
    error_write(err, ERROR_USAGE, "--table %s is not a valid table name", text);
    return error_set_hint(err, "Write it as in SQL: outbox, shop.outbox or \"Shop\".\"Outbox\".");
}

void table_name_deinit(struct table_name *name)
{
    free(name->text);
    free(name->schema);
    free(name->name);
    *name = (struct table_name){};
}

bool table_name_list_add(struct table_name_list *list, const char *text, struct error *err)
{
    list->items = memory_resize(list->items, list->count + 1, sizeof(*list->items));
    return table_name_parse(text, &list->items[list->count++], err);
}

void table_name_list_deinit(struct table_name_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        table_name_deinit(&list->items[i]);
    free(list->items);
    *list = (struct table_name_list){};
}
