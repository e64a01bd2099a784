/* A list of events that is sorted by position. All zeros is an empty list. */
#pragma once

#include "walpost/model/position.h"

#include <stddef.h>

struct position_entry {
    struct position position;
    int64_t commit_time_us;
    char *reason; /* owned by the list; may be nullptr */
};

struct position_list {
    struct position_entry *entries;
    size_t start_index; /* the entries before it are removed */
    size_t end_index;
    size_t capacity;
};

void position_list_deinit(struct position_list *list);

/* position_list_sort() must follow, before any other function is called. */
void position_list_append(struct position_list *list, struct position_entry entry);
void position_list_sort(struct position_list *list);

/* The first entry at or after `position`, or nullptr. */
const struct position_entry *position_list_find_next(const struct position_list *list,
                                                     struct position position);

/* The entry at `position`, or nullptr. */
const struct position_entry *position_list_find(const struct position_list *list,
                                                struct position position);

void position_list_remove_up_to(struct position_list *list, struct position position);
