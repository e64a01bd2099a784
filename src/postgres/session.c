#include "walpost/postgres/session.h"

#include "walpost/observability/log.h"
#include "walpost/postgres/publication_comment.h"
#include "walpost/postgres/replication_stream.h"
#include "walpost/postgres/server_identity.h"
#include "walpost/postgres/slot.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/postgres/sqlstate.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

static const char TERMINATE_WALSENDER_SQL[] = {
#embed "queries/terminate_walsender.sql"
    , 0};

static const char STARTUP_LSN_SQL[] = {
#embed "queries/startup_lsn.sql"
    , 0};

static const char IDENTIFY_WALSENDER_SQL[] = {
#embed "queries/identify_walsender.sql"
    , 0};

static const char COPY_SLOT_SQL[] = {
#embed "queries/copy_slot.sql"
    , 0};

static bool fetch_slot_status(struct session *session)
{
    AUTO(pg_result)
    PGresult *result = pg_run_query(session->query_conn, &session->err, SLOT_STATUS_QUERY);
    if (result)
        session->slot_status = slot_status_parse(result);
    return result != nullptr;
}

/* A connection that died unseen can leave its walsender holding the slot, perhaps for ever. */
static bool terminate_stale_walsender(struct session *session, const struct walsender_id *walsender)
{
    if (walsender->pid == 0 || session->slot_status.active_pid != walsender->pid)
        return true;
    AUTO(string) char *started = pg_quote_literal(walsender->backend_start);
    AUTO(pg_result)
    PGresult *result = sql_template_run(session->query_conn, &session->err, TERMINATE_WALSENDER_SQL,
                                        {"pid", sql_format_integer(walsender->pid).text},
                                        {"backend_start", started});
    if (!result)
        return session->err.kind != ERROR_UNAVAILABLE;
    for (int attempt_count = 0;
         attempt_count < 400 && session->slot_status.active_pid == walsender->pid;
         attempt_count++) {
        usleep(5000);
        if (!fetch_slot_status(session))
            return false;
    }
    return true;
}

static bool fetch_startup_lsn(struct session *session, lsn_t *startup_lsn)
{
    *startup_lsn = session->slot_status.wal_end;
    if (session->inspection.in_recovery)
        return true;
    AUTO(pg_result)
    PGresult *result = sql_template_run(session->query_conn, &session->err, STARTUP_LSN_SQL);
    *startup_lsn = result ? lsn_parse(PQgetvalue(result, 0, 0)) : 0;
    return result != nullptr;
}

static bool identify_walsender(PGconn *conn, struct walsender_id *walsender, struct error *err)
{
    AUTO(pg_result)
    PGresult *result = sql_template_run(conn, err, IDENTIFY_WALSENDER_SQL);
    if (!result)
        return false;
    walsender->pid = (int)pg_get_integer(result, 0, "pid");
    walsender->server_start_us = pg_get_integer(result, 0, "server_start_us");
    snprintf(walsender->backend_start, sizeof(walsender->backend_start), "%s",
             pg_get_string(result, 0, "backend_start"));
    return true;
}

static char *copy_slot(struct session *session, const char *slot)
{
    AUTO(string) char *slot_literal = pg_quote_literal(slot);
    AUTO(pg_result)
    PGresult *result =
        sql_template_run(session->stream_conn, &session->err, COPY_SLOT_SQL, {"slot", slot_literal},
                         {"pid", sql_format_integer(session->walsender_pid).text});
    if (!result)
        error_write_prefix(&session->err, "could not copy slot \"%s\"", slot);
    return result ? string_copy(PQgetvalue(result, 0, 0)) : nullptr;
}

