#include "walpost/relay/cleanup/row_identity.h"

#include "walpost/observability/log.h"
#include "walpost/record/field.h"
#include "walpost/record/router.h"
#include "walpost/record/template.h"

#include <uthash.h>

static constexpr size_t MAX_PARTITION_KEY_BYTES = 128;

struct row_layout {
    struct buffer key;
    struct cleanup_table table; /* with no columns if the rows have no id */
    size_t *column_indexes;     /* where each of its columns is in a row */
    UT_hash_handle hh;
};

/* Layouts are keyed by content, since a source may free a relation at any time. */
struct row_identifier {
    const struct record_options *options;
    struct router *router;
    struct cleanup_hasher *hasher;
    struct row_layout *layouts_by_key;
    struct buffer key;
    struct buffer strings;
};

struct row_identifier *row_identifier_new(const struct record_template *template)
{
    struct row_identifier *identifier = memory_new(1, sizeof(*identifier));
    identifier->options = template->options;
    identifier->router = router_new(template);
    identifier->hasher = cleanup_hasher_new();
    return identifier;
}

void row_identifier_free(struct row_identifier *identifier)
{
    if (!identifier)
        return;
    struct row_layout *layout = identifier->layouts_by_key;
    HASH_CLEAR(hh, identifier->layouts_by_key);
    for (struct row_layout *next; layout; layout = next) {
        next = layout->hh.next;
        buffer_deinit(&layout->key);
        relation_free(layout->table.relation);
        relation_free(layout->table.source_relation);
        cleanup_statement_deinit(&layout->table.statement);
        free(layout->column_indexes);
        free(layout);
    }
    buffer_deinit(&identifier->key);
    buffer_deinit(&identifier->strings);
    cleanup_hasher_free(identifier->hasher);
    router_free(identifier->router);
    free(identifier);
}

static void build_layout_key(struct buffer *key, const struct relation *relation)
{
    key->size = 0;
    buffer_append(key, relation->schema, strlen(relation->schema) + 1);
    buffer_append(key, relation->name, strlen(relation->name) + 1);
    for (size_t i = 0; i < relation->column_count; i++) {
        const struct column *column = &relation->columns[i];
        buffer_append(key, column->name, strlen(column->name) + 1);
        buffer_append(key, &column->type_oid, sizeof(column->type_oid));
    }
}

static void add_layout_column(struct row_layout *layout, const struct relation *relation,
                              size_t index)
{
    const struct column *column = &relation->columns[index];
    layout->column_indexes[layout->table.relation->column_count] = index;
    relation_add_column(layout->table.relation, column->name, column->type_oid,
                        column->type_modifier);
}

static struct row_layout *row_layout_new(struct row_identifier *identifier, const struct row *row)
{
    const struct relation *relation = row->relation;
    struct row_layout *layout = memory_new(1, sizeof(*layout));
    build_layout_key(&layout->key, relation);
    layout->table.relation = relation_new(relation->schema, relation->name);
    layout->column_indexes = memory_new(relation->column_count, sizeof(size_t));
    struct field id;
    struct error ignored_error;
    if (!field_resolve(&id, relation, identifier->options->id_column, "--id-column",
                       PRESENCE_REQUIRED, &ignored_error))
        return layout;

    /* A relation is used with one router only. */
    struct relation *copy = relation_new(relation->schema, relation->name);
    layout->table.source_relation = copy;
    layout->table.partition_column_index = PARTITION_COLUMN_UNKNOWN;
    for (size_t i = 0; i < relation->column_count; i++) {
        const struct column *column = &relation->columns[i];
        relation_add_column(copy, column->name, column->type_oid, column->type_modifier);
    }
    /* Even a row that is a bad event binds its relation, unless the relation itself is invalid. */
    const struct row sample = {.relation = copy, .values = row->values};
    struct record record;
    bool is_bound =
        router_route_row(identifier->router, &sample, &record, &ignored_error) || copy->binding;
    add_layout_column(layout, relation, id.column_index);
    for (size_t i = 0; i < relation->column_count; i++)
        if (i != id.column_index && (!is_bound || router_uses_column(copy, i)))
            add_layout_column(layout, relation, i);
    return layout;
}

/* A value that could not be converted from the database's encoding has its stored bytes. */
static bool is_usable_in_sql(const struct row *row, size_t column_index)
{
    struct bytes value = row->values[column_index];
    if (!row->stored_values || value.data != row->stored_values[column_index].data)
        return true;
    for (size_t i = 0; i < value.size; i++)
        if ((unsigned char)value.data[i] >= 0x80)
            return false;
    return true;
}

/* Until the executor has found the partition key's column, any column may be it. */
static void append_key_candidates(struct buffer *out, const struct row *row, int key_index)
{
    for (size_t i = 0; i < row->relation->column_count; i++) {
        struct bytes value = row->values[i];
        if ((key_index == PARTITION_COLUMN_UNKNOWN || (size_t)key_index == i) &&
            value.size <= MAX_PARTITION_KEY_BYTES && is_usable_in_sql(row, i))
            buffer_append(out, value.data, value.size);
        buffer_append(out, "", 1);
    }
}

struct bytes row_identifier_identify(struct row_identifier *identifier, const struct row *row,
                                     struct cleanup_row *out)
{
    build_layout_key(&identifier->key, row->relation);
    struct row_layout *layout;
    HASH_FIND(hh, identifier->layouts_by_key, identifier->key.data, identifier->key.size, layout);
    if (!layout) {
        layout = row_layout_new(identifier, row);
        HASH_ADD_KEYPTR(hh, identifier->layouts_by_key, layout->key.data, layout->key.size, layout);
    }
    size_t column_count = layout->table.relation->column_count;
    struct bytes id = column_count > 0 ? row->values[layout->column_indexes[0]] : (struct bytes){};
    if (!id.data) {
        log_warning("--after-publish cannot find a row of table \"%s\".\"%s\" that has no \"%s\"",
                    row->relation->schema, row->relation->name, identifier->options->id_column);
        return id;
    }
    if (!is_usable_in_sql(row, layout->column_indexes[0])) {
        log_warning("--after-publish cannot find a row of table \"%s\".\"%s\" whose \"%s\" has no "
                    "equivalent in UTF-8",
                    row->relation->schema, row->relation->name, identifier->options->id_column);
        return (struct bytes){};
    }
    const struct bytes *stored_values = row->stored_values ? row->stored_values : row->values;
    *out = (struct cleanup_row){
        .table = &layout->table,
        .digest = cleanup_digest_compute(identifier->hasher, stored_values, layout->column_indexes,
                                         column_count),
        .xid = row->xid,
    };
    struct buffer *strings = &identifier->strings;
    strings->size = 0;
    buffer_append(strings, id.data, id.size);
    buffer_append(strings, "", 1);
    int key_index = layout->table.partition_column_index;
    if (key_index != PARTITION_COLUMN_NONE)
        append_key_candidates(strings, row, key_index);
    return (struct bytes){strings->data, strings->size};
}
