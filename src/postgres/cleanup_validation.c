#include "walpost/postgres/cleanup_validation.h"

#include "walpost/postgres/catalog.h"
#include "walpost/postgres/cleanup_statement.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/record/field.h"

static const char CLEANUP_CLASSES_SQL[] = {
#embed "queries/cleanup_classes.sql"
    , 0};

/* EXPLAIN makes every check that the statement would, short of those on rows. */
static bool validate_statement(PGconn *conn, const struct relation *row_layout,
                               const struct cleanup_config *cleanup_config,
                               struct diagnostics *diagnostics, struct error *err)
{
    struct cleanup_statement statement;
    bool is_valid = cleanup_statement_init(&statement, conn, row_layout, cleanup_config, err);
    if (is_valid && statement.action_sql) {
        struct cleanup_batch batch = {};
        AUTO(string) char *sql = cleanup_statement_build_sql(&statement, &batch, CLEANUP_SKIP_NONE);
        cleanup_batch_deinit(&batch);
        is_valid = pg_run_command(conn, err, SEARCH_PATH_USE_ROLE(LOCAL) "EXPLAIN %s", sql);
    }
    if (!is_valid) {
        cleanup_statement_describe_error(&statement, cleanup_config, err);
    } else if (statement.action_sql && !statement.is_indexed) {
        struct error warning;
        cleanup_statement_describe_missing_index(&statement, &warning);
        diagnostics_add(diagnostics, &warning);
    }
    cleanup_statement_deinit(&statement);
    return is_valid;
}

static bool validate_cleanup_table(PGconn *conn, const struct config *config,
                                   const struct outbox_table *table,
                                   const struct cleanup_config *cleanup_config,
                                   struct diagnostics *diagnostics, struct error *err)
{
    const struct relation *relation = table->relation;
    struct field id;
    if (!field_resolve(&id, relation, config->record.id_column, "--id-column", PRESENCE_REQUIRED,
                       err))
        return error_add_prefix(err, "--after-publish finds rows by their id");
    AUTO(relation) struct relation *row_layout = relation_new(relation->schema, relation->name);
    relation_add_column(row_layout, id.column->name, id.column->type_oid, -1);

    /* A migration may have locked thousands of tables, and start-up waits for each timeout. */
    bool is_valid = pg_run_command(conn, err, "BEGIN; " CLEANUP_SETTINGS_SQL("LOCAL", "1ms")) &&
                    validate_statement(conn, row_layout, cleanup_config, diagnostics, err);
    struct error ignored_error;
    PQclear(pg_run_query(conn, &ignored_error, "ROLLBACK"));
    return is_valid;
}

static bool validate_writable(PGconn *conn, struct diagnostics *diagnostics, struct error *err)
{
    AUTO(pg_result)
    PGresult *result = pg_run_query(
        conn, err, "SELECT current_setting('transaction_read_only')::bool AS is_read_only");
    if (result && pg_get_bool(result, 0, "is_read_only")) {
        struct error diagnostic;
        error_write(&diagnostic, ERROR_SETUP, "--after-publish cannot write on a read-only server");
        error_write_hint(&diagnostic,
                         "Point --postgres at the primary, with "
                         "default_transaction_read_only off, or use --after-publish keep.");
        diagnostics_add(diagnostics, &diagnostic);
    }
    return result != nullptr;
}

static PGresult *fetch_equivalence_classes(PGconn *conn, const struct outbox_table *tables,
                                           size_t table_count, struct error *err)
{
    uint32_t *oids = memory_new(table_count, sizeof *oids);
    for (size_t i = 0; i < table_count; i++)
        oids[i] = tables[i].oid;
    AUTO(string) char *table_oids = sql_format_oid_array(oids, table_count);
    free(oids);
    return sql_template_run(
        conn, err, CLEANUP_CLASSES_SQL, {"table_oids", table_oids},
        {"schema_members", catalog_get_schema_members_sql(PQserverVersion(conn))});
}

bool cleanup_validate_tables(PGconn *conn, const struct config *config,
                             const struct outbox_table *tables, size_t table_count,
                             struct diagnostics *diagnostics, struct error *err)
{
    if (config->cleanup.action == CLEANUP_KEEP || table_count == 0)
        return true;
    if (!validate_writable(conn, diagnostics, err))
        return false;
    AUTO(pg_result) PGresult *classes = fetch_equivalence_classes(conn, tables, table_count, err);
    if (!classes)
        return false;
    /* Indexed by the first table of each class: one of its tables has had no diagnostic. */
    bool *is_class_valid = memory_new(table_count, sizeof(bool));
    bool is_connected = true;
    for (size_t i = 0; is_connected && i < table_count; i++) {
        bool *is_valid = &is_class_valid[pg_get_integer(classes, (int)i, "first_index")];
        size_t previous_count = diagnostics->count;
        if (*is_valid)
            continue;
        if (validate_cleanup_table(conn, config, &tables[i], &config->cleanup, diagnostics, err)) {
            *is_valid = diagnostics->count == previous_count;
        } else if (PQstatus(conn) == CONNECTION_BAD) {
            is_connected = false;
        } else {
            /* A transient failure, such as a lock timeout, must not block delivery. */
            if (err->kind == ERROR_UNAVAILABLE)
                err->severity = SEVERITY_WARNING;
            diagnostics_add(diagnostics, err);
        }
    }
    free(is_class_valid);
    return is_connected;
}
