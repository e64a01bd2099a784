#include "walpost/relay/source/postgres_source.h"

#include "walpost/observability/log.h"
#include "walpost/policy/catch_up_progress.h"
#include "walpost/postgres/slot.h"
#include "walpost/relay/source/connector.h"
#include "walpost/relay/source/read_coordinator.h"
#include "walpost/relay/source/slot_monitor.h"
#include "walpost/relay/source/stream_verifier.h"
#include "walpost/system/backoff.h"
#include "walpost/system/clock.h"

#include <sys/param.h>

/* Bounds the events that are sent again after a crash. */
static constexpr int64_t CONFIRM_INTERVAL_US = 60 * MILLISECOND_US;
static constexpr int64_t STANDBY_POLL_INTERVAL_US = 200 * MILLISECOND_US;
/* The gauges omit a slot status that is older than this. */
static constexpr int64_t GAUGE_MAX_AGE_US = 10 * SECOND_US;
/* A session that lasts this long resets the backoff. */
static constexpr int64_t BACKOFF_RESET_US = 2 * SECOND_US;

enum source_state {
    SOURCE_CONNECTING, /* there is no session */
    SOURCE_STANDBY,    /* another process holds the slot */
    SOURCE_STREAMING,
    SOURCE_RECONNECT_PLANNED, /* the next step replaces a session that has not failed */
    SOURCE_SESSION_FAILED,    /* the next step replaces the session; see `last_error` */
    SOURCE_DECODING_FAILED,   /* the earlier events are confirmed before `last_error` is fatal */
    SOURCE_RELEASING_SLOT,    /* the stream is closed, and the slot_monitor awaits its walsender */
    SOURCE_CLOSED,
};

struct postgres_source {
    struct postgres_source_options options;
    enum source_state state;
    struct worker *worker;
    struct reconnect_state reconnect_state; /* owned by the worker thread while it is busy */
    struct connector *connector;
    struct checkpointer *checkpointer;
    struct stream_verifier *stream_verifier;
    unsigned failure_count;
    unsigned stream_count;

    struct session *session;
    struct query_queue *query_queue;
    struct slot_monitor *slot_monitor;
    struct read_coordinator *coordinator;
    int64_t session_start_us;
    lsn_t verified_lsn;      /* the slot_monitor allows it to be confirmed */
    struct error last_error; /* of the last session or connection attempt */
    bool has_last_error;

    struct postgres_source_status status;
    struct error fatal_error;
    struct error divergence_error;
    struct error deferred_error;
    int64_t validated_at_s;
    bool was_standby;
    bool is_draining;
    struct slot_status slot_status;
    int64_t last_poll_us;
    lsn_t last_poll_event_lsn;
    struct catch_up_progress progress;
    int64_t table_bytes;
};

static void request_step(void *context)
{
    const struct postgres_source *source = context;
    source->options.request_step(source->options.context);
}

static void change_state(struct postgres_source *source, enum source_state state)
{
    source->state = state;
    switch (state) {
    case SOURCE_STANDBY:
        source->status.state = RELAY_STANDBY;
        source->was_standby = true;
        source->failure_count = 0;
        break;
    case SOURCE_STREAMING:
        source->status.state = RELAY_STREAMING;
        source->was_standby = false;
        source->stream_count++;
        break;
    case SOURCE_RECONNECT_PLANNED:
    case SOURCE_SESSION_FAILED:
    case SOURCE_DECODING_FAILED:
        request_step(source);
        break;
    case SOURCE_RELEASING_SLOT:
        slot_monitor_request_poll(source->slot_monitor, SLOT_MONITOR_MIN_INTERVAL_US);
        break;
    case SOURCE_CONNECTING:
    case SOURCE_CLOSED:
        break;
    }
}

static bool has_usable_session(const struct postgres_source *source)
{
    return source->state == SOURCE_STANDBY || source->state == SOURCE_STREAMING;
}

