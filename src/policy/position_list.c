#include "walpost/policy/position_list.h"

#include "walpost/util/memory.h"

#include <string.h>

void position_list_deinit(struct position_list *list)
{
    for (size_t i = list->start_index; i < list->end_index; i++)
        free(list->entries[i].reason);
    free(list->entries);
    *list = (struct position_list){};
}

void position_list_append(struct position_list *list, struct position_entry entry)
{
    if (list->start_index > 0) {
        list->end_index -= list->start_index;
        memmove(list->entries, list->entries + list->start_index, list->end_index * sizeof(entry));
        list->start_index = 0;
    }
    if (list->end_index == list->capacity) {
        list->capacity = 2 * list->capacity + 16;
        list->entries = memory_resize(list->entries, list->capacity, sizeof(entry));
    }
    list->entries[list->end_index++] = entry;
}

static int compare_entries(const void *left, const void *right)
{
    struct position a = ((const struct position_entry *)left)->position;
    struct position b = ((const struct position_entry *)right)->position;
    return position_is_before(b, a) - position_is_before(a, b);
}

void position_list_sort(struct position_list *list)
{
    if (list->entries)
        qsort(list->entries + list->start_index, list->end_index - list->start_index,
              sizeof(*list->entries), compare_entries);
}

const struct position_entry *position_list_find_next(const struct position_list *list,
                                                     struct position position)
{
    size_t low = list->start_index, high = list->end_index;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (position_is_before(list->entries[middle].position, position))
            low = middle + 1;
        else
            high = middle;
    }
    return low < list->end_index ? &list->entries[low] : nullptr;
}

const struct position_entry *position_list_find(const struct position_list *list,
                                                struct position position)
{
    const struct position_entry *entry = position_list_find_next(list, position);
    return entry && position_equal(entry->position, position) ? entry : nullptr;
}

void position_list_remove_up_to(struct position_list *list, struct position position)
{
    while (list->start_index < list->end_index &&
           !position_is_before(position, list->entries[list->start_index].position))
        free(list->entries[list->start_index++].reason);
    if (list->entries && list->start_index == list->end_index)
        position_list_deinit(list);
}
