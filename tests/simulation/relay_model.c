#include "relay_model.h"

#include "cleanup_model.h"
#include "postgres_model.h"
#include "process.h"
#include "producer_model.h"
#include "support.h"
#include "walpost/record/field.h"
#include "walpost/record/template.h"
#include "walpost/relay/delivery/delivery.h"

#include <sys/param.h>

static constexpr lsn_t NO_LIMIT = UINT64_MAX;
static constexpr int64_t WAL_SENDER_TIMEOUT_US = 2 * SECONDS;
static constexpr int64_t DRAIN_TIMEOUT_US = 10 * SECONDS;

enum model_connection_state {
    CONNECTION_PENDING,
    CONNECTION_STANDBY,
    CONNECTION_STREAMING,
};

struct relay_model {
    struct process process;
    struct relay_options options;
    struct delivery *delivery;
    struct metrics *metrics;
    struct relation *relation;

    enum model_connection_state state;
    struct stream *stream;
    bool has_timed_out; /* Postgres ended the stream during a suspension */
    bool is_holding;    /* `message` was refused */
    struct stream_message message;

    lsn_t limit_lsn; /* no new transaction that committed from here on is offered */
    bool has_reached_limit;

    struct timer step_timer;
    struct timer read_timer;
    struct timer connection_timer;
    struct timer confirm_timer;
    struct timer drain_timer;
};

static unsigned last_process_id;
static unsigned last_streaming_process_id;

/* The environment */

static int64_t draw_backoff_us(unsigned failure_count)
{
    if (failure_count == 0)
        return 0;
    int64_t max_us = 25 * MS << MIN(failure_count - 1, 7);
    return draw_between(max_us / 2, max_us);
}

static void write_log(enum log_level, const char *format, ...) PRINTF(2, 3);
static void write_log(enum log_level, const char *format, ...)
{
    static constexpr char SPLIT_WARNING[] = "the Postgres transaction at ";
    bool is_split = strncmp(format, SPLIT_WARNING, strlen(SPLIT_WARNING)) == 0;
    if (!is_split && !is_trace_enabled())
        return;
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *message = string_vformat(format, arguments);
    va_end(arguments);
    TRACE("log: %s", message);
    if (is_split) {
        char *lsn = message + strlen(SPLIT_WARNING);
        checker_allow_split(lsn_parse(strsep(&lsn, " ")));
    }
}

static void write_error_log(enum log_level, const struct error *err)
{
    TRACE("log: %s", err->message);
}

static struct delivery_environment create_environment(struct process *process)
{
    struct delivery_environment environment = {
        .loop = &process->loop,
        .clock = {.get_monotonic_us = get_time_us,
                  .get_wall_us = get_time_us,
                  .get_backoff_us = draw_backoff_us},
        .log = {.write = write_log, .write_error = write_error_log},
        .producer = producer_model_get_operations(),
        .cleanup = cleanup_model_get_operations(),
    };
    event_loop_fill_environment(&environment);
    return environment;
}

static struct config create_config(const struct relay_options *options)
{
    static char topic[] = "{topic}", id[] = "id", key[] = "key", payload[] = "payload",
                partition[] = "partition", slot[] = "walpost", dead_letters[] = "dead-letters",
                checkpoints[] = "checkpoints";
    static const struct record_options record = {.topic = topic,
                                                 .id_column = id,
                                                 .key_column = key,
                                                 .payload_column = payload,
                                                 .partition_column = partition};
    static struct record_template *template;
    if (!template) {
        AUTO(diagnostics) struct diagnostics errors = {};
        template = record_template_new(&record, &errors);
        REQUIRE(template, "setup", "%s", errors.items[0].message);
    }
    return (struct config){
        .postgres.slot = slot,
        .postgres.publication = slot,
        .record_template = template,
        .delivery.dead_letter_topic = options->has_dead_letter_topic ? dead_letters : nullptr,
        .delivery.missing_topic_timeout_ms = scenario->missing_topic_timeout_ms,
        .delivery.exactly_once = scenario->is_exactly_once,
        .delivery.checkpoint_topic = checkpoints,
        .delivery.max_buffer_bytes = (int64_t)scenario->max_buffer_bytes,
        .delivery.max_event_bytes = (int64_t)scenario->max_event_bytes,
        .command.retire_checkpoint = options->retires_checkpoint,
    };
}

static struct relation *create_relation(void)
{
    struct relation *relation = relation_new("public", "outbox");
    relation_add_column(relation, "id", PG_TYPE_TEXT, -1);
    relation_add_column(relation, "topic", PG_TYPE_TEXT, -1);
    relation_add_column(relation, "key", PG_TYPE_TEXT, -1);
    relation_add_column(relation, "payload", PG_TYPE_TEXT, -1);
    relation_add_column(relation, "partition", PG_TYPE_BIGINT, -1);
    return relation;
}