static bool is_closing(const struct postgres_source *source)
{
    return source->state == SOURCE_RELEASING_SLOT || source->state == SOURCE_CLOSED;
}

static void set_last_error(struct postgres_source *source, const struct error *err)
{
    source->last_error = *err;
    source->has_last_error = true;
}

static void plan_reconnect(struct postgres_source *source)
{
    if (has_usable_session(source) || source->state == SOURCE_DECODING_FAILED)
        change_state(source, SOURCE_RECONNECT_PLANNED);
}

static void on_disconnect(void *context, const struct error *err)
{
    struct postgres_source *source = context;
    if (is_closing(source)) {
        change_state(source, SOURCE_CLOSED);
    } else if (source->state == SOURCE_STREAMING && err->kind == ERROR_BAD_EVENT) {
        set_last_error(source, err);
        change_state(source, SOURCE_DECODING_FAILED);
    } else if (has_usable_session(source) || source->state == SOURCE_DECODING_FAILED ||
               err->kind == ERROR_GAP) {
        /* The first cause is the one reported, except that a gap takes precedence. */
        set_last_error(source, err);
        change_state(source, SOURCE_SESSION_FAILED);
    }
}

static void on_reconnect_request(void *context, const struct error *gap)
{
    struct postgres_source *source = context;
    /* The polls have compared the catalog with a baseline that may just have been replaced. */
    source->validated_at_s = 0;
    if (gap)
        on_disconnect(source, gap);
    else
        plan_reconnect(source);
}

static void set_fatal_error(struct postgres_source *source, const struct error *err)
{
    source->fatal_error = *err;
    source->status.fatal_error = &source->fatal_error;
}

static lsn_t get_confirmable_lsn(void *context)
{
    const struct postgres_source *source = context;
    return delivery_get_watermarks(source->options.delivery)->confirmable.lsn;
}

static void on_table_size(void *context, int64_t table_bytes)
{
    ((struct postgres_source *)context)->table_bytes = table_bytes;
}

static bool update_flow_state(struct postgres_source *source)
{
    const struct delivery *delivery = source->options.delivery;
    lsn_t previous_event_lsn = source->last_poll_event_lsn;
    source->last_poll_event_lsn = delivery_get_resume_point(delivery).last_event_lsn;
    return source->last_poll_event_lsn > previous_event_lsn && delivery_is_keeping_up(delivery);
}

static struct source_attachment build_attachment(const struct postgres_source *source)
{
    const struct session *session = source->session;
    return (struct source_attachment){.relay_id = session->relay_id,
                                      .identity = session->identity,
                                      .limit = session->valid_limit,
                                      .confirmed_lsn = source->slot_status.confirmed_lsn,
                                      .generation = session->inspection.generation};
}

static void handle_standby_status(struct postgres_source *source,
                                  const struct slot_status *slot_status)
{
    /* A restart of Postgres can move the slot back, and this relay may acquire it first. */
    const struct source_attachment attachment = build_attachment(source);
    if (!source->options.config->delivery.exactly_once)
        delivery_follow_slot(source->options.delivery, &attachment);
    checkpointer_handle_standby_status(source->checkpointer, source->query_queue, slot_status);
    if (slot_status->active_pid == 0 || !slot_status->is_catalog_unchanged)
        plan_reconnect(source);
}

static void handle_streaming_status(struct postgres_source *source,
                                    const struct slot_status *slot_status, lsn_t verified_lsn)
{
    if (!read_coordinator_handle_slot_status(source->coordinator, slot_status,
                                             update_flow_state(source))) {
        struct error err;
        error_write(&err, ERROR_UNAVAILABLE,
                    "server process %d no longer holds replication slot \"%s\"",
                    source->session->walsender_pid, source->options.config->postgres.slot);
        on_disconnect(source, &err);
    } else if (!slot_status->is_catalog_unchanged) {
        log_info("the publication, a table or synchronous_standby_names has changed: validating");
        plan_reconnect(source);
    } else {
        source->verified_lsn = MAX(source->verified_lsn, verified_lsn);
    }
    AUTO(string)
    char *progress_message =
        catch_up_progress_update(&source->progress, get_confirmable_lsn(source),
                                 slot_status->wal_end, clock_get_monotonic_us());
    if (progress_message)
        log_info("%s", progress_message);
}

