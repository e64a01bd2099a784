/* An ordered list of keys with values, which owns its strings. Keys may repeat. */
#pragma once

#include <stddef.h>

struct string_pair {
    char *key;
    char *value;
};

/* All zeros is an empty list. */
struct string_pair_list {
    struct string_pair *items;
    size_t count;
};

void string_pair_list_add(struct string_pair_list *list, const char *key, const char *value);
void string_pair_list_deinit(struct string_pair_list *list);