/* Exiting */

static void free_relay(struct relay_model *relay)
{
    checker_allow_duplicates();
    postgres_end_stream(relay->stream);
    delivery_close(relay->delivery);
    if (delivery_is_busy(relay->delivery))
        event_loop_complete_jobs(&relay->process.loop);
    delivery_free(relay->delivery);
    relay->delivery = nullptr;
    relation_free(relay->relation);
    if (relay->metrics)
        metrics_free(relay->metrics);
    struct timer *timers[] = {&relay->step_timer, &relay->read_timer, &relay->connection_timer,
                              &relay->confirm_timer, &relay->drain_timer};
    for (size_t i = 0; i < ARRAY_LENGTH(timers); i++)
        event_loop_stop_timer(timers[i]);
}

static void exit_relay(struct relay_model *relay, const struct error *err)
{
    enum error_kind exit_code = err ? err->kind : ERROR_NONE;
    TRACE("relay %u: exits with %d: %s", relay->process.id, exit_code, err ? err->message : "");
    REQUIRE(exit_code != ERROR_SETUP || relay->process.has_setup_error, "progress",
            "the relay exited with a setup error that was not injected: %s", err->message);
    free_relay(relay);
    relay->options.on_exit(relay->options.context, exit_code);
}

static void on_drain_timeout(void *context)
{
    exit_relay(context, nullptr);
}

/* The stream */

static const struct watermarks *get_watermarks(const struct relay_model *relay)
{
    return delivery_get_watermarks(relay->delivery);
}

static void schedule_step(void *context)
{
    struct relay_model *relay = context;
    if (!relay->step_timer.is_running)
        event_loop_start_timer(&relay->step_timer, draw_between(0, 20));
}

static bool offer_boundary(struct relay_model *relay, lsn_t lsn)
{
    lsn_t received_lsn = get_watermarks(relay)->received.lsn;
    if (received_lsn >= relay->limit_lsn)
        lsn = MIN(lsn, received_lsn);
    bool is_accepted = delivery_offer_boundary(relay->delivery, lsn);
    if (is_accepted)
        TRACE("relay %u: accepts boundary " LSN_FORMAT, relay->process.id, LSN_ARGS(lsn));
    return is_accepted;
}

static bool offer_event(struct relay_model *relay, const struct event_spec *event)
{
    bool is_repeat = watermarks_has_received(get_watermarks(relay), event->position);
    if (event->position.lsn >= relay->limit_lsn && !is_repeat) {
        relay->has_reached_limit |= offer_boundary(relay, event->position.lsn);
        return false;
    }
    const struct bytes values[] = {bytes_from_string(event->id),
                                   bytes_from_string(scenario->topics[event->topic_index].name),
                                   event->key, event->payload, event->partition};
    const struct row row = {
        .relation = relay->relation,
        .values = values,
        .position = event->position,
        .commit_time_us = scenario->transactions[event->transaction_index].commit_us,
        .invalid_reason = event->is_malformed ? "the row is malformed" : nullptr};
    size_t buffer_bytes = checker_get_buffer_bytes(&relay->process.identity);
    if (!delivery_offer_row(relay->delivery, &row, event->position, event->is_stored))
        return false;
    size_t index = (size_t)(event - scenario->events);
    TRACE("relay %u: accepts event %zu at " POSITION_FORMAT "%s%s", relay->process.id, index,
          POSITION_ARGS(event->position), event->is_bad ? ", which is bad" : "",
          is_repeat ? ", as a repeat" : "");
    if (!is_repeat)
        checker_handle_accepted_row(&relay->process.identity, index, buffer_bytes);
    return true;
}

static void become_idle(struct relay_model *relay, bool has_backlog)
{
    delivery_handle_source_idle(relay->delivery, has_backlog);
    schedule_step(relay);
}

/* Offers messages until one is refused, none is left, or the event loop is due an iteration. */
static void read_stream(void *context)
{
    struct relay_model *relay = context;
    int64_t max_count = scenario->row_read_us >= MS ? 1 : draw_log_uniform(1, 64);
    for (int64_t count = 0; count < max_count; count++) {
        bool was_holding = relay->is_holding;
        if (!was_holding && !postgres_read_message(relay->stream, &relay->message)) {
            become_idle(relay, false);
            event_loop_start_timer(&relay->read_timer,
                                   postgres_get_next_message_delay_us(relay->stream));
            return;
        }
        relay->is_holding = relay->message.event
                                ? !offer_event(relay, relay->message.event)
                                : !offer_boundary(relay, relay->message.boundary_lsn);
        if (relay->is_holding) {
            /* Only the delivery's on_change leads to another offer, so a missing call shows. */
            if (!was_holding)
                become_idle(relay, true);
            return;
        }
        advance_time_to(get_time_us() + 1);
    }
    become_idle(relay, true);
    int64_t delay_us = scenario_draw_fault(FAULT_STREAM_DELAY) ? draw_log_uniform(MS, 500 * MS) : 0;
    event_loop_start_timer(&relay->read_timer, delay_us + scenario->row_read_us * max_count);
}

