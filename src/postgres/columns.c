/* Reads a table's columns from the catalog, seeing through domains. */
#include "walpost/postgres/columns.h"

#include "walpost/postgres/sql_template.h"
#include "walpost/util/buffer.h"

#include <jansson.h>

enum {
    RESULT_NAME,
    RESULT_DECLARED_TYPE,
    RESULT_RECORD_TYPE,
    RESULT_MODIFIER,
    RESULT_NOT_NULL,
    RESULT_DEFAULT_SQL,
    RESULT_ENUM_LABELS,
    RESULT_TABLE_INDEX
};

static const char COLUMNS_SQL[] = {
#embed "queries/columns.sql"
    , 0};

static char *build_query(const uint32_t *table_oids, size_t table_count, const uint32_t *type_oids,
                         size_t type_count)
{
    AUTO(string) char *tables = sql_format_oid_array(table_oids, table_count);
    AUTO(string) char *types = sql_format_oid_array(type_oids, type_count);
    return sql_template_expand(COLUMNS_SQL, {"table_oids", tables}, {"type_oids", types});
}

char *columns_build_batch_query(const uint32_t *oids, size_t count)
{
    return build_query(oids, count, nullptr, 0);
}

char *columns_build_annotation_query(uint32_t oid, const struct relation *relation)
{
    uint32_t *type_oids = memory_new(relation->column_count, sizeof *type_oids);
    for (size_t i = 0; i < relation->column_count; i++)
        type_oids[i] = relation->columns[i].declared_type_oid;
    char *sql = build_query(&oid, 1, type_oids, relation->column_count);
    free(type_oids);
    return sql;
}

char *columns_build_query(uint32_t oid)
{
    return columns_build_batch_query(&oid, 1);
}

static uint32_t get_oid(const PGresult *result, int row, int field)
{
    return (uint32_t)strtoul(PQgetvalue(result, row, field), nullptr, 10);
}

static void set_constraints(struct column *column, const PGresult *result, int row)
{
    column->not_null = PQgetvalue(result, row, RESULT_NOT_NULL)[0] == 't';
    free(column->default_sql);
    column->default_sql = PQgetisnull(result, row, RESULT_DEFAULT_SQL)
                              ? nullptr
                              : string_copy(PQgetvalue(result, row, RESULT_DEFAULT_SQL));
}

static void set_type(struct column *column, const PGresult *result, int row)
{
    column->type_oid = get_oid(result, row, RESULT_RECORD_TYPE);
    /* A column's own modifier is that of the row's time; only a domain's comes from here. */
    if (column->type_modifier < 0)
        column->type_modifier =
            (int32_t)strtol(PQgetvalue(result, row, RESULT_MODIFIER), nullptr, 10);

    string_list_deinit(&column->enum_labels);
    json_t *labels = json_loads(PQgetvalue(result, row, RESULT_ENUM_LABELS), 0, nullptr);
    for (size_t i = 0; i < json_array_size(labels); i++)
        string_list_add(&column->enum_labels, json_string_value(json_array_get(labels, i)));
    json_decref(labels);
}

struct relation *columns_parse_next_relation(const PGresult *result, size_t table_index,
                                             int *next_row, const char *schema, const char *name)
{
    struct relation *relation = relation_new(schema, name);
    while (*next_row < PQntuples(result) &&
           get_oid(result, *next_row, RESULT_TABLE_INDEX) == table_index) {
        int row = (*next_row)++;
        struct column *column =
            relation_add_column(relation, PQgetvalue(result, row, RESULT_NAME), 0, -1);
        set_type(column, result, row);
        set_constraints(column, result, row);
    }
    return relation;
}

struct relation *columns_parse_relation(const PGresult *result, const char *schema,
                                        const char *name)
{
    int next_row = 0;
    return columns_parse_next_relation(result, 0, &next_row, schema, name);
}

void columns_annotate_relation(const PGresult *result, struct relation *relation)
{
    for (size_t i = 0; i < relation->column_count; i++) {
        struct column *column = &relation->columns[i];
        for (int row = 0; row < PQntuples(result); row++) {
            const char *name = PQgetvalue(result, row, RESULT_NAME);
            if (strcmp(column->name, name) == 0)
                set_constraints(column, result, row);
            else if (!*name &&
                     column->declared_type_oid == get_oid(result, row, RESULT_DECLARED_TYPE))
                set_type(column, result, row);
        }
    }
}
