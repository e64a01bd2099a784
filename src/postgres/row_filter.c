#include "walpost/postgres/row_filter.h"

#include "walpost/record/field.h"

#include <jansson.h>
#include <strings.h>

/* A comment at the filter's end must not take the closing parenthesis with it. */
void row_filter_append_sql(const char *filter, struct buffer *sql)
{
    buffer_printf(sql, "(%s%s)", filter, strstr(filter, "--") ? "\n" : "");
}

/* The name of the key column if it is one of `columns` and nullable, or nullptr. */
static const char *find_nullable_key(const struct config *config, const json_t *columns)
{
    AUTO(relation) struct relation *relation = relation_new("", "");
    for (size_t i = 0; i < json_array_size(columns); i++)
        relation_add_column(
            relation, json_string_value(json_array_get(json_array_get(columns, i), 0)), 0, -1);
    struct field key = {};
    struct error ignored_error;
    if (strcasecmp(config->record.key_column, "none") == 0 ||
        !field_resolve(&key, relation, config->record.key_column, "--key-column", PRESENCE_OPTIONAL,
                       &ignored_error) ||
        !key.column)
        return nullptr;
    const json_t *column = json_array_get(columns, key.column_index);
    return json_is_true(json_array_get(column, 2)) ? nullptr
                                                   : json_string_value(json_array_get(column, 0));
}

/* A subquery with the table's columns, in which `null_column`, if given, is a NULL constant. */
static char *format_row_source(const json_t *columns, const char *null_column)
{
    AUTO(buffer) struct buffer outputs = {};
    AUTO(buffer) struct buffer definitions = {};
    for (size_t i = 0; i < json_array_size(columns); i++) {
        const char *name = json_string_value(json_array_get(json_array_get(columns, i), 0));
        const char *type = json_string_value(json_array_get(json_array_get(columns, i), 1));
        AUTO(string) char *identifier = pg_quote_identifier(name);
        buffer_printf(&definitions, ", %s %s", identifier, type);
        if (name == null_column)
            buffer_printf(&outputs, "%sNULL::%s AS %s", i ? ", " : "", type, identifier);
        else
            buffer_printf(&outputs, "%s%s", i ? ", " : "", identifier);
    }
    return string_format("(SELECT %s FROM json_to_record('{}') AS r (ctid int%s))",
                         buffer_get_string(&outputs), buffer_get_string(&definitions));
}

/* The filter after constant folding, or nullptr. The caller frees it. */
static char *normalize_filter(PGconn *conn, const char *filter, const struct catalog_table *table,
                              const json_t *columns, const char *null_column, struct error *err)
{
    AUTO(buffer) struct buffer expression = {};
    row_filter_append_sql(filter, &expression);
    AUTO(string) char *source = format_row_source(columns, null_column);
    AUTO(string) char *alias = pg_quote_identifier(table->name);
    AUTO(pg_result)
    PGresult *result = pg_run_query(
        conn, err, "EXPLAIN (VERBOSE, COSTS OFF, FORMAT JSON) SELECT true AND %s FROM %s AS %s",
        buffer_get_string(&expression), source, alias);
    if (!result) {
        error_write_prefix(err, "--row-filter on table %s", table->sql_name);
        return nullptr;
    }
    json_auto_t *plan =
        PQntuples(result) ? json_loads(PQgetvalue(result, 0, 0), 0, nullptr) : nullptr;
    json_t *output = json_object_get(json_object_get(json_array_get(plan, 0), "Plan"), "Output");
    const char *text = json_string_value(json_array_get(output, 0));
    return string_copy(text ? text : "");
}

static bool analyze_table(PGconn *conn, const struct config *config, struct catalog_table *table,
                          struct error *err)
{
    json_auto_t *columns = json_loads(table->filter_columns, 0, nullptr);
    if (*table->row_filter) {
        AUTO(string)
        char *expected =
            normalize_filter(conn, config->postgres.row_filter, table, columns, nullptr, err);
        AUTO(string)
        char *actual = expected
                           ? normalize_filter(conn, table->row_filter, table, columns, nullptr, err)
                           : nullptr;
        if (!actual)
            return false;
        table->filter_differs = strcmp(expected, actual) != 0;
    }

    const char *key = find_nullable_key(config, columns);
    if (!key)
        return true;
    AUTO(string)
    char *normalized =
        normalize_filter(conn, config->postgres.row_filter, table, columns, key, err);
    table->filter_drops_null_key = normalized && strstr(normalized, "NULL::boolean");
    /* ALTER PUBLICATION gives the better message for a filter that is not valid. */
    return normalized || err->kind == ERROR_SETUP;
}

bool row_filter_analyze(PGconn *conn, const struct config *config, struct catalog *catalog,
                        struct error *err)
{
    const struct catalog_table *previous = nullptr;
    for (size_t i = 0; i < catalog->table_count; i++) {
        struct catalog_table *table = &catalog->tables[i];
        table->filter_differs =
            table->is_published && (config->postgres.row_filter || *table->row_filter);
        if (!config->postgres.row_filter || !table->oid)
            continue;
        if (previous && previous->is_published == table->is_published &&
            strcmp(previous->row_filter, table->row_filter) == 0 &&
            strcmp(previous->filter_columns, table->filter_columns) == 0) {
            table->filter_differs = previous->filter_differs;
            table->filter_drops_null_key = previous->filter_drops_null_key;
        } else if (!analyze_table(conn, config, table, err)) {
            return false;
        }
        previous = table;
    }
    return true;
}
