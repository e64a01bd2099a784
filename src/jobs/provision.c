/* Executes or prints a provision plan. The tables and the publication commit before the slot. */
#include "walpost/jobs/provision.h"

#include "walpost/jobs/backfill.h"
#include "walpost/jobs/checkpoint_retirement.h"
#include "walpost/jobs/provision_plan.h"
#include "walpost/jobs/replay.h"
#include "walpost/observability/log.h"
#include "walpost/postgres/outbox_schema.h"
#include "walpost/postgres/row_filter.h"
#include "walpost/postgres/slot.h"
#include "walpost/postgres/sqlstate.h"
#include "walpost/postgres/validation.h"
#include "walpost/postgres/writers.h"

#include <stdio.h>
#include <unistd.h>

static constexpr useconds_t LOCK_POLL_INTERVAL_US = 100'000;
/* A new table takes about 10 locks, or 80 with its partitions, until its transaction ends. */
static constexpr size_t MAX_NEW_TABLES_PER_TRANSACTION = 16;

#define INIT_LOCK_KEY_SQL "hashtext('walpost init')"

static void append_ownership_sql(const struct config *config, const struct provision_plan *plan,
                                 enum publication_ownership ownership, struct buffer *sql)
{
    const struct comment_edit edit = {.sets_ownership = true, .ownership = ownership};
    publication_comment_append_edit_sql(config, &plan->catalog, &edit, sql);
}

static void print_plan(const struct config *config, struct provision_plan *plan)
{
    AUTO(buffer) struct buffer sql = {};
    if (plan->drop_slot)
        buffer_printf(&sql, "SELECT pg_drop_replication_slot('%s');\n", config->postgres.slot);
    if (plan->comment_sql.size > 0)
        buffer_printf(&sql, "BEGIN;\n%s%sCOMMIT;\n", buffer_get_string(&plan->sql),
                      buffer_get_string(&plan->comment_sql));
    if (plan->create_slot)
        slot_append_create_sql(config, &plan->catalog, &sql);
    if (plan->ownership == OWNERSHIP_PENDING)
        append_ownership_sql(config, plan, OWNERSHIP_THIS_SLOT, &sql);
    fputs(sql.size > 0 ? buffer_get_string(&sql) : "-- Nothing is missing.\n", stdout);
}

static bool execute_sql(PGconn *conn, struct buffer *sql, struct error *err)
{
    AUTO(string) char *ddl = string_format(SEARCH_PATH_USE_FOR_DDL "%s", buffer_get_string(sql));
    AUTO(pg_result) PGresult *result = pg_execute(conn, ddl, 0, err);
    if (!result && error_has_sqlstate(err, SQLSTATE_INSUFFICIENT_PRIVILEGE))
        error_write_hint(err,
                         "Have the table's owner run the SQL that `walpost init --print` gives.");
    else if (!result && error_has_sqlstate(err, SQLSTATE_INVALID_SCHEMA_NAME))
        error_write_hint(err, "Create it with CREATE SCHEMA, or correct --table.");
    return result != nullptr;
}

static bool replay_tables(const struct config *config, const struct string_list *tables,
                          struct error *err)
{
    AUTO(table_name_list) struct table_name_list names = {};
    for (size_t i = 0; i < tables->count; i++)
        if (!table_name_list_add(&names, tables->items[i], err))
            return false;
    struct config replay_config = *config;
    replay_config.postgres.tables = names;
    AUTO(replay) struct replay *replay = replay_new(&replay_config, err);
    if (replay && replay_begin(replay, nullptr, err) && replay_send_rows(replay, err))
        return true;
    return error_set_hint(err, "%s Then run init again with --existing-rows send.", err->hint);
}

static bool check_no_unsent_rows(PGconn *conn, const struct provision_plan *plan, struct error *err)
{
    /* Both lists are in the order of --table. */
    size_t next = 0;
    for (size_t i = 0; next < plan->unsent_tables.count; i++) {
        const struct catalog_table *table = &plan->catalog.tables[i];
        if (strcmp(table->sql_name, plan->unsent_tables.items[next]) != 0)
            continue;
        next++;
        if (!slot_check_tables_empty(conn, table, 1, err))
            return false;
    }
    return true;
}

/*
 * ALTER PUBLICATION does not wait for a table's writers. A row that one of them has inserted is in
 * neither the stream nor a snapshot that is taken before it commits.
 */
