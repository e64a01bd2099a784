#include "walpost/relay/source/catch_up.h"

#include "walpost/postgres/catch_up_reader.h"
#include "walpost/relay/source/temp_file_guard.h"
#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"
#include "walpost/util/cancellation.h"

#include <sys/param.h>

static constexpr int CONNECTION_COUNT = 2;
static constexpr int MAX_BYTES_PER_ITERATION = 512 * 1024;

/* A bulk read that is not being consumed keeps its temporary file and its snapshot. */
static constexpr int64_t BACKPRESSURE_TIMEOUT_US = 5 * SECOND_US;

static constexpr int64_t RECEIVE_TIMEOUT_US = (CATCH_UP_STATEMENT_TIMEOUT_S + 2) * SECOND_US;

enum catch_up_state {
    CATCH_UP_RUNNING,
    CATCH_UP_AWAITING_SINK, /* `acquire_sink` has returned false */
    CATCH_UP_FINISHED,      /* final */
};

enum range_state {
    RANGE_IDLE,
    RANGE_DECODING,
    RANGE_QUERYING_LIMITS,
    RANGE_READY,
    RANGE_DRAINED, /* every message is read */
};

struct range_connection {
    struct catch_up *catch_up;
    struct catch_up_reader *reader;
    struct event *read_event;
    enum range_state state;
    lsn_t start_lsn;
    int64_t requested_us;
    struct catch_up_limits limits; /* of its slot copy, at the range's end */
    /* the message that showed the range to be decoded, until it is dispatched */
    struct bytes first_message;
    bool is_next_requested; /* the next range is requested, or there will be none */
};

struct connect_job {
    struct cancel_token cancel_token;
    struct catch_up *catch_up; /* the worker thread must not use it */
    const struct config *config;
    struct pg_endpoint endpoint;
    struct catch_up_reader *readers[CONNECTION_COUNT];
    struct error err;
};

struct catch_up {
    struct reader_options options;
    struct worker *worker;
    struct catch_up_callbacks callbacks;
    double stream_rate;
    /* of the stream, and then of the last range that was sent */
    struct stream_stats recent_stats;
    struct cancel_scope jobs;
    struct catch_up_limits initial_limits;

    struct change_dispatcher *dispatcher;
    struct range_connection connections[CONNECTION_COUNT];
    struct range_connection *current;
    struct event *read_timer;
    struct event *backpressure_timer;
    struct temp_file_guard *temp_file_guard; /* active while a connection decodes */
    enum catch_up_state state;
    const char *stop_reason; /* why no range follows those that are requested */
};

/* Returns false if the catch-up had already finished. */
static bool change_state(struct catch_up *catch_up, enum catch_up_state state)
{
    if (catch_up->state == CATCH_UP_FINISHED)
        return false;
    catch_up->state = state;
    return true;
}

static void finish_catch_up(struct catch_up *catch_up, const char *reason)
{
    if (!change_state(catch_up, CATCH_UP_FINISHED))
        return;
    event_del(catch_up->read_timer);
    event_del(catch_up->backpressure_timer);
    temp_file_guard_stop(catch_up->temp_file_guard);
    for (int i = 0; i < CONNECTION_COUNT; i++)
        if (catch_up->connections[i].read_event)
            event_del(catch_up->connections[i].read_event);
    catch_up->callbacks.on_finished(catch_up->callbacks.context,
                                    change_dispatcher_get_boundary_lsn(catch_up->dispatcher),
                                    reason);
}

static struct range_connection *get_other_connection(struct catch_up *catch_up,
                                                     const struct range_connection *connection)
{
    return &catch_up->connections[connection == catch_up->connections];
}

static lsn_t plan_next_range(struct catch_up *catch_up, const struct catch_up_limits *limits)
{
    const struct catch_up_backlog backlog = {
        .restart_lsn = limits->restart_lsn,
        .confirmed_lsn = limits->confirmed_lsn,
        .max_readable_lsn = limits->max_readable_lsn,
        .threshold_bytes = (uint64_t)catch_up->options.config->delivery.catch_up_after_bytes,
        .recent_stats = catch_up->recent_stats,
        .uses_tls = PQsslInUse(catch_up->options.session->query_conn),
        .has_started = limits != &catch_up->initial_limits,
    };
    return catch_up_plan_next_range(&backlog, &catch_up->stop_reason);
}

static void wait_for_input(struct range_connection *connection)
{
    event_loop_schedule_timer(connection->read_event, RECEIVE_TIMEOUT_US);
}