/* Returns the LSN that may be confirmed to Postgres. */
static lsn_t step_checkpointer(struct postgres_source *source)
{
    return checkpointer_step(source->checkpointer, stream_verifier_is_done(source->stream_verifier)
                                                       ? source->verified_lsn
                                                       : 0);
}

/* The next poll shows whether the slot has advanced. */
static void on_slot_advanced(void *, const PGresult *)
{
}

/* The walsender has failed, so the query connection confirms the events that it had sent. */
static void handle_failed_stream_status(struct postgres_source *source,
                                        const struct slot_status *slot_status, lsn_t verified_lsn)
{
    const struct config *config = source->options.config;
    struct position received = delivery_get_watermarks(source->options.delivery)->received;
    source->verified_lsn = MAX(source->verified_lsn, verified_lsn);
    lsn_t lsn = step_checkpointer(source);
    AUTO(string)
    char *advance_query = stream_verifier_is_done(source->stream_verifier)
                              ? slot_build_advance_query(source->session->query_conn, config, lsn)
                              : nullptr;
    lsn_t reached_lsn = advance_query ? slot_status->confirmed_lsn : source->verified_lsn;
    /* A Kafka transaction that holds a part of a Postgres transaction can never commit. */
    if (reached_lsn >= received.lsn || (config->delivery.exactly_once && received.ordinal > 0))
        set_fatal_error(source, &source->last_error);
    else if (!slot_status->slot_exists || !slot_status->is_catalog_unchanged)
        plan_reconnect(source);
    else if (advance_query && lsn > reached_lsn && slot_status->active_pid == 0)
        query_queue_submit(source->query_queue, advance_query, true, on_slot_advanced, source);
}

static void on_slot_status(void *context, const struct slot_status *slot_status, lsn_t verified_lsn)
{
    struct postgres_source *source = context;
    source->slot_status = *slot_status;
    source->last_poll_us = clock_get_monotonic_us();
    source->status.confirmed_lsn = slot_status->confirmed_lsn;
    if (slot_status->is_catalog_unchanged && slot_status->time_s != 0)
        source->validated_at_s = slot_status->time_s;
    request_step(source);
    if (source->state == SOURCE_RELEASING_SLOT)
        slot_monitor_request_poll(source->slot_monitor, SLOT_MONITOR_MIN_INTERVAL_US);
    if (is_closing(source))
        return;
    if (slot_status->timeline > source->session->identity.timeline) {
        log_info("the server has moved to timeline %" PRIu32, slot_status->timeline);
        plan_reconnect(source);
    } else if (source->state == SOURCE_DECODING_FAILED) {
        handle_failed_stream_status(source, slot_status, verified_lsn);
    } else if (source->coordinator) {
        handle_streaming_status(source, slot_status, verified_lsn);
    } else {
        handle_standby_status(source, slot_status);
    }
}

static void close_session(struct postgres_source *source)
{
    checkpointer_detach_session(source->checkpointer);
    read_coordinator_free(source->coordinator);
    slot_monitor_free(source->slot_monitor);
    query_queue_free(source->query_queue);
    session_free(source->session);
    source->query_queue = nullptr;
    source->slot_monitor = nullptr;
    source->coordinator = nullptr;
    source->session = nullptr;
}

static void schedule_reconnect(struct postgres_source *source, enum relay_state state,
                               enum log_level level)
{
    source->status.state = state;
    if (source->has_last_error)
        log_diagnostic(level, &source->last_error);
    connector_schedule_connect(source->connector, backoff_get_delay_us(source->failure_count++),
                               source->validated_at_s);
}

