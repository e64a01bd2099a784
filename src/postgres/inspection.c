#include "walpost/postgres/inspection.h"

#include "walpost/postgres/cleanup_validation.h"
#include "walpost/postgres/inspection/tables.h"
#include "walpost/postgres/publication_comment.h"
#include "walpost/postgres/row_filter.h"
#include "walpost/postgres/sql_template.h"

static const char DIGEST_SQL[] = {
#embed "queries/digest.sql"
    , 0};

static char *format_columns_query(const struct catalog *catalog)
{
    uint32_t *oids = memory_new(catalog->table_count, sizeof *oids);
    for (size_t i = 0; i < catalog->table_count; i++)
        oids[i] = catalog->tables[i].oid;
    char *sql = columns_build_batch_query(oids, catalog->table_count);
    free(oids);
    return sql;
}

struct catalog_state {
    struct catalog catalog;
    struct baseline baseline;
    /* The recorded tables that no longer have their name in --table, under their present names. */
    struct catalog renamed;
    char *difference; /* from the baseline, or nullptr */
};

static void auto_catalog_state(struct catalog_state *state)
{
    catalog_deinit(&state->catalog);
    baseline_deinit(&state->baseline);
    catalog_deinit(&state->renamed);
    free(state->difference);
}

/* A renamed outbox still receives inserts, and the slot passes them before the relay stops. */
static bool read_renamed_tables(PGconn *conn, const struct config *config,
                                struct catalog_state *state, struct error *err)
{
    AUTO(table_name_list) struct table_name_list names = {};
    for (size_t i = 0; i < state->catalog.table_count; i++) {
        const struct catalog_table *table = &state->catalog.tables[i];
        const char *name = baseline_get_current_name(&state->baseline, table->sql_name);
        if (table->oid == 0 && name && !table_name_list_add(&names, name, err))
            return false;
    }
    struct config renamed_config = *config;
    renamed_config.postgres.tables = names;
    return names.count == 0 || catalog_read(conn, &renamed_config, &state->renamed, err);
}

static bool compare_with_baseline(PGconn *conn, const struct config *config,
                                  struct catalog_state *state, struct error *err)
{
    const struct baseline *baseline = &state->baseline;
    return baseline_compare(conn, config, &state->catalog, baseline, &state->difference, err) &&
           (state->difference ||
            baseline_compare(conn, config, &state->renamed, baseline, &state->difference, err));
}

/* In one snapshot, so that the digest describes exactly the facts that are validated. */
static bool read_catalog_state(PGconn *conn, const struct inspection_request *request,
                               struct catalog_state *state, struct inspection *inspection,
                               struct error *err)
{
    const struct config *config = request->config;
    struct catalog *catalog = &state->catalog;
    struct baseline *baseline = &state->baseline;
    if (!pg_run_command(conn, err, "BEGIN ISOLATION LEVEL REPEATABLE READ") ||
        !catalog_read(conn, config, catalog, err) ||
        !baseline_read(conn, config, catalog, request->cache, baseline, err))
        return false;
    AUTO(string) char *columns_sql = format_columns_query(catalog);
    AUTO(pg_result) PGresult *columns = pg_run_query(conn, err, "%s", columns_sql);
    if (!columns)
        return false;
    inspection_init_tables(inspection, config, catalog, baseline, columns);

    inspection->digest_query = sql_template_expand(
        DIGEST_SQL, {"publication_query", catalog->publication_query},
        {"tables_query", catalog->tables_query ? catalog->tables_query : "SELECT"},
        {"columns_query", columns_sql}, {"baseline_query", baseline->query});
    AUTO(pg_result) PGresult *digest = pg_run_query(conn, err, "%s", inspection->digest_query);
    inspection->digest = digest ? string_copy(PQgetvalue(digest, 0, 0)) : nullptr;
    return digest && read_renamed_tables(conn, config, state, err) &&
           compare_with_baseline(conn, config, state, err) && pg_run_command(conn, err, "COMMIT");
}

/* A gap comes before a setup error that it may have caused, such as another row filter. */
static void validate_baseline(const struct validation_context *context, const char *difference,
                              struct inspection *inspection)
{
    struct diagnostics *diagnostics = context->diagnostics;
    const struct error *failure = diagnostics_find_error(diagnostics);
    if (failure && failure->kind == ERROR_GAP)
        return;
    size_t earlier_count = diagnostics->count;
    validation_check_baseline(context, difference);
    inspection->only_baseline_shows_gap = diagnostics->count > earlier_count;
    if (inspection->only_baseline_shows_gap) {
        const struct error gap = diagnostics->items[earlier_count];
        memmove(diagnostics->items + 1, diagnostics->items, earlier_count * sizeof gap);
        diagnostics->items[0] = gap;
    }
}

