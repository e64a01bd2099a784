/* `walpost check`: validates the Postgres and Kafka prerequisites of `run`, and lists every
 * problem. */
#include "walpost/cli/commands.h"
#include "walpost/kafka/validation.h"
#include "walpost/observability/log.h"
#include "walpost/postgres/inspection.h"
#include "walpost/postgres/server_identity.h"
#include "walpost/postgres/slot_status.h"

#include <stdio.h>

/* A slot that `run` could stream, as it was before the checkpoint was read. Otherwise all zeros. */
struct validated_slot {
    char *relay_id;
    lsn_t confirmed_lsn;
    uint64_t generation;
    bool needs_baseline; /* from Kafka, since the publication's comment cannot hold it */
};

static struct validated_slot check_postgres(PGconn *conn, const struct config *config,
                                            struct diagnostics *diagnostics)
{
    struct error err;
    struct inspection inspection = {};
    bool is_inspected =
        inspection_run(conn, &(struct inspection_request){.config = config}, &inspection, &err);
    for (size_t i = 0; i < inspection.diagnostics.count; i++)
        diagnostics_add(diagnostics, &inspection.diagnostics.items[i]);
    if (!is_inspected)
        diagnostics_add(diagnostics, &err);
    struct validated_slot slot = {};
    if (is_inspected && !diagnostics_find_error(&inspection.diagnostics)) {
        slot = (struct validated_slot){
            .relay_id = relay_id_fetch(conn, config->postgres.slot, &err),
            .confirmed_lsn = inspection.slot.confirmed_lsn,
            .generation = inspection.generation,
            .needs_baseline = !inspection.baseline_is_stored && !inspection.store_baseline_sql,
        };
        if (!slot.relay_id)
            diagnostics_add(diagnostics, &err);
    }
    inspection_deinit(&inspection);

    /* `run` holds two connections, and each takes a WAL sender. */
    AUTO(pg_connection)
    PGconn *second_conn = is_inspected ? pg_connect(config, conn, &err) : nullptr;
    if (is_inspected && !second_conn)
        diagnostics_add(diagnostics, &err);
    return slot;
}

static void check_baseline(PGconn *conn, const struct config *config,
                           const struct checkpoint_search_result *result,
                           struct diagnostics *diagnostics)
{
    const struct baseline_cache cache = {.baseline = result->baseline,
                                         .stored = result->comment_baseline};
    const struct inspection_request request = {.config = config, .cache = &cache};
    struct inspection inspection;
    struct error err;
    const struct error *failure = inspection_run(conn, &request, &inspection, &err)
                                      ? diagnostics_find_error(&inspection.diagnostics)
                                      : &err;
    if (failure)
        diagnostics_add(diagnostics, failure);
    inspection_deinit(&inspection);
}

static bool is_slot_held_by_legacy_relay(PGconn *conn, const struct config *config)
{
    struct error ignored;
    AUTO(string) char *sql = slot_status_build_legacy_holder_query(config);
    AUTO(pg_result) PGresult *result = pg_run_query(conn, &ignored, "%s", sql);
    return result && PQntuples(result) > 0;
}

/*
 * A running relay maintains confirmed_flush_lsn <= checkpoint <= end of WAL. All three only
 * increase, so reading them in that order preserves the inequality.
 */
static void check_kafka(PGconn *conn, const struct config *config,
                        const struct validated_slot *slot, struct diagnostics *diagnostics)
{
    const struct checkpoint_query query = {.relay_id = slot->relay_id,
                                           .generation = slot->generation,
                                           .confirmed_lsn = slot->confirmed_lsn,
                                           .needs_baseline = slot->needs_baseline};
    AUTO(checkpoint_search_result) struct checkpoint_search_result result = {};
    kafka_validate_cluster(config, &query, &result, diagnostics);
    if (result.baseline)
        check_baseline(conn, config, &result, diagnostics);
    bool is_exactly_once = config->delivery.exactly_once;
    if (is_exactly_once
            ? !resume_point_applies_exactly_once(&result.checkpoint, slot->generation)
            : result.checkpoint.system_id == 0 || is_slot_held_by_legacy_relay(conn, config))
        return;
    const struct slot_state slot_state = {.name = config->postgres.slot,
                                          .confirmed_lsn = slot->confirmed_lsn};
    struct server_identity identity = {};
    struct position resume_position;
    struct error err;
    if (!server_identity_fetch(conn, &identity, &err) ||
        !timeline_find_resume_position(&identity, &result.checkpoint, &slot_state, &resume_position,
                                       &err)) {
        if (err.kind == ERROR_GAP && !is_exactly_once)
            error_write_hint(&err, CHECKPOINT_GAP_HINT);
        diagnostics_add(diagnostics, &err);
    }
    free(identity.timeline_history);
}

int command_execute_check(const struct config *config)
{
    struct error err;
    AUTO(diagnostics) struct diagnostics diagnostics = {};
    struct validated_slot slot = {};
    AUTO(pg_connection) PGconn *conn = pg_connect(config, nullptr, &err);
    if (conn)
        slot = check_postgres(conn, config, &diagnostics);
    else
        diagnostics_add(&diagnostics, &err);
    check_kafka(conn, config, &slot, &diagnostics);
    free(slot.relay_id);

    log_diagnostics(&diagnostics);
    const struct error *failure = diagnostics_find_error(&diagnostics);
    if (!failure)
        printf("Postgres and Kafka are ready for slot \"%s\".\n", config->postgres.slot);
    return failure ? (int)failure->kind : 0;
}
