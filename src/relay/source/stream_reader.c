#include "walpost/relay/source/stream_reader.h"

#include "walpost/policy/read_pacer.h"
#include "walpost/policy/suspension.h"
#include "walpost/postgres/replication_stream.h"
#include "walpost/protocol/replication_message.h"
#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"

/* After this many bytes the reader yields to the event loop. */
static constexpr int MAX_BYTES_PER_ITERATION = 512 * 1024;
/* While the walsender lags, a socket with fewer unread bytes counts as empty. */
static constexpr int MIN_READ_BYTES = 8192;
static constexpr int64_t STATUS_INTERVAL_US = 2500 * MILLISECOND_US;
static constexpr int64_t RECEIVE_TIMEOUT_US = 10 * SECOND_US;

enum reader_state {
    READER_READING,
    READER_PAUSING, /* reads to the end of the current transaction */
    READER_PAUSED,
    READER_DISCONNECTED, /* final */
};

struct stream_reader {
    struct reader_options options;
    struct replication_stream *stream;
    struct change_dispatcher *dispatcher;
    struct read_pacer pacer;
    struct event *read_event;
    struct event *read_timer;
    struct event *status_timer;
    enum reader_state state;
    bool is_read_enabled; /* whether `read_event` is added */

    lsn_t confirmed_lsn;
    int64_t status_interval_us;
    int64_t last_status_us;
    int64_t last_received_us; /* or the last time that reading was paused */
    bool has_pending_query;
    int64_t walsender_idle_us; /* when pg_stat_activity showed the walsender as idle */
};

static void set_read_enabled(struct stream_reader *reader, bool enabled)
{
    if (enabled && !reader->is_read_enabled)
        event_add(reader->read_event, nullptr);
    else if (!enabled && reader->is_read_enabled)
        event_del(reader->read_event);
    reader->is_read_enabled = enabled;
}

static void change_state(struct stream_reader *reader, enum reader_state state)
{
    enum reader_state previous_state = reader->state;
    if (previous_state == READER_DISCONNECTED)
        return;
    reader->state = state;
    switch (state) {
    case READER_READING:
        if (previous_state == READER_PAUSED)
            event_loop_schedule_timer(reader->read_timer, 0);
        break;
    case READER_PAUSING:
        break;
    case READER_DISCONNECTED:
        event_del(reader->status_timer);
        [[fallthrough]];
    case READER_PAUSED:
        set_read_enabled(reader, false);
        event_del(reader->read_timer);
        break;
    }
}

bool stream_reader_is_connected(const struct stream_reader *reader)
{
    return reader->state != READER_DISCONNECTED;
}

static void handle_disconnect(struct stream_reader *reader, const struct error *err)
{
    if (!stream_reader_is_connected(reader))
        return;
    change_state(reader, READER_DISCONNECTED);
    reader->options.on_disconnect(reader->options.context, err);
}

static int64_t get_wal_sender_timeout_us(const struct stream_reader *reader)
{
    return reader->options.session->inspection.wal_sender_timeout_ms * MILLISECOND_US;
}

bool stream_reader_was_suspended(const struct stream_reader *reader)
{
    return suspension_has_occurred(reader->last_status_us, clock_get_monotonic_us(),
                                   get_wal_sender_timeout_us(reader));
}

void stream_reader_disconnect_if_suspended(struct stream_reader *reader)
{
    if (!stream_reader_was_suspended(reader))
        return;
    struct error err;
    error_write(&err, ERROR_UNAVAILABLE,
                "no status update was sent for %" PRId64 " ms, which exceeds wal_sender_timeout "
                "(%" PRId64 " ms): the process was suspended or blocked",
                (clock_get_monotonic_us() - reader->last_status_us) / MILLISECOND_US,
                get_wal_sender_timeout_us(reader) / MILLISECOND_US);
    handle_disconnect(reader, &err);
}

static void send_status_update(struct stream_reader *reader, bool reply_requested)
{
    stream_reader_disconnect_if_suspended(reader);
    if (!stream_reader_is_connected(reader))
        return;
    reader->last_status_us = clock_get_monotonic_us();
    struct error err;

    if (!replication_stream_send_status_update(
            reader->stream, change_dispatcher_get_boundary_lsn(reader->dispatcher),
            reader->confirmed_lsn, clock_get_wall_us(), reply_requested, &err))
        handle_disconnect(reader, &err);
}