static void confirm_lsn(void *context)
{
    struct relay_model *relay = context;
    postgres_confirm_lsn(relay->stream, get_watermarks(relay)->confirmable.lsn);
    if (relay->stream == postgres_get_active_stream())
        schedule_step(relay);
}

/* The connection */

static void disconnect(struct relay_model *relay)
{
    TRACE("relay %u: disconnects", relay->process.id);
    postgres_end_stream(relay->stream);
    event_loop_stop_timer(&relay->read_timer);
    event_loop_stop_timer(&relay->confirm_timer);
    if (relay->has_timed_out)
        delivery_enter_standby(relay->delivery);
    else
        delivery_detach_source(relay->delivery);
    relay->state = CONNECTION_PENDING;
    relay->stream = nullptr;
    relay->has_timed_out = relay->is_holding = relay->has_reached_limit = false;
    event_loop_start_timer(&relay->connection_timer, draw_log_uniform(MS, 200 * MS));
}

static void connect_to_slot(struct relay_model *relay)
{
    struct source_attachment attachment = {.relay_id = "walpost/7/test/walpost",
                                           .identity = postgres_get_history(),
                                           .confirmed_lsn = postgres_get_confirmed_lsn()};
    const struct resume_point resume_point = delivery_get_resume_point(relay->delivery);
    struct error err;
    REQUIRE(timeline_find_valid_limit(&attachment.identity, &resume_point, &attachment.limit, &err),
            "progress", "false alarm: %s", err.message);
    if (postgres_get_active_stream()) {
        relay->state = CONNECTION_STANDBY;
        delivery_enter_standby(relay->delivery);
        if (!scenario->is_exactly_once)
            delivery_follow_slot(relay->delivery, &attachment);
        return;
    }
    TRACE("relay %u: streams from a slot at " LSN_FORMAT, relay->process.id,
          LSN_ARGS(attachment.confirmed_lsn));
    if (last_streaming_process_id != 0 && last_streaming_process_id != relay->process.id)
        checker_allow_duplicates();
    last_streaming_process_id = relay->process.id;
    relay->state = CONNECTION_STREAMING;
    relay->stream =
        postgres_start_stream(MIN(get_watermarks(relay)->confirmable.lsn, attachment.limit.lsn));
    delivery_attach_source(relay->delivery, &attachment);
    checker_handle_attach(&relay->process.identity, attachment.confirmed_lsn);
    event_loop_start_timer(&relay->read_timer, draw_between(0, MS));
    if (relay->options.on_stream_start)
        relay->options.on_stream_start(relay->options.context);
}

/* Periodic, so the relay notices the end of its stream with a delay, as a real one can. */
static void check_connection(void *context)
{
    struct relay_model *relay = context;
    event_loop_start_timer(&relay->connection_timer, draw_between(MS, 800 * MS));
    /* A network partition is silent, so the relay may not notice it at all. */
    bool is_partitioned = get_time_us() < relay->process.partition_end_us;
    if (relay->state != CONNECTION_STREAMING) {
        if (!is_partitioned)
            connect_to_slot(relay);
    } else if (relay->stream != postgres_get_active_stream() &&
               (!is_partitioned || draw_chance(10))) {
        disconnect(relay);
    }
}

/* Returns whether the relay has nothing left to do. */
static bool continue_draining(struct relay_model *relay)
{
    const struct watermarks *watermarks = get_watermarks(relay);
    if (!delivery_get_stop_error(relay->delivery) && watermarks->received.lsn < relay->limit_lsn &&
        !relay->has_reached_limit)
        return false;
    delivery_start_drain(relay->delivery);
    return delivery_is_drained(relay->delivery) &&
           postgres_get_confirmed_lsn() >= watermarks->confirmable.lsn &&
           (!relay->options.retires_checkpoint || delivery_delete_checkpoint(relay->delivery));
}

static void verify_gauges(const struct relay_model *relay)
{
    struct relay_gauges gauges = {};
    delivery_fill_gauges(relay->delivery, &gauges);
    size_t buffer_bytes = checker_get_buffer_bytes(&relay->process.identity);
    REQUIRE((size_t)gauges.buffer_bytes >= buffer_bytes, "memory",
            "the buffer holds at least %zu bytes, but its gauge shows %" PRId64, buffer_bytes,
            gauges.buffer_bytes);
    REQUIRE(!delivery_is_keeping_up(relay->delivery) || delivery_has_connected(relay->delivery),
            "progress", "the delivery claims to keep up before it has connected");
}