static void request_range(struct range_connection *connection, const char *source_slot,
                          lsn_t start_lsn, lsn_t end_lsn)
{
    struct error err;
    *connection = (struct range_connection){.catch_up = connection->catch_up,
                                            .reader = connection->reader,
                                            .read_event = connection->read_event,
                                            .state = RANGE_DECODING,
                                            .start_lsn = start_lsn,
                                            .requested_us = clock_get_monotonic_us()};
    struct catch_up *catch_up = connection->catch_up;
    if (!catch_up_reader_request_range(connection->reader, source_slot, end_lsn, &err)) {
        finish_catch_up(catch_up, err.message);
        return;
    }
    wait_for_input(connection);
    temp_file_guard_start(
        catch_up->temp_file_guard,
        catch_up_plan_get_temp_file_limit(&catch_up->recent_stats, end_lsn - start_lsn));
}

/* Starts the range after `connection`'s, once that is decoded and the other connection is idle. */
static void request_next_range(struct range_connection *connection)
{
    struct catch_up *catch_up = connection->catch_up;
    struct range_connection *next = get_other_connection(catch_up, connection);
    if (connection->state != RANGE_READY || connection->is_next_requested ||
        next->state != RANGE_IDLE)
        return;
    connection->is_next_requested = true;
    lsn_t end_lsn = catch_up->stop_reason ? 0 : plan_next_range(catch_up, &connection->limits);
    if (end_lsn != 0)
        request_range(next, catch_up_reader_get_slot_name(connection->reader),
                      connection->limits.confirmed_lsn, end_lsn);
    else if (connection->limits.max_readable_lsn > connection->limits.confirmed_lsn)
        catch_up->callbacks.on_last_range(catch_up->callbacks.context,
                                          connection->limits.confirmed_lsn);
}

static void switch_connection(struct catch_up *catch_up)
{
    struct range_connection *connection = catch_up->current;
    connection->state = RANGE_IDLE;
    event_del(connection->read_event);
    catch_up->recent_stats = change_dispatcher_take_stats(catch_up->dispatcher);
    catch_up->recent_stats.wal_bytes = connection->limits.confirmed_lsn - connection->start_lsn;
    catch_up->current = get_other_connection(catch_up, connection);
    if (catch_up->current->state == RANGE_IDLE) {
        finish_catch_up(catch_up, catch_up->stop_reason);
    } else {
        catch_up->callbacks.on_range_done(catch_up->callbacks.context,
                                          connection->limits.restart_lsn);
        request_next_range(catch_up->current);
    }
}

/* Passes the next message to the dispatcher. Returns false if there is none yet. */
static bool read_next_message(struct catch_up *catch_up, size_t *read_bytes)
{
    struct range_connection *connection = catch_up->current;
    struct bytes message = connection->first_message;
    struct error err;
    connection->first_message = (struct bytes){};
    enum catch_up_read_result result =
        message.data ? CATCH_UP_READ_MESSAGE
                     : catch_up_reader_read_next(connection->reader, &message, &err);
    if (result == CATCH_UP_READ_EMPTY) {
        wait_for_input(connection);
        return false;
    }
    if (result == CATCH_UP_READ_DONE) {
        connection->state = RANGE_DRAINED;
        change_dispatcher_handle_keepalive(catch_up->dispatcher, connection->limits.confirmed_lsn);
        return true;
    }
    if (result == CATCH_UP_READ_FAILED ||
        !change_dispatcher_decode_message(catch_up->dispatcher, message, &err)) {
        finish_catch_up(catch_up, err.message);
        return false;
    }
    *read_bytes += message.size;
    return true;
}

static bool can_dispatch(const struct catch_up *catch_up)
{
    enum range_state state = catch_up->current->state;
    return catch_up->state != CATCH_UP_FINISHED && (state == RANGE_READY || state == RANGE_DRAINED);
}

static void dispatch_messages(struct catch_up *catch_up)
{
    if (!can_dispatch(catch_up))
        return;
    bool has_sink = catch_up->callbacks.acquire_sink(catch_up->callbacks.context);
    change_state(catch_up, has_sink ? CATCH_UP_RUNNING : CATCH_UP_AWAITING_SINK);
    if (!has_sink || (change_dispatcher_has_pending(catch_up->dispatcher) &&
                      !change_dispatcher_dispatch(catch_up->dispatcher)))
        return;
    event_del(catch_up->backpressure_timer);
    size_t read_bytes = 0;
    while (can_dispatch(catch_up)) {
        if (catch_up->current->state == RANGE_DRAINED) {
            switch_connection(catch_up);
        } else if (read_bytes >= MAX_BYTES_PER_ITERATION) {
            event_loop_schedule_timer(catch_up->read_timer, 0);
            break;
        } else if (!read_next_message(catch_up, &read_bytes)) {
            break;
        } else if (!change_dispatcher_dispatch(catch_up->dispatcher)) {
            event_loop_schedule_timer(catch_up->backpressure_timer, BACKPRESSURE_TIMEOUT_US);
            return;
        }
    }
    catch_up->options.sink.on_idle(catch_up->options.sink.context, true);
}

