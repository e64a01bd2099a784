#include "walpost/postgres/inspection/tables.h"

#include "walpost/model/table_name.h"
#include "walpost/postgres/publication_comment.h"
#include "walpost/record/field.h"

static void remove_unpublished_columns(struct relation *relation, const char *unpublished_columns)
{
    size_t kept = 0;
    for (size_t i = 0; i < relation->column_count; i++) {
        struct column *column = &relation->columns[i];
        AUTO(string) char *line = string_format("\n%s\n", column->name);
        if (!strstr(unpublished_columns, line)) {
            relation->columns[kept++] = *column;
            continue;
        }
        string_list_add(&relation->unpublished_columns, column->name);
        free(column->name);
        free(column->default_sql);
        string_list_deinit(&column->enum_labels);
    }
    relation->column_count = kept;
}

static int compare_oids(const void *left, const void *right)
{
    const struct outbox_table *const *a = left, *const *b = right;
    return ((*a)->oid > (*b)->oid) - ((*a)->oid < (*b)->oid);
}

static int compare_names(const void *left, const void *right)
{
    const struct outbox_table *const *a = left, *const *b = right;
    int order = strcmp((*a)->relation->schema, (*b)->relation->schema);
    return order ? order : strcmp((*a)->relation->name, (*b)->relation->name);
}

static const struct outbox_table **index_tables(const struct inspection *inspection,
                                                comparison_fn_t compare)
{
    const struct outbox_table **index = memory_new(inspection->table_count, sizeof(void *));
    for (size_t i = 0; i < inspection->table_count; i++)
        index[i] = &inspection->tables[i];
    qsort(index, inspection->table_count, sizeof(void *), compare);
    return index;
}

static const struct outbox_table *find_table(const struct outbox_table **index, size_t count,
                                             const struct outbox_table *key,
                                             comparison_fn_t compare)
{
    const struct outbox_table **found = bsearch(&key, index, count, sizeof(void *), compare);
    return found ? *found : nullptr;
}

const struct outbox_table *inspection_find_table_by_oid(const struct inspection *inspection,
                                                        uint32_t oid)
{
    const struct outbox_table key = {.oid = oid};
    return find_table(inspection->tables_by_oid, inspection->table_count, &key, compare_oids);
}

const struct outbox_table *inspection_find_table_by_name(const struct inspection *inspection,
                                                         struct relation *relation)
{
    const struct outbox_table key = {.relation = relation};
    return find_table(inspection->tables_by_name, inspection->table_count, &key, compare_names);
}

const struct outbox_table *inspection_find_retired_table(const struct inspection *inspection,
                                                         uint32_t oid,
                                                         const struct relation *relation)
{
    for (size_t i = 0; i < inspection->retired_table_count; i++) {
        const struct outbox_table *table = &inspection->retired_tables[i];
        if (table->oid == oid || (strcmp(table->relation->schema, relation->schema) == 0 &&
                                  strcmp(table->relation->name, relation->name) == 0))
            return table;
    }
    return nullptr;
}

static void add_tables(const struct catalog *catalog, const struct baseline *baseline,
                       const PGresult *columns, struct inspection *inspection)
{
    inspection->tables = memory_new(catalog->table_count, sizeof(struct outbox_table));
    int next = 0;
    for (size_t i = 0; i < catalog->table_count; i++) {
        const struct catalog_table *table = &catalog->tables[i];
        if (table->oid == 0)
            continue;
        struct relation *relation =
            columns_parse_next_relation(columns, i, &next, table->schema, table->name);
        remove_unpublished_columns(relation, table->unpublished_columns);
        inspection->tables[inspection->table_count++] = (struct outbox_table){
            .oid = table->oid,
            .is_partitioned = table->relkind == 'p',
            .had_type_column = baseline_had_type_column(baseline, table),
            .sql_name = string_copy(table->sql_name),
            .relation = relation,
        };
        inspection->has_partitioned_table |= table->relkind == 'p';
    }
    inspection->tables_by_oid = index_tables(inspection, compare_oids);
    inspection->tables_by_name = index_tables(inspection, compare_names);
}

static void add_retired_table(void *context, uint32_t oid, const char *sql_name)
{
    struct inspection *inspection = context;
    AUTO(table_name) struct table_name name = {};
    struct error ignored_error;
    if (!table_name_parse(sql_name, &name, &ignored_error) || !name.schema)
        return;
    struct relation *relation = relation_new(name.schema, name.name);
    if (oid == 0 && inspection_find_table_by_name(inspection, relation)) {
        relation_free(relation);
        return;
    }
    inspection->retired_tables =
        memory_resize(inspection->retired_tables, inspection->retired_table_count + 1,
                      sizeof(struct outbox_table));
    inspection->retired_tables[inspection->retired_table_count++] =
        (struct outbox_table){.oid = oid, .sql_name = string_copy(sql_name), .relation = relation};
}

/* The comment's list of names covers a table that was dropped before there was a baseline. */
static void add_retired_tables(const struct config *config, const struct catalog *catalog,
                               const struct baseline *baseline, struct inspection *inspection)
{
    baseline_visit_retired_tables(baseline, add_retired_table, inspection);
    if (publication_comment_get_ownership(config, catalog) != OWNERSHIP_THIS_SLOT)
        return;
    AUTO(string) char *comment = string_copy(catalog->publication.comment);
    for (char *rest = comment, *line; (line = strsep(&rest, "\n"));)
        add_retired_table(inspection, 0, line);
}

void inspection_init_tables(struct inspection *inspection, const struct config *config,
                            const struct catalog *catalog, const struct baseline *baseline,
                            const PGresult *columns)
{
    add_tables(catalog, baseline, columns, inspection);
    add_retired_tables(config, catalog, baseline, inspection);
}

static void free_tables(struct outbox_table *tables, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        free(tables[i].sql_name);
        relation_free(tables[i].relation);
    }
    free(tables);
}

void inspection_deinit_tables(struct inspection *inspection)
{
    free_tables(inspection->tables, inspection->table_count);
    free_tables(inspection->retired_tables, inspection->retired_table_count);
    free(inspection->tables_by_oid);
    free(inspection->tables_by_name);
}

static bool has_type_column(const struct relation *relation)
{
    struct field event_type = {}, type = {};
    struct error ignored_error;
    return !field_resolve(&event_type, relation, "event_type", "", PRESENCE_OPTIONAL,
                          &ignored_error) ||
           !field_resolve(&type, relation, "type", "", PRESENCE_OPTIONAL, &ignored_error) ||
           event_type.column || type.column;
}

bool outbox_table_validate_columns(const struct outbox_table *table, const struct router *router,
                                   struct relation *relation, struct error *err)
{
    if (!router_validate_relation(router, relation, err))
        return false;
    if (!table->had_type_column || !router_uses_default_type_column(router) ||
        has_type_column(relation))
        return true;
    error_write(err, ERROR_SETUP,
                "table %s no longer has its event_type or type column, so records would lose "
                "their type",
                table->sql_name);
    return error_set_hint(
        err,
        "Name the column with --type-column, or pass --type-column none for records with no type.");
}

void inspection_validate_columns(const struct inspection *inspection, const struct config *config,
                                 struct diagnostics *diagnostics)
{
    AUTO(router) struct router *router = router_new(config->record_template);
    for (size_t i = 0; i < inspection->table_count; i++) {
        const struct outbox_table *table = &inspection->tables[i];
        struct error err;
        if (!outbox_table_validate_columns(table, router, table->relation, &err))
            diagnostics_add(diagnostics, &err);
    }
}