static void validate_renamed_tables(struct validation_context context,
                                    const struct catalog *renamed)
{
    context.catalog = renamed;
    for (size_t i = 0; i < renamed->table_count; i++)
        validation_check_table(&context, &renamed->tables[i]);
}

/* Only a validation with no failure adds to the baseline, so none can erase a gap. */
static void derive_next_baseline(const struct validation_context *context,
                                 struct inspection *inspection)
{
    const struct catalog *catalog = context->catalog;
    const struct baseline *baseline = context->baseline;
    bool is_valid = !diagnostics_find_error(&inspection->diagnostics) &&
                    !diagnostics_find_error(&inspection->deferred_diagnostics);
    const char *gap = context->table_gap->kind == ERROR_GAP ? context->table_gap->message : nullptr;
    char *next = is_valid ? baseline_format_refreshed(baseline, catalog)
                          : baseline_format_unchanged(baseline, gap);
    inspection->baseline_cache = (struct baseline_cache){
        .baseline = next,
        .stored = string_copy(baseline->stored),
        .validated_at_s = is_valid ? catalog->server.time_s : baseline->intact_at_s,
    };
    inspection->baseline_is_stored = !next || baseline->is_unreadable ||
                                     (baseline->stored && strcmp(baseline->stored, next) == 0);
    if (inspection->baseline_is_stored || !catalog->publication.exists)
        return;

    if (catalog->publication.is_writable) {
        AUTO(string) char *exchange = baseline_format_exchange_sql(baseline->stored, next);
        struct buffer sql = {};
        publication_comment_append_edit_sql(context->config, catalog,
                                            &(struct comment_edit){.baseline_sql = exchange}, &sql);
        inspection->store_baseline_sql = buffer_take_string(&sql);
    }
}

bool inspection_run(PGconn *conn, const struct inspection_request *request,
                    struct inspection *inspection, struct error *err)
{
    const struct config *config = request->config;
    *inspection = (struct inspection){};
    AUTO(catalog_state) struct catalog_state state = {};
    struct catalog *catalog = &state.catalog;
    if (!read_catalog_state(conn, request, &state, inspection, err) ||
        !row_filter_analyze(conn, config, catalog, err))
        return false;
    inspection->slot = (struct slot_info){.exists = catalog->slot.exists,
                                          .active_pid = catalog->slot.active_pid,
                                          .confirmed_lsn = catalog->slot.confirmed_lsn};
    inspection->generation = baseline_get_generation(&state.baseline);
    inspection->is_generation_writable =
        catalog->publication.is_writable && state.baseline.stored && !state.baseline.is_unreadable;
    inspection->in_recovery = catalog->server.in_recovery;
    inspection->has_synchronous_standbys =
        !catalog->server.in_recovery && catalog->server.synchronous_standby_names[0] != '\0';
    inspection->wal_sender_timeout_ms = catalog->server.wal_sender_timeout_ms;

    const struct validation_context context = {
        .config = config,
        .catalog = catalog,
        .diagnostics = &inspection->diagnostics,
        .baseline = &state.baseline,
        .deferred_diagnostics =
            request->defers_missing_tables ? &inspection->deferred_diagnostics : nullptr,
        .table_gap = &(struct error){},
    };
    validation_check_server(&context);
    validate_renamed_tables(context, &state.renamed);
    for (size_t i = 0; i < catalog->table_count; i++)
        validation_check_table(&context, &catalog->tables[i]);
    size_t count_before_slot = inspection->diagnostics.count;
    validation_check_slot(&context);
    bool slot_is_usable = inspection->diagnostics.count == count_before_slot;
    validation_check_publication(&context);
    validation_check_omissions(&context);
    if (slot_is_usable)
        validate_baseline(&context, state.difference, inspection);
    if (!request->skips_columns)
        inspection_validate_columns(inspection, config,
                                    request->is_reconnect ? &inspection->deferred_diagnostics
                                                          : &inspection->diagnostics);
    if (!request->is_reconnect && !diagnostics_find_error(&inspection->deferred_diagnostics) &&
        !cleanup_validate_tables(conn, config, inspection->tables, inspection->table_count,
                                 &inspection->diagnostics, err))
        return false;
    derive_next_baseline(&context, inspection);
    validation_check_risks(&context);
    return true;
}

void inspection_deinit(struct inspection *inspection)
{
    inspection_deinit_tables(inspection);
    diagnostics_deinit(&inspection->deferred_diagnostics);
    free(inspection->digest_query);
    free(inspection->digest);
    baseline_cache_deinit(&inspection->baseline_cache);
    free(inspection->store_baseline_sql);
    diagnostics_deinit(&inspection->diagnostics);
    *inspection = (struct inspection){};
}