static void on_range_limits(void *context, const PGresult *result)
{
    struct range_connection *connection = context;
    struct catch_up *catch_up = connection->catch_up;
    connection->limits = catch_up_limits_parse(result);
    /* The last record of a range may end beyond the requested end LSN. */
    if (connection->limits.confirmed_lsn == 0 ||
        connection->limits.confirmed_lsn > connection->limits.max_readable_lsn) {
        finish_catch_up(catch_up, "a standby has yet to receive the end of the backlog");
        return;
    }
    connection->state = RANGE_READY;
    double seconds = (double)(clock_get_monotonic_us() - connection->requested_us) / SECOND_US;
    if (seconds > 1 &&
        (double)(connection->limits.confirmed_lsn - connection->start_lsn) / seconds <
            catch_up->stream_rate)
        catch_up->stop_reason = "the measured rate of the stream is higher";
    request_next_range(connection);
    dispatch_messages(catch_up);
}

static void read_first_message(struct range_connection *connection)
{
    struct catch_up *catch_up = connection->catch_up;
    struct error err;
    enum catch_up_read_result result =
        catch_up_reader_read_next(connection->reader, &connection->first_message, &err);
    if (result != CATCH_UP_READ_EMPTY)
        temp_file_guard_stop(catch_up->temp_file_guard);
    if (result == CATCH_UP_READ_EMPTY) {
        wait_for_input(connection);
    } else if (result == CATCH_UP_READ_FAILED) {
        finish_catch_up(catch_up, err.message);
    } else if (result == CATCH_UP_READ_DONE) {
        /* Perhaps one huge transaction, which every further call would decode again. */
        connection->state = RANGE_IDLE;
        catch_up->stop_reason = "a long range of the WAL holds no committed event";
        if (connection == catch_up->current)
            finish_catch_up(catch_up, catch_up->stop_reason);
    } else {
        AUTO(string)
        char *sql = catch_up_limits_build_query(catch_up->options.session->query_conn,
                                                catch_up->options.config,
                                                catch_up_reader_get_slot_name(connection->reader));
        connection->state = RANGE_QUERYING_LIMITS;
        query_queue_submit(catch_up->options.query_queue, sql, true, on_range_limits, connection);
    }
}

static void on_readable(evutil_socket_t, short events, void *context)
{
    struct range_connection *connection = context;
    if (!(events & EV_READ))
        finish_catch_up(connection->catch_up,
                        "a bulk read has had no answer within its statement_timeout");
    else if (connection->state == RANGE_DECODING)
        read_first_message(connection);
    else
        dispatch_messages(connection->catch_up);
}

static void on_read_timer(evutil_socket_t, short, void *context)
{
    dispatch_messages(context);
}

static void on_backpressure_timeout(evutil_socket_t, short, void *context)
{
    struct catch_up *catch_up = context;
    if (catch_up->state == CATCH_UP_AWAITING_SINK)
        event_loop_schedule_timer(catch_up->backpressure_timer, BACKPRESSURE_TIMEOUT_US);
    else
        finish_catch_up(catch_up, "delivery has accepted no event for 5s");
}

static void on_temp_file_limit(void *context, const char *reason)
{
    finish_catch_up(context, reason);
}

static void on_resume(void *context)
{
    catch_up_retry_pending(context);
}

void catch_up_retry_pending(struct catch_up *catch_up)
{
    if (catch_up->state == CATCH_UP_AWAITING_SINK ||
        change_dispatcher_has_pending(catch_up->dispatcher))
        dispatch_messages(catch_up);
}

/* The slot is copied a moment later, and must not have passed the range's end by then. */
static void request_first_range(struct catch_up *catch_up)
{
    struct catch_up_limits *limits = &catch_up->initial_limits;
    lsn_t streamed_lsn = catch_up->callbacks.pause_stream(catch_up->callbacks.context);
    limits->confirmed_lsn = MAX(limits->confirmed_lsn, streamed_lsn);
    lsn_t end_lsn = plan_next_range(catch_up, limits);
    if (end_lsn != 0)
        request_range(catch_up->current, catch_up->options.config->postgres.slot,
                      limits->confirmed_lsn, end_lsn);
    else
        finish_catch_up(catch_up, catch_up->stop_reason);
}