static bool handle_existing_rows(PGconn *conn, const struct config *config,
                                 const struct provision_plan *plan, struct error *err)
{
    if (plan->create_slot || (plan->unsent_tables.count == 0 && !plan->accepts_gap))
        return true;
    if (!writers_wait(conn, err))
        return false;
    if (plan->unsent_tables.count == 0)
        return true;
    if (config->command.existing_rows == EXISTING_ROWS_SEND
            ? !replay_tables(config, &plan->unsent_tables, err)
            : !check_no_unsent_rows(conn, plan, err))
        return false;
    if (plan->comment_sql.size == 0)
        return true;
    AUTO(buffer) struct buffer sql = {};
    const struct comment_edit edit = {.baseline_sql = BASELINE_CLEAR_UNSENT_SQL};
    publication_comment_append_edit_sql(config, &plan->catalog, &edit, &sql);
    return execute_sql(conn, &sql, err);
}

/* The columns of a new table are known only once it exists. */
static bool validate_new_tables(PGconn *conn, const struct config *config, struct error *err)
{
    AUTO(catalog) struct catalog catalog = {};
    if (!pg_run_command(conn, err, SEARCH_PATH_PIN(LOCAL)) ||
        !catalog_read(conn, config, &catalog, err) ||
        !row_filter_analyze(conn, config, &catalog, err))
        return false;
    AUTO(diagnostics) struct diagnostics diagnostics = {};
    const struct validation_context context = {
        .config = config, .catalog = &catalog, .diagnostics = &diagnostics};
    for (size_t i = 0; i < catalog.table_count; i++)
        validation_check_null_keys(&context, &catalog.tables[i]);
    return validation_check_no_errors(&diagnostics, err);
}

/* After a failure, closing the connection rolls the transaction back. */
static bool change_catalog(PGconn *conn, const struct config *config, struct provision_plan *plan,
                           struct error *err)
{
    const struct catalog *catalog = &plan->catalog;
    if (!pg_run_command(conn, err, "BEGIN") || !execute_sql(conn, &plan->sql, err) ||
        (plan->creates_tables && config->postgres.row_filter &&
         !validate_new_tables(conn, config, err)))
        return false;
    buffer_append_string(&plan->comment_sql, "COMMIT;");
    if (!execute_sql(conn, &plan->comment_sql, err))
        return false;
    for (size_t i = 0; i < catalog->table_count; i++)
        if (!catalog->tables[i].oid)
            log_info("created table %s", catalog->tables[i].sql_name);
    if (plan->sql.size > 0)
        log_info("%s publication \"%s\"", catalog->publication.exists ? "changed" : "created",
                 config->postgres.publication);
    else
        log_info("recorded the baseline of publication \"%s\" for slot \"%s\"",
                 config->postgres.publication, config->postgres.slot);
    return true;
}

static bool create_slot(PGconn *conn, const struct config *config, struct error *err)
{
    AUTO(catalog) struct catalog catalog = {};
    if (!catalog_read(conn, config, &catalog, err))
        return false;
    bool should_backfill =
        config->command.existing_rows == EXISTING_ROWS_SEND && catalog.table_count > 0;
    if (!(should_backfill ? backfill_run(config, &catalog, err)
                          : slot_create(conn, config, &catalog, err)))
        return false;
    log_info("created slot \"%s\"", config->postgres.slot);
    if (config->command.new_slot && config->delivery.exactly_once)
        log_info("next, run `walpost run --retire-checkpoint`: a checkpoint in Kafka would be the "
                 "old slot's");
    return true;
}

/* A new slot is usable without this step, unless an earlier slot of its name has a checkpoint. */
static bool retire_checkpoint(PGconn *conn, const struct config *config, struct error *err)
{
    bool has_transactional_checkpoint;
    if (!config->kafka.brokers)
        error_write(err, ERROR_SETUP, "--brokers is not set");
    else if (checkpoint_retirement_run(conn, config, &has_transactional_checkpoint, err))
        return true;
    if (config->command.accept_gap)
        return false;
    error_write_prefix(err,
                       "this role cannot store a new slot generation in publication \"%s\", and "
                       "the checkpoint was not retired",
                       config->postgres.publication);
    error_write_hint(err,
                     "If walpost has read an earlier slot \"%s\", run `walpost run "
                     "--retire-checkpoint`.",
                     config->postgres.slot);
    log_diagnostic(LOG_LEVEL_WARNING, err);
    return true;
}