static void attach_session(struct postgres_source *source, struct session *session)
{
    source->session = session;
    source->session_start_us = clock_get_monotonic_us();
    source->has_last_error = false;
    source->verified_lsn = 0;
    source->query_queue =
        query_queue_new(source->options.base, session->query_conn, on_disconnect, source);
    const struct slot_monitor_callbacks callbacks = {
        .get_confirmable_lsn = get_confirmable_lsn,
        .on_slot_status = on_slot_status,
        .on_table_size =
            source->options.config->observability.listen_address ? on_table_size : nullptr,
        .context = source,
    };
    source->slot_monitor =
        slot_monitor_new(source->options.base, session, source->query_queue, &callbacks);
}

static void enter_standby(struct postgres_source *source)
{
    if (source->status.state != RELAY_STANDBY)
        log_info("slot \"%s\" is in use by server process %d: standing by",
                 source->options.config->postgres.slot, source->slot_status.active_pid);
    change_state(source, SOURCE_STANDBY);
    checkpointer_handle_standby_status(source->checkpointer, source->query_queue,
                                       &source->slot_status);
    delivery_enter_standby(source->options.delivery);
}

static void start_streaming(struct postgres_source *source)
{
    const struct config *config = source->options.config;
    struct delivery *delivery = source->options.delivery;
    struct session *session = source->session;
    lsn_t reached_lsn =
        position_min(delivery_get_watermarks(delivery)->received, session->valid_limit).lsn;
    if (reached_lsn != 0 && source->slot_status.confirmed_lsn > reached_lsn &&
        !source->was_standby && !config->delivery.exactly_once &&
        checkpointer_is_refused(source->checkpointer))
        log_warning("slot \"%s\" moved from " LSN_FORMAT " to " LSN_FORMAT " while walpost was not "
                    "connected: unless another walpost did that, events may be missing",
                    config->postgres.slot, LSN_ARGS(reached_lsn),
                    LSN_ARGS(source->slot_status.confirmed_lsn));

    const struct source_attachment attachment = build_attachment(source);
    delivery_attach_source(delivery, &attachment);
    checkpointer_attach_session(source->checkpointer, session, source->query_queue);
    const struct change_sink sink =
        delivery_sink_attach_session(source->options.sink, session, source->slot_monitor);
    const struct reader_options reader_options = {
        .base = source->options.base,
        .config = config,
        .session = session,
        .query_queue = source->query_queue,
        .router = delivery_get_router(delivery),
        .sink = stream_verifier_attach_session(source->stream_verifier, session, sink),
        .on_disconnect = on_disconnect,
        .context = source,
    };
    source->coordinator =
        read_coordinator_new(&reader_options, session, &source->reconnect_state, source->worker,
                             delivery_get_watermarks(delivery), request_step);
    change_state(source, SOURCE_STREAMING);
    log_info("streaming from slot \"%s\" at " LSN_FORMAT, config->postgres.slot,
             LSN_ARGS(get_confirmable_lsn(source)));
}

static void handle_connect_failure(struct postgres_source *source, const struct error *err,
                                   enum connect_action action)
{
    set_last_error(source, err);
    if (action == CONNECT_HALT) {
        source->divergence_error = *err;
        source->status.halt_error = &source->divergence_error;
        schedule_reconnect(source, RELAY_HALTED, LOG_LEVEL_ERROR);
    } else if (action == CONNECT_STOP) {
        set_fatal_error(source, err);
    } else {
        schedule_reconnect(source, source->status.halt_error ? RELAY_HALTED : RELAY_CONNECTING,
                           LOG_LEVEL_WARNING);
    }
}

static void store_deferred_error(struct postgres_source *source)
{
    const struct error *failure =
        diagnostics_find_error(&source->session->inspection.deferred_diagnostics);
    source->status.deferred_error = failure ? &source->deferred_error : nullptr;
    if (!failure)
        return;
    source->deferred_error = *failure;
    if (source->session->outcome == SESSION_STREAMING)
        log_warning("stopping once the earlier events are delivered: %s", failure->message);
}

