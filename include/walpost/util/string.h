/* Heap-allocated strings and lists of them. Out of memory aborts. */
#pragma once

#include "walpost/util/memory.h"

#include <stdarg.h>

DEFINE_AUTO(string, char *, free)

/* Returns NULL if `string` is NULL. */
char *string_copy(const char *string);
char *string_format(const char *format, ...) PRINTF(1, 2);
char *string_vformat(const char *format, va_list arguments) PRINTF(1, 0);

/* An owned list of strings. All zeros is an empty list. */
struct string_list {
    char **items;
    size_t count;
};

void string_list_add(struct string_list *list, const char *string);
void string_list_deinit(struct string_list *list);
static inline void auto_string_list(struct string_list *list)
{
    string_list_deinit(list);
}
