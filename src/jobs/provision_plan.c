#include "walpost/jobs/provision_plan.h"

#include "walpost/postgres/outbox_schema.h"
#include "walpost/postgres/publication.h"
#include "walpost/postgres/row_filter.h"
#include "walpost/postgres/slot.h"
#include "walpost/postgres/validation.h"

void provision_plan_deinit(struct provision_plan *plan)
{
    catalog_deinit(&plan->catalog);
    baseline_deinit(&plan->baseline);
    buffer_deinit(&plan->sql);
    buffer_deinit(&plan->comment_sql);
    string_list_deinit(&plan->unsent_tables);
}

static bool plan_tables(const struct config *config, struct provision_plan *plan, struct error *err)
{
    AUTO(diagnostics) struct diagnostics diagnostics = {};
    const struct validation_context context = {
        .config = config, .catalog = &plan->catalog, .diagnostics = &diagnostics};
    validation_check_server(&context);
    for (size_t i = 0; i < plan->catalog.table_count; i++) {
        const struct catalog_table *table = &plan->catalog.tables[i];
        if (table->oid || !config->command.create_table) {
            validation_check_table(&context, table);
            validation_check_null_keys(&context, table);
            continue;
        }
        AUTO(string) char *sql = outbox_schema_build_sql(config, table->schema, table->name, err);
        if (!sql)
            return false;
        buffer_printf(&plan->sql, "%s\n", sql);
        plan->creates_tables = true;
    }
    return validation_check_no_errors(&diagnostics, err);
}

static bool plan_slot(PGconn *conn, const struct config *config, struct provision_plan *plan,
                      struct error *err)
{
    const struct catalog *catalog = &plan->catalog;
    const struct catalog_slot *slot = &catalog->slot;
    AUTO(diagnostics) struct diagnostics diagnostics = {};
    validation_check_slot(&(struct validation_context){
        .config = config, .catalog = catalog, .diagnostics = &diagnostics});
    bool is_usable = validation_check_no_errors(&diagnostics, err);

    if (config->command.accept_gap && !config->command.new_slot) {
        validation_check_publication(&(struct validation_context){
            .config = config, .catalog = catalog, .diagnostics = &diagnostics});
        return validation_check_no_errors(&diagnostics, err);
    }
    if (!slot->exists) {
        plan->create_slot = true;
        if (config->command.new_slot || plan->ownership == OWNERSHIP_PENDING)
            return true;
        if (catalog->publication.exists || catalog->server.in_recovery)
            return false;
        if (!*catalog->server.inactive_slot)
            return true;
        error_write(err, ERROR_SETUP,
                    "slot \"%s\" of plugin %s is not being read, and a new slot would leave its "
                    "events behind",
                    catalog->server.inactive_slot, catalog->server.inactive_slot_plugin);
        return error_set_hint(err,
                              "Pass --new-slot, and keep its relay running until that has passed "
                              "the new slot's start.");
    }
    if (!config->command.new_slot)
        return is_usable;
    if (is_usable) {
        /* One that can still be read is kept, with the events that it holds. */
        bool has_events;
        if (slot->active_pid || slot_peek_events(conn, config, catalog, &has_events, err))
            return true;
        if (err->kind != ERROR_GAP && err->kind != ERROR_BAD_EVENT)
            return false;
    } else if (err->kind == ERROR_UNAVAILABLE ||
               strcmp(slot->database, catalog->server.database) != 0) {
        return false;
    }
    plan->drop_slot = plan->create_slot = true;
    return true;
}

/* `is_added` says that this plan makes the publication carry the table's inserts. */
static bool plan_existing_rows(PGconn *conn, const struct config *config,
                               struct provision_plan *plan, const struct catalog_table *table,
                               bool is_added, struct error *err)
{
    bool is_unsent = is_added || baseline_has_unsent_rows(&plan->baseline, table);
    if (plan->create_slot || !table->oid || config->command.existing_rows == EXISTING_ROWS_SKIP)
        return true;
    if (config->command.existing_rows == EXISTING_ROWS_UNSET && is_unsent &&
        !slot_check_tables_empty(conn, table, 1, err))
        return false;
    if (!config->command.print_sql &&
        (is_unsent || (plan->accepts_gap && config->command.existing_rows == EXISTING_ROWS_SEND)))
        string_list_add(&plan->unsent_tables, table->sql_name);
    return true;
}

/*
 * Whether no events of `table` are expected yet. The comment lists a name for ever, so where there
 * is a baseline, a listed name that it does not record belongs to a table that was retired.
 */
static bool is_new_table(const struct provision_plan *plan, const struct catalog_table *table)
{
    return !publication_comment_lists_table(&plan->catalog, table) ||
           (plan->baseline.reference && !baseline_has_table(&plan->baseline, table));
}