static bool dispatch_pending(struct stream_reader *reader)
{
    if (change_dispatcher_dispatch(reader->dispatcher))
        return true;
    set_read_enabled(reader, false);
    return false;
}

static bool process_message(struct stream_reader *reader, struct bytes bytes, struct error *err)
{
    struct replication_message message;
    if (!replication_message_decode(bytes, &message, err))
        return false;
    if (message.payload.data) {
        if (!change_dispatcher_decode_message(reader->dispatcher, message.payload, err))
            return false;
        read_pacer_record_message(&reader->pacer, bytes.size, message.send_time_us,
                                  change_dispatcher_get_commit_time_us(reader->dispatcher));
        return true;
    }
    change_dispatcher_handle_keepalive(reader->dispatcher, message.wal_end);
    if (message.reply_requested)
        send_status_update(reader, false);
    return true;
}

static void schedule_read(struct stream_reader *reader, int64_t delay_us)
{
    event_loop_schedule_timer(reader->read_timer, delay_us);
    reader->options.sink.on_idle(reader->options.sink.context, true);
}

static void wait_for_data(struct stream_reader *reader)
{
    bool is_pacing = reader->options.config->delivery.pacing == AUTO_MODE_AUTO;
    int64_t delay_us =
        is_pacing ? read_pacer_next_delay_us(&reader->pacer, reader->last_received_us) : 0;
    set_read_enabled(reader, delay_us == 0);
    if (delay_us > 0) {
        replication_stream_clamp_receive_window(reader->stream);
        schedule_read(reader, delay_us);
    } else {
        replication_stream_unclamp_receive_window(reader->stream);
        reader->options.sink.on_idle(reader->options.sink.context, false);
    }
}

/* libpq reads a few kB at a time. A small read implies an empty socket, which saves an ioctl. */
static bool has_unread_data(const struct stream_reader *reader, size_t read_bytes)
{
    if (read_pacer_is_behind(&reader->pacer))
        return replication_stream_get_unread_bytes(reader->stream) >= MIN_READ_BYTES;
    return read_bytes >= MIN_READ_BYTES / 2 &&
           replication_stream_get_unread_bytes(reader->stream) > 0;
}

static void read_messages(struct stream_reader *reader)
{
    stream_reader_disconnect_if_suspended(reader);
    if (!stream_reader_is_connected(reader) ||
        (change_dispatcher_has_pending(reader->dispatcher) && !dispatch_pending(reader)))
        return;
    for (size_t read_bytes = 0;
         read_bytes < MAX_BYTES_PER_ITERATION && stream_reader_is_connected(reader);) {
        if (reader->state == READER_PAUSING &&
            change_dispatcher_is_between_transactions(reader->dispatcher)) {
            stream_reader_pause(reader);
            reader->options.sink.on_idle(reader->options.sink.context, false);
            return;
        }
        struct bytes bytes;
        struct error err;
        enum stream_result result = replication_stream_read_next(reader->stream, &bytes, &err);
        if (result == STREAM_EMPTY) {
            if (has_unread_data(reader, read_bytes)) {
                replication_stream_set_readable(reader->stream);
                continue;
            }
            reader->last_received_us = clock_get_monotonic_us();
            wait_for_data(reader);
            return;
        }
        if (result == STREAM_ENDED || !process_message(reader, bytes, &err)) {
            handle_disconnect(reader, &err);
            return;
        }
        if (!dispatch_pending(reader))
            return;
        read_bytes += bytes.size;
    }
    reader->last_received_us = clock_get_monotonic_us();
    schedule_read(reader, 0);
}

static void on_readable(evutil_socket_t, short, void *context)
{
    struct stream_reader *reader = context;
    replication_stream_set_readable(reader->stream);
    read_messages(reader);
}

static void on_resume(void *context)
{
    stream_reader_retry_pending(context);
}

void stream_reader_pause(struct stream_reader *reader)
{
    change_state(reader, READER_PAUSED);
}

void stream_reader_pause_after_commit(struct stream_reader *reader)
{
    if (reader->state == READER_READING)
        change_state(reader, READER_PAUSING);
}

void stream_reader_resume(struct stream_reader *reader)
{
    change_state(reader, READER_READING);
}

