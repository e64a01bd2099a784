#include "walpost/util/string_pair.h"

#include "walpost/util/string.h"

void string_pair_list_add(struct string_pair_list *list, const char *key, const char *value)
{
    list->items = memory_resize(list->items, list->count + 1, sizeof(*list->items));
    list->items[list->count++] =
        (struct string_pair){.key = string_copy(key), .value = string_copy(value)};
}

void string_pair_list_deinit(struct string_pair_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i].key);
        free(list->items[i].value);
    }
    free(list->items);
    *list = (struct string_pair_list){};
}