static void on_session_opened(void *context, struct session *session, enum connect_action action)
{
    struct postgres_source *source = context;
    request_step(source);
    source->status.startup_lsn = source->reconnect_state.startup_lsn;
    if (session->slot_status.wal_end != 0) {
        source->slot_status = session->slot_status;
        source->last_poll_us = clock_get_monotonic_us();
    }
    if (action != CONNECT_USE_SESSION) {
        handle_connect_failure(source, &session->err, action);
        session_free(session);
        return;
    }
    source->status.halt_error = nullptr;
    source->status.confirmed_lsn = source->slot_status.confirmed_lsn;
    attach_session(source, session);
    store_deferred_error(source);
    if (session->outcome == SESSION_STREAMING)
        start_streaming(source);
    else if (source->status.deferred_error)
        set_fatal_error(source, source->status.deferred_error);
    else
        enter_standby(source);
}

static void replace_session(struct postgres_source *source)
{
    bool was_suspended = source->coordinator && read_coordinator_was_suspended(source->coordinator);
    bool is_planned = source->state == SOURCE_RECONNECT_PLANNED;
    if (clock_get_monotonic_us() - source->session_start_us > BACKOFF_RESET_US ||
        (is_planned && source->failure_count < 2))
        source->failure_count = 0;
    close_session(source);
    change_state(source, SOURCE_CONNECTING);
    if (!is_planned && source->last_error.kind == ERROR_GAP) {
        set_fatal_error(source, &source->last_error);
        return;
    }
    if (was_suspended)
        delivery_enter_standby(source->options.delivery);
    else
        delivery_detach_source(source->options.delivery);
    if (!is_planned)
        error_write_prefix(&source->last_error, "reconnecting to Postgres");
    bool is_standby = is_planned && source->status.state == RELAY_STANDBY;
    schedule_reconnect(source, is_standby ? RELAY_STANDBY : RELAY_CONNECTING, LOG_LEVEL_WARNING);
}

static void confirm_checkpointed_lsn(struct postgres_source *source)
{
    lsn_t lsn = step_checkpointer(source);
    if (lsn > source->slot_status.confirmed_lsn)
        read_coordinator_confirm_lsn(source->coordinator, lsn);
}

static void close_failed_stream(struct postgres_source *source)
{
    if (source->coordinator) {
        log_warning("stopping once the earlier events are delivered: %s",
                    source->last_error.message);
        read_coordinator_free(source->coordinator);
        source->coordinator = nullptr;
        delivery_handle_source_idle(source->options.delivery, false);
    }
    slot_monitor_request_poll(source->slot_monitor, CONFIRM_INTERVAL_US);
}

void postgres_source_step(struct postgres_source *source)
{
    if ((source->state == SOURCE_STREAMING || source->state == SOURCE_DECODING_FAILED) &&
        delivery_is_detached(source->options.delivery))
        plan_reconnect(source);
    if (source->state == SOURCE_RECONNECT_PLANNED || source->state == SOURCE_SESSION_FAILED)
        replace_session(source);
    else if (source->state == SOURCE_DECODING_FAILED)
        close_failed_stream(source);
    else if (source->state == SOURCE_STANDBY)
        slot_monitor_request_poll(source->slot_monitor, STANDBY_POLL_INTERVAL_US);
    if (source->state != SOURCE_STREAMING)
        return;
    confirm_checkpointed_lsn(source);
    read_coordinator_step(source->coordinator);
    /* Without new events, the confirmation can wait for the regular poll. */
    if (get_confirmable_lsn(source) > source->slot_status.confirmed_lsn) {
        if (source->is_draining) {
            slot_monitor_request_validation(source->slot_monitor);
            slot_monitor_request_poll(source->slot_monitor, SLOT_MONITOR_MIN_INTERVAL_US);
        } else if (delivery_get_resume_point(source->options.delivery).last_event_lsn >=
                   source->slot_status.confirmed_lsn) {
            slot_monitor_request_poll(source->slot_monitor, CONFIRM_INTERVAL_US);
        }
    }
}