static enum session_outcome start_streaming(struct session *session,
                                            const struct session_request *request)
{
    const struct config *config = request->config;
    struct walsender_id walsender;
    session->stream_conn = pg_connect(config, session->query_conn, &session->err);
    if (!session->stream_conn ||
        !identify_walsender(session->stream_conn, &walsender, &session->err))
        return SESSION_FAILED;
    session->walsender_pid = walsender.pid;
    AUTO(string)
    char *slot = request->use_slot_copy ? copy_slot(session, config->postgres.slot)
                                        : string_copy(config->postgres.slot);
    if (!slot)
        return SESSION_FAILED;

    lsn_t lsn = request->start_lsn < session->valid_limit.lsn ? request->start_lsn
                                                              : session->valid_limit.lsn;
    session->server_start_us = walsender.server_start_us;
    if (walsender.server_start_us != request->reconnect_state->verified_server_start_us)
        lsn = 0;
    request->reconnect_state->walsender = walsender;
    if (!replication_stream_start(session->stream_conn, config, slot, lsn, &session->err)) {
        PQfinish(session->stream_conn);
        session->stream_conn = nullptr;
        bool in_use = error_has_sqlstate(&session->err, SQLSTATE_OBJECT_IN_USE);
        return in_use && fetch_slot_status(session) ? SESSION_SLOT_ACTIVE : SESSION_FAILED;
    }
    /* Until this moment, another relay could have moved the slot and Kafka's checkpoint. */
    if (!fetch_slot_status(session))
        return SESSION_FAILED;
    session->stream_start_lsn = MAX(lsn, session->slot_status.confirmed_lsn);
    if (session->slot_status.wal_end > session->identity.wal_end)
        session->identity.wal_end = session->slot_status.wal_end;
    return SESSION_STREAMING;
}

static bool run_inspection(struct session *session, const struct session_request *request)
{
    struct baseline_cache *baseline = &request->reconnect_state->baseline_cache;
    if (request->validated_at_s > baseline->validated_at_s)
        baseline->validated_at_s = request->validated_at_s;
    const struct inspection_request inspection_request = {
        .config = request->config,
        .cache = baseline,
        .defers_missing_tables = !request->use_slot_copy,
        .is_reconnect = request->is_reconnect,
    };
    inspection_deinit(&session->inspection);
    return inspection_run(session->query_conn, &inspection_request, &session->inspection,
                          &session->err);
}

static void remember_baseline(const struct inspection *inspection,
                              struct reconnect_state *reconnect_state)
{
    if (!inspection->baseline_cache.baseline)
        return;
    baseline_cache_deinit(&reconnect_state->baseline_cache);
    reconnect_state->baseline_cache = (struct baseline_cache){
        .baseline = string_copy(inspection->baseline_cache.baseline),
        .stored = string_copy(inspection->baseline_cache.stored),
        .validated_at_s = inspection->baseline_cache.validated_at_s,
    };
}

/*
 * Delivery does not depend on the write: the baseline in memory serves until a later session can
 * store it. The write changes the catalog's digest, so the validation runs again.
 */
static bool store_baseline(struct session *session, const struct session_request *request)
{
    remember_baseline(&session->inspection, request->reconnect_state);
    if (!session->inspection.store_baseline_sql || request->use_slot_copy)
        return true;
    struct error err;
    if (!pg_run_command(session->query_conn, &err, RELAY_COMMENT_SETTINGS_SQL "%s",
                        session->inspection.store_baseline_sql))
        log_warning("could not store the baseline in the comment of publication \"%s\": %s",
                    request->config->postgres.publication, err.message);
    if (!run_inspection(session, request))
        return false;
    remember_baseline(&session->inspection, request->reconnect_state);
    return true;
}

static bool inspect_server(struct session *session, const struct session_request *request)
{
    const struct config *config = request->config;
    struct error *err = &session->err;
    session->query_conn = pg_connect(config, nullptr, err);
    if (!session->query_conn || !run_inspection(session, request) ||
        !server_charset_fetch(session->query_conn, &session->charset, err) ||
        !server_identity_fetch(session->query_conn, &session->identity, err))
        return false;
    /* Nothing on another cluster is about our slot, and nothing is written there. */
    uint64_t system_id = request->resume_point.system_id;
    bool was_in_recovery = session->inspection.in_recovery;
    if ((system_id == 0 || system_id == session->identity.system_id) &&
        !store_baseline(session, request))
        return false;
    /* The timeline is known to be the last only if it was read from a primary. */
    if (was_in_recovery && !session->inspection.in_recovery)
        return error_set(err, ERROR_UNAVAILABLE, "the server was promoted during the connection");
    session->relay_id =
        relay_id_format(session->query_conn, session->identity.system_id, config->postgres.slot);
    return slot_status_prepare_query(session->query_conn, config, &session->inspection, err) &&
           fetch_slot_status(session);
}

static enum session_outcome report_divergence(struct session *session)
{
    error_write_hint(
        &session->err,
        "walpost sends nothing until it is restarted, and a new process may not detect "
        "this. First find out what happened, and note the time for `walpost replay "
        "--where` to resend what may be missing.");
    return SESSION_DIVERGED;
}

