/* Validates that each table can be an outbox, and that the publication sends all its inserts. */
#include "walpost/postgres/publication.h"
#include "walpost/postgres/validation/report.h"

/* For a fault that loses a table's events for as long as it lasts. */
static enum error_kind classify_table_error(const struct validation_context *context,
                                            const struct catalog_table *table)
{
    return validation_is_table_recorded(context, table) ? ERROR_GAP : ERROR_SETUP;
}

/* The fix may remove the evidence of a gap, so that is also reported in `table_gap`. */
static void set_table_fix(const struct validation_context *context,
                          const struct catalog_table *table, struct error *err, const char *fix)
{
    if (err->kind != ERROR_GAP) {
        error_write_hint(err, "%s", fix);
        return;
    }
    error_write_hint(err, "%s Then run " ACCEPT_GAP_HINT, fix);
    if (context->table_gap && context->table_gap->kind == ERROR_NONE && table &&
        validation_is_table_recorded(context, table))
        *context->table_gap = *err;
}

/* The statements of `sql` on one line, which the caller frees. Empties `sql`. */
static char *format_sql_fix(struct buffer *sql)
{
    AUTO(string) char *text = buffer_take_string(sql);
    for (char *end = text; (end = strstr(end, ";\n")); end++)
        end[1] = end[2] ? ' ' : '\0';
    return string_format("Run: %s", text);
}

static void set_sql_fix(const struct validation_context *context, const struct catalog_table *table,
                        struct error *err, struct buffer *sql)
{
    AUTO(string) char *fix = format_sql_fix(sql);
    set_table_fix(context, table, err, fix);
}

/* Nothing is lost: the events that the table has in the WAL can still be sent. */
static void report_missing_recorded_table(struct validation_context context,
                                          const struct catalog_table *table)
{
    if (context.deferred_diagnostics)
        context.diagnostics = context.deferred_diagnostics;
    const char *new_name = baseline_get_current_name(context.baseline, table->sql_name);
    if (new_name)
        error_write_hint(validation_add_error(&context, ERROR_SETUP, "table %s was renamed to %s",
                                              table->sql_name, new_name),
                         "Pass --table '%s' instead of the old name. No event is lost.", new_name);
    else
        error_write_hint(
            validation_add_error(&context, ERROR_SETUP,
                                 "table %s does not exist in database \"%s\": it was dropped",
                                 table->sql_name, context.catalog->server.database),
            "Remove it from --table. Its events that are in the WAL are still sent.");
}

static void report_missing_table(const struct validation_context *context,
                                 const struct catalog_table *table)
{
    if (validation_is_table_recorded(context, table)) {
        report_missing_recorded_table(*context, table);
        return;
    }
    struct error *err =
        validation_add_error(context, ERROR_SETUP, "table %s does not exist in database \"%s\"",
                             table->sql_name, context->catalog->server.database);
    if (*table->similar_table)
        error_write_hint(err, "Did you mean --table '%s'?", table->similar_table);
    else
        error_write_hint(err, "Name the outbox with --table, or make one with `walpost init "
                              "--create-table`.");
}

void validation_check_table(const struct validation_context *context,
                            const struct catalog_table *table)
{
    enum error_kind kind = classify_table_error(context, table);
    if (!table->oid) {
        report_missing_table(context, table);
    } else if (table->relkind != 'r' && table->relkind != 'p') {
        set_table_fix(context, table,
                      validation_add_error(context, kind, "%s is not a table", table->sql_name),
                      "In --table, name the table that holds the rows, not a view of it.");
    } else if (*table->unlogged_table) {
        AUTO(string)
        char *fix = string_format(
            "Detach it if it is a foreign table. Otherwise run: ALTER TABLE %s SET LOGGED;",
            table->unlogged_table);
        set_table_fix(
            context, table,
            validation_add_error(context, kind,
                                 "table %s is unlogged or foreign: its rows never reach the WAL",
                                 table->unlogged_table),
            fix);
    } else if (*table->unsupported_child) {
        /* The events of a recorded child are in the stream: only the flag lacks it. */
        if (context->baseline && baseline_has_name(context->baseline, table->unsupported_child))
            kind = ERROR_SETUP;
        set_table_fix(context, table,
                      validation_add_error(context, kind,
                                           "table %s inherits from %s, and its rows are skipped",
                                           table->unsupported_child, table->sql_name),
                      "Name each child with another --table, or partition the outbox with "
                      "PARTITION BY.");
    } else if (*table->detaching_partition) {
        set_table_fix(context, table,
                      validation_add_error(
                          context, kind == ERROR_GAP ? ERROR_GAP : ERROR_UNAVAILABLE,
                          "partition %s is being detached concurrently from %s, and Postgres "
                          "does not publish what an older transaction still inserts into it",
                          table->detaching_partition, table->sql_name),
                      "Let the detach finish, and look for recent rows in that partition.");
    }
}

