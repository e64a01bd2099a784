#include "walpost/jobs/replay.h"

#include "walpost/jobs/batch_sender.h"
#include "walpost/observability/log.h"
#include "walpost/observability/progress_bar.h"
#include "walpost/postgres/catalog.h"
#include "walpost/postgres/cleanup_validation.h"
#include "walpost/postgres/server_identity.h"
#include "walpost/postgres/table_scan.h"
#include "walpost/system/clock.h"

struct replay {
    const struct config *config;
    PGconn *conn;
    char *relay_id;
    struct inspection inspection;
    struct table_scan *scan;
    struct progress_bar progress_bar;
};

/* Ignores diagnostics about the slot and the publication, since a replay is their remedy. */
static bool find_tables(struct replay *replay, struct error *err)
{
    AUTO(catalog) struct catalog catalog = {};
    if (!catalog_read(replay->conn, replay->config, &catalog, err) ||
        !inspection_run(replay->conn, &(struct inspection_request){.config = replay->config},
                        &replay->inspection, err))
        return false;
    for (size_t i = 0; i < catalog.table_count; i++) {
        const struct catalog_table *table = &catalog.tables[i];
        if (table->oid == 0 || (table->relkind != 'r' && table->relkind != 'p')) {
            error_write(err, ERROR_SETUP, "there is no table %s", table->sql_name);
            return error_set_hint(err, "Name the outbox with --table, as in SQL.");
        }
    }
    return true;
}

/* Otherwise a wrong flag would make a dead letter of every row. */
static bool check_columns(struct replay *replay, struct error *err)
{
    AUTO(diagnostics) struct diagnostics diagnostics = {};
    inspection_validate_columns(&replay->inspection, replay->config, &diagnostics);
    return validation_check_no_errors(&diagnostics, err);
}

static bool fetch_relay_id(struct replay *replay, struct error *err)
{
    replay->relay_id = relay_id_fetch(replay->conn, replay->config->postgres.slot, err);
    return replay->relay_id != nullptr;
}

static bool check_cleanup(struct replay *replay, struct error *err)
{
    AUTO(diagnostics) struct diagnostics diagnostics = {};
    if (!cleanup_validate_tables(replay->conn, replay->config, replay->inspection.tables,
                                 replay->inspection.table_count, &diagnostics, err) ||
        !validation_check_no_errors(&diagnostics, err))
        return false;
    log_diagnostics(&diagnostics);
    return true;
}

struct replay *replay_new(const struct config *config, struct error *err)
{
    struct replay *replay = memory_new(1, sizeof(*replay));
    replay->config = config;
    replay->conn = pg_connect(config, nullptr, err);
    if (replay->conn && fetch_relay_id(replay, err) && find_tables(replay, err) &&
        check_columns(replay, err) && check_cleanup(replay, err))
        replay->scan = table_scan_new(replay->conn, config, &replay->inspection, err);
    if (replay->scan)
        return replay;
    replay_free(replay);
    return nullptr;
}

void replay_free(struct replay *replay)
{
    if (!replay)
        return;
    table_scan_free(replay->scan);
    inspection_deinit(&replay->inspection);
    PQfinish(replay->conn);
    free(replay->relay_id);
    free(replay);
}

PGconn *replay_get_connection(const struct replay *replay)
{
    return replay->conn;
}

bool replay_begin(struct replay *replay, const char *snapshot, struct error *err)
{
    return table_scan_begin(replay->scan, snapshot, err);
}

static bool read_next_row(void *context, struct row *row, struct error *err)
{
    struct replay *replay = context;
    bool read = table_scan_read_row(replay->scan, row, err);
    row->database = PQdb(replay->conn);
    return read;
}

static bool rewind_rows(void *context, uint64_t row_count, struct error *)
{
    table_scan_rewind(((struct replay *)context)->scan, row_count);
    return true;
}

static void on_progress(void *context, uint64_t row_count)
{
    progress_bar_update(&((struct replay *)context)->progress_bar, row_count,
                        clock_get_monotonic_us());
}

bool replay_send_rows(struct replay *replay, struct error *err)
{
    struct progress_bar *progress_bar = &replay->progress_bar;
    progress_bar_init(progress_bar, replay->config, clock_get_monotonic_us());
    if (progress_bar->is_terminal &&
        !table_scan_count_rows(replay->scan, &progress_bar->total_row_count, err))
        return false;

    const struct row_source source = {.read_row = read_next_row,
                                      .rewind = rewind_rows,
                                      .on_progress = on_progress,
                                      .relay_id = replay->relay_id,
                                      .context = replay};
    bool sent = batch_sender_send_rows(replay->config, &source, err);
    progress_bar_clear(progress_bar);
    if (sent)
        log_info("sent %" PRIu64 " %s in %.1f s", progress_bar->row_count,
                 progress_bar->row_count == 1 ? "row" : "rows",
                 (double)(clock_get_monotonic_us() - progress_bar->started_us) / SECOND_US);
    return sent;
}
