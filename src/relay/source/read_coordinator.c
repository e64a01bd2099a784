#include "walpost/relay/source/read_coordinator.h"

#include "walpost/observability/log.h"
#include "walpost/relay/source/catch_up.h"
#include "walpost/relay/source/stream_reader.h"
#include "walpost/system/clock.h"
#include "walpost/util/cancellation.h"

static constexpr int64_t MIN_RESTART_INTERVAL_US = 3 * SECOND_US;
/* The delay after a catch-up that failed, or was slower than the stream. */
static constexpr int64_t CATCH_UP_COOLDOWN_US = 60 * SECOND_US;

enum read_mode {
    MODE_STREAMING,
    MODE_PREPARING,  /* a catch-up connects and decodes its first range */
    MODE_BULK,       /* the catch-up supplies the rows, and the stream is paused */
    MODE_LAST_RANGE, /* as MODE_BULK; the stream is to restart at `handover_lsn` */
    MODE_HANDOVER,   /* as MODE_BULK; the stream starts at `handover_lsn` */
    MODE_ENDING,     /* the catch-up has finished, and the next step frees it */
};

struct restart_job {
    struct cancel_token cancel_token;
    struct read_coordinator *coordinator; /* the worker thread must not use it */
    const struct config *config;
    struct pg_endpoint endpoint;
    struct reconnect_state *reconnect_state;
    PGconn *stream_conn;
    lsn_t start_lsn;
    bool advance_restart_lsn;
    struct error err;
};

struct read_coordinator {
    struct reader_options options;
    struct session *session;
    struct reconnect_state *reconnect_state;
    struct worker *worker;
    const struct watermarks *watermarks;
    void (*request_step)(void *context);

    enum read_mode mode;
    struct catch_up *catch_up; /* nullptr in MODE_STREAMING */
    lsn_t handover_lsn;        /* the end of the catch-up's last range */
    int64_t cooldown_end_us;

    struct stream_reader *stream_reader; /* nullptr during a restart, and after a failed one */
    struct restart_job *restart_job;
    struct cancel_scope jobs;
    bool needs_restart;
    bool is_next_status_stale; /* its query may have run before the last restart completed */
    int64_t last_restart_us;
    lsn_t last_restart_lsn;     /* the slot's restart_lsn at `last_restart_us` */
    lsn_t required_restart_lsn; /* the restart_lsn that a new stream could advance the slot to */

    struct slot_status slot_status;
    int64_t last_poll_us;
    lsn_t last_poll_received_lsn; /* the received watermark at `last_poll_us` */
};

static bool is_reading_in_bulk(const struct read_coordinator *coordinator)
{
    return coordinator->mode == MODE_BULK || coordinator->mode == MODE_LAST_RANGE ||
           coordinator->mode == MODE_HANDOVER;
}

static void change_mode(struct read_coordinator *coordinator, enum read_mode mode)
{
    coordinator->mode = mode;
    switch (mode) {
    case MODE_STREAMING:
        catch_up_free(coordinator->catch_up);
        coordinator->catch_up = nullptr;
        if (coordinator->stream_reader && !coordinator->needs_restart)
            stream_reader_resume(coordinator->stream_reader);
        break;
    case MODE_BULK:
        log_info("reading the backlog in bulk: %.1f MB of WAL",
                 (double)(coordinator->slot_status.wal_end - coordinator->last_poll_received_lsn) /
                     (1 << 20));
        coordinator->last_restart_us = clock_get_monotonic_us();
        coordinator->last_restart_lsn = coordinator->required_restart_lsn = 0;
        if (coordinator->stream_reader)
            stream_reader_pause(coordinator->stream_reader);
        break;
    case MODE_LAST_RANGE:
        coordinator->needs_restart = true;
        break;
    case MODE_ENDING:
        coordinator->request_step(coordinator->options.context);
        break;
    case MODE_PREPARING:
    case MODE_HANDOVER:
        break;
    }
}

static void run_restart(void *job)
{
    struct restart_job *restart_job = job;
    restart_job->stream_conn = session_restart_stream(
        restart_job->config, &restart_job->endpoint, restart_job->stream_conn,
        restart_job->start_lsn, restart_job->advance_restart_lsn, restart_job->reconnect_state,
        &restart_job->err);
}

static void finish_restart(void *job)
{
    struct restart_job *restart_job = job;
    struct read_coordinator *coordinator = restart_job->coordinator;
    if (!cancel_token_release(&restart_job->cancel_token)) {
        PQfinish(restart_job->stream_conn);
    } else if (restart_job->stream_conn) {
        coordinator->restart_job = nullptr;
        coordinator->is_next_status_stale = true;
        coordinator->last_restart_us = clock_get_monotonic_us();
        coordinator->session->stream_conn = restart_job->stream_conn;
        coordinator->session->walsender_pid = coordinator->reconnect_state->walsender.pid;
        coordinator->stream_reader = stream_reader_new(&coordinator->options);
        if (is_reading_in_bulk(coordinator) || coordinator->needs_restart)
            stream_reader_pause(coordinator->stream_reader);
        coordinator->request_step(coordinator->options.context);
    } else {
        coordinator->restart_job = nullptr;
        restart_job->err.kind = ERROR_UNAVAILABLE;
        coordinator->options.on_disconnect(coordinator->options.context, &restart_job->err);
    }
    free(restart_job);
}