static void step_relay(void *context)
{
    struct relay_model *relay = context;
    if (scenario->has_metrics)
        verify_gauges(relay);
    const struct error *stop_error = delivery_get_stop_error(relay->delivery);
    if (stop_error && stop_error->kind != ERROR_BAD_EVENT) {
        exit_relay(relay, stop_error);
        return;
    }
    if (relay->state != CONNECTION_STREAMING)
        return;
    if (delivery_is_detached(relay->delivery)) {
        disconnect(relay);
        return;
    }
    if (continue_draining(relay)) {
        exit_relay(relay, stop_error);
        return;
    }
    if (relay->is_holding)
        read_stream(relay);
    if (get_watermarks(relay)->confirmable.lsn > postgres_get_confirmed_lsn() &&
        !relay->confirm_timer.is_running)
        event_loop_start_timer(&relay->confirm_timer,
                               draw_between(50, scenario->max_confirm_delay_us));
}

void relay_model_reset(void)
{
    last_process_id = last_streaming_process_id = 0;
}

struct relay_model *relay_model_start(const struct relay_options *options)
{
    struct relay_model *relay = allocate_for_run(sizeof(*relay));
    struct process *process = &relay->process;
    process->config = create_config(options);
    process->id = ++last_process_id;
    TRACE("relay %u: starts", process->id);
    relay->options = *options;
    relay->limit_lsn = options->retires_checkpoint ? 0 : NO_LIMIT;
    relay->relation = create_relation();
    relay->metrics = scenario->has_metrics ? metrics_new("walpost") : nullptr;
    event_loop_init_timer(&relay->step_timer, &process->loop, step_relay, relay);
    event_loop_init_timer(&relay->read_timer, &process->loop, read_stream, relay);
    event_loop_init_timer(&relay->connection_timer, &process->loop, check_connection, relay);
    event_loop_init_timer(&relay->confirm_timer, &process->loop, confirm_lsn, relay);
    event_loop_init_timer(&relay->drain_timer, &process->loop, on_drain_timeout, relay);
    const struct delivery_options delivery_options = {.exactly_once = scenario->is_exactly_once,
                                                      .metrics = relay->metrics,
                                                      .on_change = schedule_step,
                                                      .context = relay};
    relay->delivery =
        delivery_new(create_environment(process), &process->config, &delivery_options);
    event_loop_start_timer(&relay->connection_timer, draw_log_uniform(100, 30 * MS));
    return relay;
}

void relay_model_kill(struct relay_model *relay)
{
    TRACE("relay %u: is killed", relay->process.id);
    relay->process.is_killed = true;
    free_relay(relay);
}

void relay_model_terminate(struct relay_model *relay)
{
    if (relay->drain_timer.is_running)
        return;
    TRACE("relay %u: gets SIGTERM", relay->process.id);
    /* The open Postgres transaction is completed. */
    const struct resume_point point = delivery_get_resume_point(relay->delivery);
    lsn_t newest_lsn =
        MAX(point.last_event_lsn, point.position.ordinal > 0 ? point.position.lsn : 0);
    relay->limit_lsn = newest_lsn > 0 ? newest_lsn + 1 : 0;
    event_loop_start_timer(&relay->drain_timer,
                           relay->state == CONNECTION_STREAMING ? DRAIN_TIMEOUT_US : 0);
    schedule_step(relay);
}

static void time_out_stream(void *context)
{
    struct relay_model *relay = context;
    TRACE("postgres: the stream of relay %u times out", relay->process.id);
    checker_allow_duplicates();
    relay->has_timed_out = relay->stream != nullptr;
    postgres_end_stream(relay->stream);
}

void relay_model_suspend(struct relay_model *relay, int64_t duration_us)
{
    if (get_time_us() < relay->process.loop.suspended_until_us)
        return;
    TRACE("relay %u: is suspended for %" PRId64 " ms", relay->process.id, duration_us / MS);
    event_loop_suspend(&relay->process.loop, duration_us);
    if (duration_us > WAL_SENDER_TIMEOUT_US)
        event_loop_call_later(WAL_SENDER_TIMEOUT_US, time_out_stream, relay);
}

void relay_model_partition_network(struct relay_model *relay, int64_t duration_us)
{
    TRACE("relay %u: loses its network for %" PRId64 " ms", relay->process.id, duration_us / MS);
    relay->process.partition_end_us = get_time_us() + duration_us;
    postgres_end_stream(relay->stream);
}

bool relay_model_is_streaming(const struct relay_model *relay)
{
    return relay->stream && relay->stream == postgres_get_active_stream();
}

const char *relay_model_get_not_ready_reason(const struct relay_model *relay)
{
    return delivery_get_not_ready_reason(relay->delivery);
}