static bool execute_plan(PGconn *conn, const struct config *config, struct provision_plan *plan,
                         struct error *err)
{
    const struct catalog *catalog = &plan->catalog;
    if (plan->drop_slot && !slot_drop(conn, config, err))
        return false;
    if (plan->comment_sql.size > 0 && !change_catalog(conn, config, plan, err))
        return false;
    if (plan->create_slot && !create_slot(conn, config, err))
        return false;
    if (!plan->create_slot && plan->ownership == OWNERSHIP_PENDING && !catalog->slot.active_pid &&
        !slot_enable_failover(conn, config, catalog, err))
        return false;

    /* A publication that a second slot now reads is no longer one for `drop` to remove. */
    bool is_shared = plan->create_slot && plan->ownership == OWNERSHIP_OTHER_SLOT;
    if (plan->ownership == OWNERSHIP_PENDING || is_shared) {
        AUTO(buffer) struct buffer sql = {};
        append_ownership_sql(config, plan, is_shared ? OWNERSHIP_NONE : OWNERSHIP_THIS_SLOT, &sql);
        if (!execute_sql(conn, &sql, err))
            return false;
    }
    return handle_existing_rows(conn, config, plan, err) &&
           (!plan->retires_checkpoint || retire_checkpoint(conn, config, err));
}

static size_t count_missing_tables(const struct catalog *catalog)
{
    size_t count = 0;
    for (size_t i = 0; i < catalog->table_count; i++)
        count += !catalog->tables[i].oid;
    return count;
}

/* Another session can write to these before they are published, so the plan is then rebuilt. */
static bool create_tables_separately(PGconn *conn, const struct config *config,
                                     struct provision_plan *plan, struct error *err)
{
    for (size_t i = 0; i < plan->catalog.table_count; i++) {
        const struct catalog_table *table = &plan->catalog.tables[i];
        if (table->oid)
            continue;
        AUTO(string) char *sql = outbox_schema_build_sql(config, table->schema, table->name, err);
        if (!sql)
            return false;
        AUTO(buffer) struct buffer statements = {};
        buffer_append_string(&statements, sql);
        if (!execute_sql(conn, &statements, err))
            return false;
        log_info("created table %s", table->sql_name);
    }
    provision_plan_deinit(plan);
    *plan = (struct provision_plan){};
    return provision_plan_build(conn, config, plan, err);
}

static bool acquire_init_lock(PGconn *conn, struct error *err)
{
    for (bool first = true;; first = false) {
        AUTO(pg_result)
        PGresult *lock = pg_run_query(
            conn, err, "SELECT pg_try_advisory_lock(" INIT_LOCK_KEY_SQL ") AS is_acquired");
        if (!lock || pg_get_bool(lock, 0, "is_acquired"))
            return lock != nullptr;
        if (first)
            log_info("waiting for another init of this database to finish");
        usleep(LOCK_POLL_INTERVAL_US);
    }
}

bool provision_run(PGconn *conn, const struct config *config, struct error *err)
{
    AUTO(provision_plan) struct provision_plan unlocked_plan = {};
    bool planned = provision_plan_build(conn, config, &unlocked_plan, err);
    if (config->command.print_sql) {
        if (planned)
            print_plan(config, &unlocked_plan);
        return planned;
    }
    if (planned && !unlocked_plan.create_slot && !unlocked_plan.retires_checkpoint &&
        unlocked_plan.comment_sql.size == 0 && unlocked_plan.unsent_tables.count == 0 &&
        unlocked_plan.ownership != OWNERSHIP_PENDING) {
        if (!config->command.run_init)
            log_info("slot \"%s\" and publication \"%s\" exist already, and are kept",
                     config->postgres.slot, config->postgres.publication);
        return true;
    }
    if (!planned && err->kind == ERROR_UNAVAILABLE)
        return false;

    /* Without the lock, the plan may have seen the partial work of a concurrent init. */
    AUTO(provision_plan) struct provision_plan plan = {};
    return acquire_init_lock(conn, err) && provision_plan_build(conn, config, &plan, err) &&
           (count_missing_tables(&plan.catalog) <= MAX_NEW_TABLES_PER_TRANSACTION ||
            create_tables_separately(conn, config, &plan, err)) &&
           execute_plan(conn, config, &plan, err);
}