static void report_row_filter_mismatch(const struct validation_context *context,
                                       const struct catalog_table *table)
{
    const struct config *config = context->config;
    AUTO(buffer) struct buffer sql = {};
    buffer_append_string(&sql, "BEGIN;\n");
    publication_append_add_table_sql(config, table, &sql);
    buffer_append_string(&sql, "COMMIT;\n");
    AUTO(string) char *fix = format_sql_fix(&sql);
    error_write_hint(
        validation_add_error(
            context, ERROR_SETUP, "publication \"%s\" has %s%s on table %s, but --row-filter is %s",
            config->postgres.publication, *table->row_filter ? "the row filter " : "no row filter",
            table->row_filter, table->sql_name,
            config->postgres.row_filter ? config->postgres.row_filter : "not given"),
        "If the publication is correct, make --row-filter agree. If not: %s%s",
        fix + strlen("Run: "),
        validation_has_baseline(context) ? " Then run `walpost init --accept-gap`." : "");
}

void validation_check_null_keys(const struct validation_context *context,
                                const struct catalog_table *table)
{
    if (table->filter_drops_null_key)
        error_write_hint(
            validation_add_error(
                context, ERROR_SETUP,
                "--row-filter is NULL where the key column of table %s is NULL, so those events "
                "would never be sent",
                table->sql_name),
            "Wrap the key in coalesce(), as in hashtext(coalesce(aggregate_id, '')), or make the "
            "column NOT NULL. To leave those events out, add `AND key IS NOT NULL`.");
}

static void validate_published_table(const struct validation_context *context,
                                     const struct catalog_table *table)
{
    const struct config *config = context->config;
    const struct catalog_publication *publication = &context->catalog->publication;
    enum error_kind kind = classify_table_error(context, table);
    AUTO(buffer) struct buffer sql = {};
    if (table->relkind == 'p' && !publication->via_partition_root) {
        publication_append_set_option_sql(config, "publish_via_partition_root = true", &sql);
        set_sql_fix(context, table,
                    validation_add_error(
                        context, kind,
                        "publication \"%s\" does not send partitioned table %s under its own "
                        "name",
                        config->postgres.publication, table->sql_name),
                    &sql);
    } else if (!table->is_published) {
        publication_append_add_table_sql(config, table, &sql);
        set_sql_fix(context, table,
                    validation_add_error(context,
                                         context->catalog->slot.exists ? ERROR_GAP : ERROR_SETUP,
                                         "publication \"%s\" does not carry table %s",
                                         config->postgres.publication, table->sql_name),
                    &sql);
    } else if (*table->published_as) {
        AUTO(string) char *fix = string_format("Pass --table '%s'.", table->published_as);
        set_table_fix(context, table,
                      validation_add_error(
                          context, kind, "publication \"%s\" sends partition %s as %s",
                          config->postgres.publication, table->sql_name, table->published_as),
                      fix);
    } else if (table->filter_differs) {
        report_row_filter_mismatch(context, table);
    } else if (publication->publishes_updates_or_deletes && !table->has_replica_identity) {
        publication_append_set_option_sql(config, "publish = 'insert'", &sql);
        AUTO(string) char *fix = format_sql_fix(&sql);
        error_write_hint(validation_add_warning(
                             context,
                             "UPDATE or DELETE on table %s fails: publication \"%s\" publishes "
                             "them, and the table has no replica identity",
                             table->sql_name, config->postgres.publication),
                         "%s Then run `walpost init --accept-gap`, since walpost reports every "
                         "change of the publication's options.",
                         fix);
    }
    validation_check_null_keys(context, table);
}

void validation_check_publication(const struct validation_context *context)
{
    const struct catalog *catalog = context->catalog;
    if (!catalog->publication.exists)
        return;
    if (!catalog->publication.publishes_inserts && catalog->table_count > 0) {
        AUTO(buffer) struct buffer sql = {};
        publication_append_publish_inserts_sql(context->config, catalog, &sql);
        set_sql_fix(context, nullptr,
                    validation_add_error(context, ERROR_GAP,
                                         "publication \"%s\" does not publish inserts",
                                         context->config->postgres.publication),
                    &sql);
    }
    for (size_t i = 0; i < catalog->table_count; i++) {
        const struct catalog_table *table = &catalog->tables[i];
        if ((table->relkind == 'r' || table->relkind == 'p') && !*table->unlogged_table)
            validate_published_table(context, table);
    }
}