/* Without --new-slot, only a new table is added, and only to a publication that init created. */
static bool plan_publication(PGconn *conn, const struct config *config, struct provision_plan *plan,
                             struct error *err)
{
    struct catalog *catalog = &plan->catalog;
    bool is_owned = plan->ownership == OWNERSHIP_THIS_SLOT || plan->ownership == OWNERSHIP_PENDING;
    bool should_fix =
        config->command.new_slot || (plan->ownership == OWNERSHIP_PENDING && plan->create_slot);
    if (!catalog->publication.exists) {
        publication_append_create_sql(config, catalog, &plan->sql);
        plan->ownership = OWNERSHIP_PENDING;
        return true;
    }
    bool lacks_inserts = should_fix && !catalog->publication.publishes_inserts;
    if (lacks_inserts)
        publication_append_publish_inserts_sql(config, catalog, &plan->sql);
    for (size_t i = 0; i < catalog->table_count; i++) {
        const struct catalog_table *table = &catalog->tables[i];
        bool is_new = is_owned && is_new_table(plan, table);
        bool should_add = table->is_published ? should_fix && is_owned && table->filter_differs
                                              : should_fix || is_new;
        if (should_add)
            publication_append_add_table_sql(config, table, &plan->sql);
        if (!plan_existing_rows(conn, config, plan, table, should_add || lacks_inserts, err))
            return false;
    }
    return true;
}

/* Only a new slot or an explicit flag replaces the baseline, so `run --init` erases no gap. */
static void plan_comment(const struct config *config, struct provision_plan *plan)
{
    const struct catalog *catalog = &plan->catalog;
    bool resets = plan->create_slot || plan->accepts_gap;
    plan->retires_checkpoint = resets && catalog->publication.exists &&
                               !catalog->publication.is_writable && !config->command.print_sql;
    bool is_baseline_in_kafka =
        plan->retires_checkpoint && !plan->baseline.stored && config->kafka.brokers;
    bool is_required = plan->sql.size > 0 || (config->command.accept_gap && !is_baseline_in_kafka);
    bool is_useful = resets || plan->unsent_tables.count > 0 ||
                     (!plan->baseline.stored && !config->command.run_init);
    for (size_t i = 0; i < catalog->table_count; i++)
        is_useful |= baseline_has_unsent_rows(&plan->baseline, &catalog->tables[i]);
    if (!is_required &&
        !(is_useful && (catalog->publication.is_writable || config->command.print_sql)))
        return;

    AUTO(string)
    char *baseline =
        baseline_format_record_sql(config, catalog, &plan->baseline, resets, &plan->unsent_tables);
    const struct comment_edit edit = {
        .sets_ownership =
            plan->ownership == OWNERSHIP_THIS_SLOT || plan->ownership == OWNERSHIP_PENDING,
        .ownership = plan->ownership,
        .lists_tables = true,
        .baseline_sql = baseline,
    };
    publication_comment_append_edit_sql(config, catalog, &edit, &plan->comment_sql);
}

/* An unreadable baseline is a gap, which recording a new table would erase. */
static bool check_baseline_readable(PGconn *conn, const struct config *config,
                                    const struct provision_plan *plan, struct error *err)
{
    if (!plan->baseline.is_unreadable || plan->create_slot || plan->accepts_gap)
        return true;
    AUTO(string) char *difference = nullptr;
    if (!baseline_compare(conn, config, &plan->catalog, &plan->baseline, &difference, err))
        return false;
    AUTO(diagnostics) struct diagnostics diagnostics = {};
    const struct validation_context context = {.config = config,
                                               .catalog = &plan->catalog,
                                               .diagnostics = &diagnostics,
                                               .baseline = &plan->baseline};
    validation_check_baseline(&context, difference);
    return validation_check_no_errors(&diagnostics, err);
}

bool provision_plan_build(PGconn *conn, const struct config *config, struct provision_plan *plan,
                          struct error *err)
{
    if (!catalog_read(conn, config, &plan->catalog, err) ||
        !baseline_read(conn, config, &plan->catalog, nullptr, &plan->baseline, err) ||
        !row_filter_analyze(conn, config, &plan->catalog, err))
        return false;
    plan->accepts_gap = config->command.accept_gap || config->command.new_slot;
    plan->ownership = publication_comment_get_ownership(config, &plan->catalog);
    if (!plan_tables(config, plan, err) || !plan_slot(conn, config, plan, err) ||
        !plan_publication(conn, config, plan, err))
        return false;
    plan_comment(config, plan);
    if (plan->comment_sql.size > 0 && !check_baseline_readable(conn, config, plan, err))
        return false;
    return !plan->create_slot || config->command.existing_rows != EXISTING_ROWS_UNSET ||
           slot_check_tables_empty(conn, plan->catalog.tables, plan->catalog.table_count, err);
}
