/* `walpost tail`: routes a temporary copy of the slot to standard output. It does not use Kafka. */
#include "walpost/cli/commands.h"
#include "walpost/cli/output.h"
#include "walpost/observability/log.h"
#include "walpost/observability/printable.h"
#include "walpost/record/json_output.h"
#include "walpost/relay/source/stream_reader.h"
#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"
#include "walpost/system/signals.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static constexpr int64_t CONFIRM_INTERVAL_US = SECOND_US;

struct tail_state {
    struct event_base *base;
    struct router *router;
    struct stream_reader *reader;
    bool as_json;
    lsn_t stop_lsn; /* where to stop, or 0 */
    lsn_t boundary_lsn;
    int64_t last_confirm_us;
    bool is_finished;
    int signal_number; /* of the signal that ended it, or 0 */
    struct error err;
    struct buffer line;
};

static void finish_tail(struct tail_state *tail, const struct error *err)
{
    if (err && !tail->is_finished)
        tail->err = *err;
    tail->is_finished = true;
    event_base_loopbreak(tail->base);
}

/* No byte of a row reaches the terminal as a control character. */
static void append_printable(struct buffer *out, const char *prefix, struct bytes bytes)
{
    buffer_append_string(out, prefix);
    printable_append_bytes(out, bytes.data ? bytes : bytes_from_string("null"), "\n    ");
}

static void format_text_event(struct buffer *out, const struct row *row, struct bytes event_id,
                              const struct record *record, const char *invalid_reason)
{
    buffer_printf(out, POSITION_FORMAT, POSITION_ARGS(row->position));
    if (!record) {
        append_printable(out, "  BAD EVENT ", event_id);
        append_printable(out, ": ", bytes_from_string(invalid_reason));
    } else {
        append_printable(out, "  ", record->topic);
        if (record->partition >= 0)
            buffer_printf(out, " [%" PRId32 "]", record->partition);
        append_printable(out, "  key ", record->key);
        for (size_t i = 0; i < record->header_count; i++) {
            append_printable(out, "\n  ", record->headers[i].name);
            append_printable(out, ": ", record->headers[i].value);
        }
        append_printable(out, "\n  ", record->value);
    }
    buffer_append_string(out, "\n\n");
}

static void flush_output(struct tail_state *tail)
{
    struct error err;
    enum output_result result = output_flush(&err);
    if (result != OUTPUT_WRITTEN)
        finish_tail(tail, result == OUTPUT_FAILED ? &err : nullptr);
}

static bool on_row(void *context, const struct row *row, bool)
{
    struct tail_state *tail = context;
    if (tail->is_finished)
        return false;
    struct error failure = {};
    struct record record;
    struct bytes event_id = router_get_event_id(tail->router, row);
    bool is_routed = router_route_row(tail->router, row, &record, &failure);
    tail->line.size = 0;
    (tail->as_json ? json_output_format_event : format_text_event)(
        &tail->line, row, event_id, is_routed ? &record : nullptr, failure.message);
    if (fwrite(tail->line.data, 1, tail->line.size, stdout) != tail->line.size)
        flush_output(tail);
    return true;
}

static bool on_commit_boundary(void *context, lsn_t lsn)
{
    struct tail_state *tail = context;
    tail->boundary_lsn = lsn > tail->boundary_lsn ? lsn : tail->boundary_lsn;
    if (tail->stop_lsn != 0 && lsn >= tail->stop_lsn)
        finish_tail(tail, nullptr);
    return true;
}

static void on_idle(void *context, bool)
{
    struct tail_state *tail = context;
    flush_output(tail);
    /* The slot copy retains WAL until it is confirmed. */
    if (tail->boundary_lsn != 0 &&
        clock_get_monotonic_us() - tail->last_confirm_us > CONFIRM_INTERVAL_US) {
        tail->last_confirm_us = clock_get_monotonic_us();
        stream_reader_confirm_lsn(tail->reader, tail->boundary_lsn);
    }
}

static void on_disconnect(void *context, const struct error *err)
{
    finish_tail(context, err);
}

static void on_signal(evutil_socket_t number, short, void *context)
{
    struct tail_state *tail = context;
    if (!tail->is_finished)
        tail->signal_number = number;
    finish_tail(tail, nullptr);
}

static void stream_events(struct tail_state *tail, const struct config *config,
                          const struct session *session)
{
    tail->base = event_loop_new();
    struct event *signals[] = {evsignal_new(tail->base, SIGINT, on_signal, tail),
                               evsignal_new(tail->base, SIGTERM, on_signal, tail)};
    for (size_t i = 0; i < ARRAY_LENGTH(signals); i++)
        event_add(signals[i], nullptr);
    struct query_queue *query_queue =
        query_queue_new(tail->base, session->query_conn, on_disconnect, tail);
    const struct reader_options options = {.base = tail->base,
                                           .config = config,
                                           .session = session,
                                           .query_queue = query_queue,
                                           .router = tail->router,
                                           .sink = {.on_row = on_row,
                                                    .on_commit_boundary = on_commit_boundary,
                                                    .on_idle = on_idle,
                                                    .context = tail},
                                           .on_disconnect = on_disconnect,
                                           .context = tail};
    tail->reader = stream_reader_new(&options);
    event_base_dispatch(tail->base);

    stream_reader_free(tail->reader);
    query_queue_free(query_queue);
    for (size_t i = 0; i < ARRAY_LENGTH(signals); i++)
        event_free(signals[i]);
    event_base_free(tail->base);
    buffer_deinit(&tail->line);
}

int command_execute_tail(const struct config *config)
{
    struct tail_state tail = {.as_json = config->command.json || !isatty(STDOUT_FILENO)};
    AUTO(router) struct router *router = router_new(config->record_template);
    tail.router = router;

    struct reconnect_state reconnect_state = {};
    struct session *session =
        session_open(&(struct session_request){.config = config,
                                               .use_slot_copy = true,
                                               .needs_startup_lsn = config->command.until_caught_up,
                                               .reconnect_state = &reconnect_state});
    tail.stop_lsn = config->command.until_caught_up ? reconnect_state.startup_lsn : 0;
    if (session->outcome != SESSION_STREAMING)
        tail.err = session->err;
    else
        stream_events(&tail, config, session);
    session_free(session);
    baseline_cache_deinit(&reconnect_state.baseline_cache);
    if (tail.err.kind != ERROR_NONE)
        return log_fatal_error(&tail.err);
    return config->command.until_caught_up ? signal_get_exit_code(tail.signal_number) : 0;
}
