/* Table names, parsed by the rules of SQL identifiers. */
#pragma once

#include "walpost/util/error.h"

struct table_name {
    char *text;   /* the input to the parser, unchanged */
    char *schema; /* NULL if the name is not qualified */
    char *name;
};

/*
 * Unquoted identifiers fold to lower case. Fails with ERROR_USAGE if `text` is not a table name.
 * The caller releases `out` on failure too.
 */
[[nodiscard]] bool table_name_parse(const char *text, struct table_name *out, struct error *err);

void table_name_deinit(struct table_name *name);
static inline void auto_table_name(struct table_name *name)
{
    table_name_deinit(name);
}

/* All zeros is an empty list. */
struct table_name_list {
    struct table_name *items;
    size_t count;
};

/* Parses `text` and appends it. On failure it still appends an item, with only `text` valid. */
[[nodiscard]] bool table_name_list_add(struct table_name_list *list, const char *text,
                                       struct error *err);
void table_name_list_deinit(struct table_name_list *list);
static inline void auto_table_name_list(struct table_name_list *list)
{
    table_name_list_deinit(list);
}
