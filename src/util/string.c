#include "walpost/util/string.h"

#include <stdio.h>
#include <string.h>

char *string_copy(const char *string)
{
    if (!string)
        return nullptr;
    char *copy = strdup(string);
    if (!copy)
        abort();
    return copy;
}

char *string_vformat(const char *format, va_list arguments)
{
    char *string;
    if (vasprintf(&string, format, arguments) < 0)
        abort();
    return string;
}

char *string_format(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *string = string_vformat(format, arguments);
    va_end(arguments);
    return string;
}

void string_list_add(struct string_list *list, const char *string)
{
    list->items = memory_resize(list->items, list->count + 1, sizeof(char *));
    list->items[list->count++] = string_copy(string);
}

void string_list_deinit(struct string_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (struct string_list){};
}
