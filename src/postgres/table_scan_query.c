#include "walpost/postgres/table_scan_query.h"

#include "walpost/postgres/columns.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/record/row_order.h"
#include "walpost/util/buffer.h"

static const char IDENTITY_COLUMNS_SQL[] = {
#embed "queries/identity_columns.sql"
    , 0};

static const char ROW_FILTER_SQL[] = {
#embed "queries/row_filter.sql"
    , 0};

static void append_column(struct buffer *list, const struct column *column)
{
    AUTO(string) char *name = pg_quote_identifier(column->name);
    buffer_printf(list, "%s%s", list->size ? ", " : "", name);
}

static bool report_missing_order(const struct outbox_table *table, const struct column *integer_id,
                                 struct error *err)
{
    error_write(err, ERROR_USAGE, "table %s has no sequence or creation time to order its rows by",
                table->sql_name);
    if (integer_id)
        return error_set_hint(err,
                              "Pass --order-by, which decides the order of each key's events. If "
                              "column \"%s\" grows with time, name that.",
                              integer_id->name);
    return error_set_hint(err,
                          "Pass --order-by with a column that grows with time, or --order-by ctid "
                          "for the order on disk, which holds only if no row was ever updated or "
                          "deleted.");
}

/* The order may come from a column that the publication leaves out. */
static bool choose_order(PGconn *conn, const struct config *config,
                         const struct outbox_table *table, struct buffer *order,
                         const char **order_source, struct error *err)
{
    AUTO(string) char *query = columns_build_query(table->oid);
    AUTO(pg_result) PGresult *columns = pg_run_query(conn, err, "%s", query);
    if (!columns)
        return false;
    AUTO(pg_result)
    PGresult *identity = sql_template_run(conn, err, IDENTITY_COLUMNS_SQL,
                                          {"table_oid", sql_format_integer(table->oid).text});
    if (!identity)
        return false;
    struct string_list identity_columns = {};
    for (int i = 0; i < PQntuples(identity); i++)
        string_list_add(&identity_columns, pg_get_string(identity, i, "attname"));
    AUTO(relation)
    struct relation *full_relation =
        columns_parse_relation(columns, table->relation->schema, table->relation->name);
    struct row_order row_order =
        row_order_find(full_relation, &identity_columns, config->record.id_column);
    string_list_deinit(&identity_columns);

    if (!row_order.sequence && !row_order.creation_time)
        return report_missing_order(table, row_order.integer_id, err);
    *order_source = row_order.sequence ? "the table's sequence" : "the table's creation time";
    append_column(order, row_order.sequence ? row_order.sequence : row_order.creation_time);
    if (!row_order.sequence && row_order.integer_id)
        append_column(order, row_order.integer_id);
    return true;
}

/* Without --row-filter, the publication's own still says which rows are this relay's. */
static bool fetch_row_filter(PGconn *conn, const struct config *config,
                             const struct outbox_table *table, char **filter, struct error *err)
{
    *filter = string_copy(config->postgres.row_filter);
    if (*filter || PQserverVersion(conn) < PG_VERSION_ROW_FILTERS)
        return true;
    AUTO(string) char *publication = pg_quote_literal(config->postgres.publication);
    AUTO(string)
    char *sql = sql_template_expand(ROW_FILTER_SQL, {"publication", publication},
                                    {"table_oid", sql_format_integer(table->oid).text});
    AUTO(pg_result)
    PGresult *result = pg_run_query(conn, err, SEARCH_PATH_USE_ROLE(LOCAL) "%s", sql);
    if (result && PQntuples(result) > 0)
        *filter = string_copy(pg_get_string(result, 0, "filter"));
    return result != nullptr;
}

bool table_scan_query_init(struct table_scan_query *query, PGconn *conn,
                           const struct config *config, const struct outbox_table *table,
                           struct error *err)
{
    *query = (struct table_scan_query){};
    AUTO(buffer) struct buffer order = {};
    const char *order_source = "--order-by";
    if (config->command.order_by)
        buffer_append_string(&order, config->command.order_by);
    else if (!choose_order(conn, config, table, &order, &order_source, err))
        return false;
    AUTO(string) char *filter = nullptr;
    if (!fetch_row_filter(conn, config, table, &filter, err))
        return false;

    AUTO(buffer) struct buffer columns = {};
    for (size_t i = 0; i < table->relation->column_count; i++)
        append_column(&columns, &table->relation->columns[i]);
    /* The line breaks end any comment in the user's SQL. */
    query->from_clause = string_format(
        "FROM %s%s WHERE (%s\n) AND (%s\n)", table->is_partitioned ? "" : "ONLY ", table->sql_name,
        filter ? filter : "true", config->command.where ? config->command.where : "true");
    query->select_sql =
        string_format("SELECT %s %s ORDER BY %s\n, tableoid, ctid", buffer_get_string(&columns),
                      query->from_clause, buffer_get_string(&order));
    query->description =
        string_format("in order of %s (%s)%s%s", buffer_get_string(&order), order_source,
                      filter ? ", where they pass the row filter " : "", filter ? filter : "");
    return true;
}

void table_scan_query_deinit(struct table_scan_query *query)
{
    free(query->from_clause);
    free(query->select_sql);
    free(query->description);
    *query = (struct table_scan_query){};
}