void stream_reader_retry_pending(struct stream_reader *reader)
{
    if (change_dispatcher_has_pending(reader->dispatcher) && reader->state != READER_PAUSED)
        on_readable(-1, 0, reader);
}

static void on_walsender_state(void *context, const PGresult *result)
{
    struct stream_reader *reader = context;
    reader->has_pending_query = false;
    if (result && PQntuples(result) > 0 && reader->walsender_idle_us < reader->last_received_us)
        reader->walsender_idle_us = clock_get_monotonic_us();
}

/*
 * A walsender that is decoding may send nothing for minutes. An idle one has read the requests for
 * a reply, so if it still sends nothing, the connection has failed.
 */
static void check_receive_timeout(struct stream_reader *reader, int64_t now_us)
{
    if (reader->walsender_idle_us > reader->last_received_us) {
        if (now_us - reader->walsender_idle_us < 2 * SECOND_US)
            return;
        struct error err;
        error_write(&err, ERROR_UNAVAILABLE,
                    "the replication connection has received nothing for %" PRId64
                    "s, although its walsender is idle",
                    (now_us - reader->last_received_us) / SECOND_US);
        handle_disconnect(reader, &err);
    } else if (now_us - reader->last_received_us > RECEIVE_TIMEOUT_US &&
               !reader->has_pending_query) {
        AUTO(string)
        char *sql = string_format("SELECT FROM pg_catalog.pg_stat_activity"
                                  " WHERE pid = %d AND wait_event_type IN ('Client', 'Activity')",
                                  reader->options.session->walsender_pid);
        reader->has_pending_query = true;
        query_queue_submit(reader->options.query_queue, sql, true, on_walsender_state, reader);
    }
}

static void on_status_timer(evutil_socket_t, short, void *context)
{
    struct stream_reader *reader = context;
    int64_t now_us = clock_get_monotonic_us();
    if (reader->state == READER_PAUSED || change_dispatcher_has_pending(reader->dispatcher))
        reader->last_received_us = now_us;
    /* The reply also reports the walsender's progress through other tables' WAL. */
    send_status_update(reader, now_us - reader->last_received_us > reader->status_interval_us / 2);
    check_receive_timeout(reader, now_us);
}

void stream_reader_confirm_lsn(struct stream_reader *reader, lsn_t lsn)
{
    if (lsn <= reader->confirmed_lsn)
        return;
    reader->confirmed_lsn = lsn;
    send_status_update(reader, false);
}

struct stream_stats stream_reader_take_stats(struct stream_reader *reader)
{
    return change_dispatcher_take_stats(reader->dispatcher);
}

const char *stream_reader_get_not_ready_reason(const struct stream_reader *reader)
{
    return change_dispatcher_get_not_ready_reason(reader->dispatcher);
}

struct stream_reader *stream_reader_new(const struct reader_options *options)
{
    struct stream_reader *reader = memory_new(1, sizeof(*reader));
    const struct session *session = options->session;
    reader->options = *options;
    reader->stream = replication_stream_new(session->stream_conn, options->config);
    reader->dispatcher = change_dispatcher_new(options, on_resume, reader);
    reader->read_event = event_new(options->base, PQsocket(session->stream_conn),
                                   EV_READ | EV_PERSIST, on_readable, reader);
    reader->read_timer = evtimer_new(options->base, on_readable, reader);
    reader->status_timer = event_new(options->base, -1, EV_PERSIST, on_status_timer, reader);
    reader->last_status_us = reader->last_received_us = clock_get_monotonic_us();

    int64_t timeout_us = get_wal_sender_timeout_us(reader);
    reader->status_interval_us =
        timeout_us > 0 && timeout_us < 4 * STATUS_INTERVAL_US ? timeout_us / 4 : STATUS_INTERVAL_US;
    event_loop_schedule_timer(reader->status_timer, reader->status_interval_us);
    event_loop_schedule_timer(reader->read_timer, 0);
    return reader;
}

void stream_reader_free(struct stream_reader *reader)
{
    if (!reader)
        return;
    query_queue_cancel_callbacks(reader->options.query_queue, reader);
    event_free(reader->read_event);
    event_free(reader->read_timer);
    event_free(reader->status_timer);
    change_dispatcher_free(reader->dispatcher);
    replication_stream_free(reader->stream);
    free(reader);
}