static void run_connect(void *job)
{
    struct connect_job *connect_job = job;
    for (int i = 0; i < CONNECTION_COUNT && (i == 0 || connect_job->readers[i - 1]); i++)
        connect_job->readers[i] =
            catch_up_reader_open(connect_job->config, &connect_job->endpoint, &connect_job->err);
}

static void finish_connect(void *job)
{
    struct connect_job *connect_job = job;
    struct catch_up *catch_up = connect_job->catch_up;
    bool is_cancelled = !cancel_token_release(&connect_job->cancel_token);
    if (!is_cancelled && connect_job->readers[CONNECTION_COUNT - 1]) {
        for (int i = 0; i < CONNECTION_COUNT; i++) {
            struct range_connection *connection = &catch_up->connections[i];
            connection->reader = connect_job->readers[i];
            connection->read_event =
                event_new(catch_up->options.base, catch_up_reader_get_socket(connection->reader),
                          EV_READ, on_readable, connection);
        }
        request_first_range(catch_up);
    } else {
        for (int i = 0; i < CONNECTION_COUNT; i++)
            catch_up_reader_free(connect_job->readers[i]);
        if (!is_cancelled)
            finish_catch_up(catch_up, connect_job->err.message);
    }
    free(connect_job);
}

static void on_initial_limits(void *context, const PGresult *result)
{
    struct catch_up *catch_up = context;
    catch_up->initial_limits = catch_up_limits_parse(result);
    if (catch_up->initial_limits.free_slot_count <= CONNECTION_COUNT) {
        finish_catch_up(
            catch_up,
            "it takes two replication slots and leaves one free: see max_replication_slots");
    } else if (catch_up->initial_limits.free_sender_count <= CONNECTION_COUNT) {
        finish_catch_up(catch_up,
                        "it takes two connections and leaves one free: see max_wal_senders");
    } else if (plan_next_range(catch_up, &catch_up->initial_limits) == 0) {
        const char *reason = catch_up->stop_reason;
        finish_catch_up(catch_up, reason ? reason : "a standby has yet to receive the backlog");
    } else {
        struct connect_job *connect_job = memory_new(1, sizeof(*connect_job));
        connect_job->catch_up = catch_up;
        connect_job->config = catch_up->options.config;
        connect_job->endpoint = pg_get_endpoint(catch_up->options.session->query_conn);
        cancel_scope_add_token(&catch_up->jobs, &connect_job->cancel_token);
        worker_submit(catch_up->worker, run_connect, finish_connect, connect_job);
    }
}

struct catch_up *catch_up_new(const struct reader_options *options, struct worker *worker,
                              struct stream_stats stream_stats, int64_t stream_duration_us,
                              const struct catch_up_callbacks *callbacks)
{
    struct catch_up *catch_up = memory_new(1, sizeof(*catch_up));
    catch_up->options = *options;
    catch_up->worker = worker;
    catch_up->callbacks = *callbacks;
    catch_up->stream_rate = (double)stream_stats.wal_bytes * SECOND_US / (double)stream_duration_us;
    catch_up->recent_stats = stream_stats;
    catch_up->dispatcher = change_dispatcher_new(options, on_resume, catch_up);
    catch_up->read_timer = evtimer_new(options->base, on_read_timer, catch_up);
    catch_up->backpressure_timer = evtimer_new(options->base, on_backpressure_timeout, catch_up);
    catch_up->temp_file_guard =
        temp_file_guard_new(options->base, options->query_queue, on_temp_file_limit, catch_up);
    catch_up->current = catch_up->connections;
    for (int i = 0; i < CONNECTION_COUNT; i++)
        catch_up->connections[i].catch_up = catch_up;
    AUTO(string)
    char *sql = catch_up_limits_build_query(options->session->query_conn, options->config,
                                            options->config->postgres.slot);
    query_queue_submit(options->query_queue, sql, true, on_initial_limits, catch_up);
    return catch_up;
}

void catch_up_free(struct catch_up *catch_up)
{
    if (!catch_up)
        return;
    cancel_scope_cancel_all(&catch_up->jobs);
    query_queue_cancel_callbacks(catch_up->options.query_queue, catch_up);
    for (int i = 0; i < CONNECTION_COUNT; i++) {
        struct range_connection *connection = &catch_up->connections[i];
        query_queue_cancel_callbacks(catch_up->options.query_queue, connection);
        if (connection->read_event)
            event_free(connection->read_event);
        catch_up_reader_free(connection->reader);
    }
    temp_file_guard_free(catch_up->temp_file_guard);
    change_dispatcher_free(catch_up->dispatcher);
    event_free(catch_up->read_timer);
    event_free(catch_up->backpressure_timer);
    free(catch_up);
}