static void restart_stream(struct read_coordinator *coordinator)
{
    stream_reader_free(coordinator->stream_reader);
    bool is_handover = coordinator->mode == MODE_LAST_RANGE;
    if (is_handover)
        change_mode(coordinator, MODE_HANDOVER);
    struct restart_job *restart_job = memory_new(1, sizeof(*restart_job));
    *restart_job = (struct restart_job){
        .coordinator = coordinator,
        .config = coordinator->options.config,
        .endpoint = pg_get_endpoint(coordinator->options.session->query_conn),
        .reconnect_state = coordinator->reconnect_state,
        .stream_conn = coordinator->session->stream_conn,
        .start_lsn =
            is_handover ? coordinator->handover_lsn : coordinator->watermarks->confirmable.lsn,
        .advance_restart_lsn = !is_handover && coordinator->required_restart_lsn >
                                                   coordinator->slot_status.restart_lsn,
    };
    coordinator->stream_reader = nullptr;
    coordinator->session->stream_conn = nullptr;
    coordinator->restart_job = restart_job;
    coordinator->needs_restart = false;
    coordinator->last_restart_lsn = coordinator->slot_status.restart_lsn;
    cancel_scope_add_token(&coordinator->jobs, &restart_job->cancel_token);
    worker_submit(coordinator->worker, run_restart, finish_restart, restart_job);
}

static lsn_t on_pause_stream(void *context)
{
    const struct read_coordinator *coordinator = context;
    if (coordinator->stream_reader)
        stream_reader_pause_after_commit(coordinator->stream_reader);
    return coordinator->watermarks->received.lsn;
}

static bool on_acquire_sink(void *context)
{
    struct read_coordinator *coordinator = context;
    if (coordinator->mode == MODE_PREPARING)
        change_mode(coordinator, MODE_BULK);
    /* While restart_lsn advances nothing can be confirmed, so a crash would cause duplicates. */
    if (coordinator->restart_job)
        return !coordinator->restart_job->advance_restart_lsn;
    if (!coordinator->stream_reader)
        return false;
    stream_reader_disconnect_if_suspended(coordinator->stream_reader);
    return stream_reader_is_connected(coordinator->stream_reader);
}

static void on_range_done(void *context, lsn_t restart_lsn)
{
    ((struct read_coordinator *)context)->required_restart_lsn = restart_lsn;
}

/* Until the slot's restart_lsn has advanced, the previous restart has yet to take effect. */
static bool would_restart_free_wal(const struct read_coordinator *coordinator)
{
    lsn_t restart_lsn = coordinator->slot_status.restart_lsn;
    return coordinator->mode == MODE_BULK && !coordinator->restart_job &&
           coordinator->required_restart_lsn > restart_lsn &&
           coordinator->slot_status.confirmed_lsn > coordinator->required_restart_lsn &&
           restart_lsn > coordinator->last_restart_lsn &&
           coordinator->last_poll_us - coordinator->last_restart_us > MIN_RESTART_INTERVAL_US;
}

/* A new stream first rereads the WAL from restart_lsn, which can overlap with the last range. */
static void on_last_range(void *context, lsn_t end_lsn)
{
    struct read_coordinator *coordinator = context;
    if (coordinator->mode == MODE_PREPARING)
        change_mode(coordinator, MODE_BULK);
    coordinator->handover_lsn = end_lsn;
    change_mode(coordinator, MODE_LAST_RANGE);
}

static void on_catch_up_finished(void *context, lsn_t reached_lsn, const char *reason)
{
    struct read_coordinator *coordinator = context;
    /* A stream that starts at `handover_lsn` would skip any part of the last range that is unread.
     */
    bool is_stream_usable = coordinator->mode == MODE_HANDOVER
                                ? reached_lsn >= coordinator->handover_lsn
                                : !is_reading_in_bulk(coordinator);
    coordinator->needs_restart = !is_stream_usable;
    if (reason) {
        log_info("streaming the backlog, not reading it in bulk: %s", reason);
        coordinator->cooldown_end_us = clock_get_monotonic_us() + CATCH_UP_COOLDOWN_US;
    } else if (is_reading_in_bulk(coordinator)) {
        log_info("the backlog is read: streaming again");
    }
    change_mode(coordinator, MODE_ENDING);
}

