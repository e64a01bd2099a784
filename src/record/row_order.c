/* Infers insertion order from the names, types and defaults of a table's columns. */
#include "walpost/record/row_order.h"

#include "walpost/record/field.h"

static bool is_integer(enum field_kind kind)
{
    return kind == FIELD_INT16 || kind == FIELD_INT32 || kind == FIELD_INT64;
}

static bool is_time(enum field_kind kind)
{
    return kind == FIELD_TIMESTAMP || kind == FIELD_TIMESTAMPTZ;
}

/* The result has no column if `name` matches none, or more than one. */
static struct field find_field(const struct relation *relation, const char *name)
{
    struct field field;
    struct error ignored_error;
    if (!field_resolve(&field, relation, name, "", PRESENCE_OPTIONAL, &ignored_error))
        return (struct field){};
    return field;
}

static bool default_contains(const struct column *column, const char *text)
{
    return column->default_sql && strstr(column->default_sql, text);
}

static bool is_sequence(const struct relation *relation, const struct column *column,
                        const struct string_list *identity_columns)
{
    for (size_t i = 0; i < identity_columns->count; i++)
        if (strcmp(identity_columns->items[i], column->name) == 0)
            return true;
    /* As text, 10 would come before 9. */
    return default_contains(column, "nextval(") &&
           is_integer(find_field(relation, column->name).kind);
}

/* By name, since the times of the last update and of the next attempt default to now() too. */
static const struct column *find_creation_time_column(const struct relation *relation)
{
    static const char *const names[] = {
        "created_at",   "created_on",     "created",         "created_time",
        "create_time",  "creation_time",  "creation_date",   "created_date",
        "date_created", "created_at_utc", "inserted_at",     "insert_time",
        "occurred_at",  "occurred_on",    "occurred_on_utc", "event_time",
        "emitted_at",   "enqueued_at",    "event_timestamp", "timestamp",
        "ts",
    };
    for (size_t i = 0; i < ARRAY_LENGTH(names); i++) {
        struct field field = find_field(relation, names[i]);
        if (is_time(field.kind) || field.kind == FIELD_INT64)
            return field.column;
    }
    return nullptr;
}

struct row_order row_order_find(const struct relation *relation,
                                const struct string_list *identity_columns, const char *id_column)
{
    struct field id = find_field(relation, id_column);
    struct row_order order = {
        .creation_time = find_creation_time_column(relation),
        .integer_id = is_integer(id.kind) ? id.column : nullptr,
    };
    for (size_t i = 0; i < relation->column_count; i++) {
        const struct column *column = &relation->columns[i];
        if ((!order.sequence || column == id.column) &&
            is_sequence(relation, column, identity_columns))
            order.sequence = column;
    }
    return order;
}