static enum session_outcome establish_session(struct session *session,
                                              const struct session_request *request)
{
    struct reconnect_state *reconnect_state = request->reconnect_state;
    struct error *err = &session->err;
    if (!inspect_server(session, request))
        return SESSION_FAILED;

    /* Nothing that is found on another cluster is about our slot. */
    bool is_continuous = timeline_find_valid_limit(&session->identity, &request->resume_point,
                                                   &session->valid_limit, err);
    if (!is_continuous && session->identity.system_id != request->resume_point.system_id)
        return report_divergence(session);
    if (!is_continuous && session->identity.timeline == request->resume_point.timeline &&
        !session->inspection.in_recovery && reconnect_state->rewind_error.kind == ERROR_NONE)
        reconnect_state->rewind_error = *err;
    if (reconnect_state->rewind_error.kind != ERROR_NONE) {
        *err = reconnect_state->rewind_error;
        is_continuous = false;
    }
    const struct inspection *inspection = &session->inspection;
    const struct error *diagnostic = diagnostics_find_error(&inspection->diagnostics);
    if (diagnostic) {
        *err = *diagnostic;
        bool is_in_memory = inspection->only_baseline_shows_gap &&
                            !inspection->baseline_is_stored &&
                            !reconnect_state->is_baseline_in_kafka;
        return is_in_memory ? report_divergence(session) : SESSION_INVALID_SETUP;
    }
    if (!is_continuous)
        return report_divergence(session);

    if (diagnostics_find_error(&inspection->deferred_diagnostics) &&
        !fetch_startup_lsn(session, &session->stop_lsn))
        return SESSION_FAILED;
    if (request->needs_startup_lsn && reconnect_state->startup_lsn == 0 &&
        !fetch_startup_lsn(session, &reconnect_state->startup_lsn))
        return SESSION_FAILED;
    if (!request->use_slot_copy && !terminate_stale_walsender(session, &reconnect_state->walsender))
        return SESSION_FAILED;
    if (!request->use_slot_copy && session->slot_status.active_pid != 0)
        return SESSION_SLOT_ACTIVE;
    return start_streaming(session, request);
}

struct session *session_open(const struct session_request *request)
{
    struct session *session = memory_new(1, sizeof(*session));
    session->outcome = establish_session(session, request);
    return session;
}

void session_free(struct session *session)
{
    if (!session)
        return;
    PQfinish(session->stream_conn);
    PQfinish(session->query_conn);
    inspection_deinit(&session->inspection);
    free(session->identity.timeline_history);
    free(session->relay_id);
    charset_free(session->charset);
    free(session);
}

/* It also shows that `conn` leads to the server that the old stream did. */
static bool check_slot_active(PGconn *conn, const struct walsender_id *walsender, bool *is_active,
                              struct error *err)
{
    AUTO(pg_result)
    PGresult *result =
        pg_run_query(conn, err, "SELECT FROM pg_catalog.pg_replication_slots WHERE active_pid = %d",
                     walsender->pid);
    *is_active = result && PQntuples(result) > 0;
    return result != nullptr;
}

PGconn *session_restart_stream(const struct config *config, const struct pg_endpoint *endpoint,
                               PGconn *old_conn, lsn_t lsn, bool advance_restart_lsn,
                               struct reconnect_state *reconnect_state, struct error *err)
{
    AUTO(pg_connection) PGconn *stream = pg_connect_to_endpoint(config, endpoint, err);
    struct walsender_id walsender;
    bool is_active = false;
    bool ready =
        stream && identify_walsender(stream, &walsender, err) &&
        check_slot_active(stream, &reconnect_state->walsender, &is_active, err) &&
        (is_active || error_set(err, ERROR_UNAVAILABLE, "Postgres has dropped the stream"));
    PQfinish(old_conn);
    for (int attempt_count = 0; ready && is_active && attempt_count < 2000; attempt_count++) {
        usleep(500);
        ready = check_slot_active(stream, &reconnect_state->walsender, &is_active, err);
    }
    if (ready && advance_restart_lsn)
        slot_advance_restart_lsn(stream, config);
    if (!ready || !replication_stream_start(stream, config, config->postgres.slot, lsn, err))
        return nullptr;
    reconnect_state->walsender = walsender;
    PGconn *started = stream;
    stream = nullptr;
    return started;
}