void postgres_source_start_drain(struct postgres_source *source)
{
    source->is_draining = true;
}

struct postgres_source *postgres_source_new(const struct postgres_source_options *options)
{
    struct postgres_source *source = memory_new(1, sizeof(*source));
    source->options = *options;
    source->worker = worker_new(options->base);
    const struct connector_options connector_options = {
        .base = options->base,
        .config = options->config,
        .delivery = options->delivery,
        .worker = source->worker,
        .reconnect_state = &source->reconnect_state,
        .on_session_opened = on_session_opened,
        .context = source,
    };
    source->connector = connector_new(&connector_options);
    const struct checkpointer_options checkpointer_options = {
        .base = options->base,
        .config = options->config,
        .delivery = options->delivery,
        .reconnect_state = &source->reconnect_state,
        .request_step = request_step,
        .request_reconnect = on_reconnect_request,
        .context = source,
    };
    source->checkpointer = checkpointer_new(&checkpointer_options);
    source->stream_verifier = stream_verifier_new(&checkpointer_options, source->checkpointer);
    source->table_bytes = -1;
    connector_schedule_connect(source->connector, 0, 0);
    return source;
}

void postgres_source_close(struct postgres_source *source)
{
    connector_close(source->connector);
    checkpointer_close(source->checkpointer);
    if (source->state != SOURCE_STREAMING) {
        close_session(source);
        change_state(source, SOURCE_CLOSED);
        return;
    }
    /* Waits for the walsender to exit, so that the next command finds the slot inactive. */
    read_coordinator_free(source->coordinator);
    source->coordinator = nullptr;
    change_state(source, SOURCE_RELEASING_SLOT);
}

bool postgres_source_is_busy(const struct postgres_source *source)
{
    return worker_is_busy(source->worker) || checkpointer_is_busy(source->checkpointer) ||
           (source->state == SOURCE_RELEASING_SLOT &&
            source->slot_status.active_pid == source->session->walsender_pid);
}

void postgres_source_free(struct postgres_source *source)
{
    close_session(source);
    worker_free(source->worker);
    connector_free(source->connector);
    stream_verifier_free(source->stream_verifier);
    checkpointer_free(source->checkpointer);
    baseline_cache_deinit(&source->reconnect_state.baseline_cache);
    free(source);
}

struct postgres_source_status postgres_source_get_status(const struct postgres_source *source)
{
    struct postgres_source_status status = source->status;
    status.is_comparing_history = !stream_verifier_is_done(source->stream_verifier);
    status.awaits_checkpoint = checkpointer_is_starting(source->checkpointer);
    if (delivery_sink_has_split_transaction(source->options.sink))
        status.fatal_error = &source->deferred_error;
    return status;
}

void postgres_source_fill_gauges(const struct postgres_source *source, struct relay_gauges *gauges)
{
    bool is_current = clock_get_monotonic_us() - source->last_poll_us < GAUGE_MAX_AGE_US;
    slot_status_fill_gauges(is_current ? &source->slot_status : &(struct slot_status){}, gauges);
    gauges->table_bytes = is_current ? source->table_bytes : -1;
    gauges->counters.ignored_messages =
        delivery_sink_get_ignored_message_count(source->options.sink);
    gauges->counters.postgres_reconnects = source->stream_count > 0 ? source->stream_count - 1 : 0;
    gauges->state = source->status.state;
    if (source->coordinator)
        gauges->not_ready_reason = read_coordinator_get_not_ready_reason(source->coordinator);
    else if (source->status.state != RELAY_STANDBY)
        gauges->not_ready_reason =
            source->has_last_error ? source->last_error.message : "connecting to Postgres";
}