void read_coordinator_step(struct read_coordinator *coordinator)
{
    if (coordinator->mode == MODE_ENDING)
        change_mode(coordinator, MODE_STREAMING);
    if (coordinator->needs_restart && coordinator->stream_reader)
        restart_stream(coordinator);
    if (coordinator->catch_up)
        catch_up_retry_pending(coordinator->catch_up);
    if (coordinator->stream_reader)
        stream_reader_retry_pending(coordinator->stream_reader);
}

static void start_catch_up_if_due(struct read_coordinator *coordinator,
                                  const struct slot_status *slot_status,
                                  struct stream_stats stream_stats, int64_t now_us)
{
    const struct config *config = coordinator->options.config;
    lsn_t received_lsn = coordinator->watermarks->received.lsn;
    if (config->delivery.catch_up == AUTO_MODE_OFF || coordinator->mode != MODE_STREAMING ||
        coordinator->options.session->inspection.in_recovery ||
        slot_status->wal_end <= received_lsn)
        return;
    /* The lag must exceed the WAL that the stream rereads from restart_lsn afterwards. */
    uint64_t lag_bytes = slot_status->wal_end - received_lsn;
    if (lag_bytes < (uint64_t)config->delivery.catch_up_after_bytes) {
        coordinator->cooldown_end_us = 0;
        return;
    }
    if (received_lsn <= coordinator->last_poll_received_lsn ||
        now_us < coordinator->cooldown_end_us ||
        (received_lsn > slot_status->restart_lsn &&
         lag_bytes < received_lsn - slot_status->restart_lsn))
        return;
    stream_stats.wal_bytes = received_lsn - coordinator->last_poll_received_lsn;
    const struct catch_up_callbacks callbacks = {.pause_stream = on_pause_stream,
                                                 .acquire_sink = on_acquire_sink,
                                                 .on_range_done = on_range_done,
                                                 .on_last_range = on_last_range,
                                                 .on_finished = on_catch_up_finished,
                                                 .context = coordinator};
    change_mode(coordinator, MODE_PREPARING);
    coordinator->catch_up = catch_up_new(&coordinator->options, coordinator->worker, stream_stats,
                                         now_us - coordinator->last_poll_us, &callbacks);
}

bool read_coordinator_handle_slot_status(struct read_coordinator *coordinator,
                                         const struct slot_status *slot_status, bool is_flowing)
{
    /* During a restart the slot is briefly inactive, and then has a new active_pid. */
    bool is_restarting = coordinator->restart_job || coordinator->is_next_status_stale;
    coordinator->is_next_status_stale = false;
    if (!is_restarting && slot_status->active_pid != coordinator->session->walsender_pid)
        return false;
    int64_t now_us = clock_get_monotonic_us();
    if (coordinator->stream_reader) {
        struct stream_stats stream_stats = stream_reader_take_stats(coordinator->stream_reader);
        if (is_flowing && !is_restarting)
            start_catch_up_if_due(coordinator, slot_status, stream_stats, now_us);
    }
    coordinator->slot_status = *slot_status;
    coordinator->last_poll_us = now_us;
    coordinator->last_poll_received_lsn = coordinator->watermarks->received.lsn;
    coordinator->needs_restart |= would_restart_free_wal(coordinator);
    return true;
}

void read_coordinator_confirm_lsn(struct read_coordinator *coordinator, lsn_t lsn)
{
    if (coordinator->stream_reader)
        stream_reader_confirm_lsn(coordinator->stream_reader, lsn);
}

bool read_coordinator_was_suspended(const struct read_coordinator *coordinator)
{
    return coordinator->stream_reader && stream_reader_was_suspended(coordinator->stream_reader);
}

const char *read_coordinator_get_not_ready_reason(const struct read_coordinator *coordinator)
{
    return coordinator->stream_reader
               ? stream_reader_get_not_ready_reason(coordinator->stream_reader)
               : nullptr;
}

struct read_coordinator *
read_coordinator_new(const struct reader_options *options, struct session *session,
                     struct reconnect_state *reconnect_state, struct worker *worker,
                     const struct watermarks *watermarks, void (*request_step)(void *context))
{
    struct read_coordinator *coordinator = memory_new(1, sizeof(*coordinator));
    coordinator->options = *options;
    coordinator->session = session;
    coordinator->reconnect_state = reconnect_state;
    coordinator->worker = worker;
    coordinator->watermarks = watermarks;
    coordinator->request_step = request_step;
    coordinator->slot_status = options->session->slot_status;
    coordinator->last_poll_us = clock_get_monotonic_us();
    coordinator->last_poll_received_lsn = watermarks->received.lsn;
    coordinator->stream_reader = stream_reader_new(options);
    return coordinator;
}

void read_coordinator_free(struct read_coordinator *coordinator)
{
    if (!coordinator)
        return;
    cancel_scope_cancel_all(&coordinator->jobs);
    catch_up_free(coordinator->catch_up);
    stream_reader_free(coordinator->stream_reader);
    PQfinish(coordinator->session->stream_conn);
    coordinator->session->stream_conn = nullptr;
    free(coordinator);
}
