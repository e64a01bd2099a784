#include "walpost/relay/relay.h"

#include "walpost/kafka/validation.h"
#include "walpost/observability/http_endpoints.h"
#include "walpost/observability/log.h"
#include "walpost/relay/delivery/system_environment.h"
#include "walpost/relay/source/postgres_source.h"
#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"
#include "walpost/system/signals.h"
#include "walpost/system/worker.h"

#include <signal.h>
#include <unistd.h>

static constexpr int64_t SHUTDOWN_TIMEOUT_US = 1500 * MILLISECOND_US;

enum relay_phase {
    PHASE_RUNNING,
    PHASE_DRAINING, /* after the first signal */
    PHASE_FINISHED, /* `exit_code` is set */
};

struct relay {
    const struct config *config;
    struct event_base *base;
    struct metrics *metrics;
    struct http_endpoints *endpoints;
    struct delivery *delivery;
    struct delivery_sink *sink;
    struct postgres_source *source;
    struct event *step_event;
    struct event *tick_timer;
    struct event *drain_timer;
    struct event *signals[2];

    struct worker *validation_worker;
    struct diagnostics kafka_diagnostics;
    bool is_kafka_validation_started;

    enum relay_phase phase; /* only advances */
    int signal_number;      /* of the signal that interrupted a one-shot run, or 0 */
    int exit_code;
};

static void request_step(void *context)
{
    event_active(((struct relay *)context)->step_event, EV_TIMEOUT, 0);
}

static void finish_relay(struct relay *relay, const struct error *failure)
{
    if (relay->phase == PHASE_FINISHED)
        return;
    relay->phase = PHASE_FINISHED;
    relay->exit_code =
        failure ? log_fatal_error(failure) : signal_get_exit_code(relay->signal_number);
    event_base_loopbreak(relay->base);
}

static bool has_unconfirmed_events(const struct relay *relay,
                                   const struct postgres_source_status *status)
{
    lsn_t last_event_lsn = delivery_get_resume_point(relay->delivery).last_event_lsn;
    return last_event_lsn != 0 && last_event_lsn >= status->confirmed_lsn;
}

/* Without a stream, waiting for a reconnect is useful only if it avoids duplicates. */
static void drain_without_stream(struct relay *relay, const struct postgres_source_status *status)
{
    if (status->state != RELAY_CONNECTING || relay->config->delivery.exactly_once ||
        !has_unconfirmed_events(relay, status))
        finish_relay(relay, status->halt_error);
}

static bool awaits_confirmation(const struct relay *relay,
                                const struct postgres_source_status *status)
{
    /* A confirmation needs Kafka, and a signal does not wait for one that covers no event. */
    if (relay->phase == PHASE_DRAINING && !relay->config->delivery.exactly_once &&
        !relay->config->command.retire_checkpoint && !has_unconfirmed_events(relay, status))
        return false;
    if (status->is_comparing_history && delivery_get_stop_error(relay->delivery))
        return false;
    return status->awaits_checkpoint ||
           status->confirmed_lsn < delivery_get_watermarks(relay->delivery)->confirmable.lsn;
}

static void finish_if_confirmed(struct relay *relay, const struct postgres_source_status *status)
{
    const struct watermarks *watermarks = delivery_get_watermarks(relay->delivery);
    const struct error *bad_event = delivery_get_stop_error(relay->delivery);
    if (!bad_event && !delivery_sink_has_reached_stop_lsn(relay->sink))
        return;
    postgres_source_start_drain(relay->source);
    delivery_start_drain(relay->delivery);
    if (!delivery_is_drained(relay->delivery) || awaits_confirmation(relay, status))
        return;
    const struct error *failure = bad_event ? bad_event : status->deferred_error;
    if (relay->config->command.retire_checkpoint && !status->deferred_error) {
        if (!delivery_delete_checkpoint(relay->delivery))
            return;
        log_info("deleted the checkpoint of slot \"%s\": the next run resumes from "
                 "confirmed_flush_lsn " LSN_FORMAT,
                 relay->config->postgres.slot, LSN_ARGS(status->confirmed_lsn));
    } else if (!failure) {
        log_info("%s at " LSN_FORMAT, relay->phase == PHASE_DRAINING ? "stopped" : "caught up",
                 LSN_ARGS(watermarks->confirmable.lsn));
    }
    finish_relay(relay, failure);
}

static void on_step(evutil_socket_t, short, void *context)
{
    struct relay *relay = context;
    if (relay->phase == PHASE_FINISHED)
        return;
    struct postgres_source_status status = postgres_source_get_status(relay->source);
    if (status.startup_lsn != 0)
        delivery_sink_lower_stop_lsn(relay->sink, status.startup_lsn);
    if (status.state == RELAY_STREAMING && !delivery_is_detached(relay->delivery))
        finish_if_confirmed(relay, &status);
    if (relay->phase == PHASE_FINISHED)
        return;
    postgres_source_step(relay->source);

    status = postgres_source_get_status(relay->source);
    const struct error *stop_error = delivery_get_stop_error(relay->delivery);
    if (status.fatal_error) {
        finish_relay(relay, status.fatal_error);
    } else if (stop_error && stop_error->kind != ERROR_BAD_EVENT) {
        finish_relay(relay, stop_error);
    } else if (relay->phase == PHASE_DRAINING &&
               (status.state != RELAY_STREAMING ||
                (relay->config->delivery.exactly_once &&
                 delivery_get_not_ready_reason(relay->delivery)))) {
        drain_without_stream(relay, &status);
    } else if (relay->config->command.retire_checkpoint && status.state == RELAY_STANDBY) {
        struct error err;
        error_write(&err, ERROR_SETUP, "cannot retire the checkpoint: slot \"%s\" is in use",
                    relay->config->postgres.slot);
        error_write_hint(&err, "Stop the relay and its standbys first.");
        finish_relay(relay, &err);
    }
}

static void on_drain_timeout(evutil_socket_t, short, void *context)
{
    log_warning("stopping after --drain-timeout: nothing is lost, but unconfirmed events are "
                "read again at the next start");
    finish_relay(context, nullptr);
}

static void on_signal(evutil_socket_t signal_number, short, void *context)
{
    struct relay *relay = context;
    if (relay->phase != PHASE_RUNNING) {
        log_warning("stopping immediately: unconfirmed events are read again at the next start");
        log_flush();
        _exit(signal_get_exit_code(signal_number));
    }
    log_info("draining: a second signal stops the relay immediately");
    relay->phase = PHASE_DRAINING;
    if (config_is_one_shot(relay->config))
        relay->signal_number = signal_number;
    /* The open transaction is finished, so that none of it has to be sent again. */
    struct resume_point reached = delivery_get_resume_point(relay->delivery);
    lsn_t open_lsn = reached.position.ordinal > 0 ? reached.position.lsn : 0;
    lsn_t newest_lsn = reached.last_event_lsn > open_lsn ? reached.last_event_lsn : open_lsn;
    delivery_sink_lower_stop_lsn(relay->sink, newest_lsn > 0 ? newest_lsn + 1 : 0);
    event_loop_schedule_timer(relay->drain_timer,
                              relay->config->delivery.drain_timeout_ms * MILLISECOND_US);
    request_step(relay);
}

static void fill_gauges(void *context, struct relay_gauges *gauges)
{
    const struct relay *relay = context;
    *gauges = (struct relay_gauges){};
    delivery_fill_gauges(relay->delivery, gauges);
    postgres_source_fill_gauges(relay->source, gauges);
    if (!gauges->not_ready_reason)
        gauges->not_ready_reason = delivery_get_not_ready_reason(relay->delivery);
    if (!gauges->not_ready_reason && postgres_source_get_status(relay->source).awaits_checkpoint)
        gauges->not_ready_reason = "comparing the slot with its checkpoint in Kafka";
    if (relay->phase != PHASE_RUNNING) {
        gauges->state = RELAY_DRAINING;
        gauges->not_ready_reason = "draining";
    }
}

static void run_kafka_validation(void *context)
{
    struct relay *relay = context;
    kafka_validate_at_startup(relay->config, &relay->kafka_diagnostics);
}

static void finish_kafka_validation(void *context)
{
    log_diagnostics(&((struct relay *)context)->kafka_diagnostics);
}

static void on_tick(evutil_socket_t, short, void *context)
{
    struct relay *relay = context;
    log_emit_due_repeats();
    request_step(relay);
    /* Runs once Kafka has responded, and on its own thread so that it delays no event. */
    if (!relay->is_kafka_validation_started && !delivery_sink_has_stop_lsn(relay->sink) &&
        delivery_has_connected(relay->delivery)) {
        relay->is_kafka_validation_started = true;
        worker_submit(relay->validation_worker, run_kafka_validation, finish_kafka_validation,
                      relay);
    }
}

static bool start_relay(struct relay *relay, struct error *err)
{
    const struct config *config = relay->config;
    relay->step_event = event_new(relay->base, -1, 0, on_step, relay);
    relay->tick_timer = event_new(relay->base, -1, EV_PERSIST, on_tick, relay);
    relay->drain_timer = evtimer_new(relay->base, on_drain_timeout, relay);
    relay->signals[0] = evsignal_new(relay->base, SIGTERM, on_signal, relay);
    relay->signals[1] = evsignal_new(relay->base, SIGINT, on_signal, relay);
    relay->validation_worker = worker_new(relay->base);
    if (config->observability.listen_address) {
        relay->metrics = metrics_new(config->postgres.slot);
        relay->endpoints = http_endpoints_new(relay->base, config->observability.listen_address,
                                              relay->metrics, fill_gauges, relay, err);
        if (!relay->endpoints)
            return false;
    }
    const struct delivery_options options = {
        .exactly_once = config->delivery.exactly_once || config->command.retire_checkpoint,
        .metrics = relay->metrics,
        .on_change = request_step,
        .context = relay,
    };
    relay->delivery = delivery_new(system_environment_create(relay->base), config, &options);
    relay->sink = delivery_sink_new(config, relay->delivery, request_step, relay);
    if (config->command.retire_checkpoint)
        delivery_sink_lower_stop_lsn(relay->sink, 0);
    const struct postgres_source_options source_options = {
        .base = relay->base,
        .config = config,
        .delivery = relay->delivery,
        .sink = relay->sink,
        .request_step = request_step,
        .context = relay,
    };
    relay->source = postgres_source_new(&source_options);
    for (size_t i = 0; i < ARRAY_LENGTH(relay->signals); i++)
        event_add(relay->signals[i], nullptr);
    event_loop_schedule_timer(relay->tick_timer, SECOND_US);
    return true;
}

static bool is_relay_busy(void *context)
{
    const struct relay *relay = context;
    return postgres_source_is_busy(relay->source) || delivery_is_busy(relay->delivery) ||
           worker_is_busy(relay->validation_worker);
}

static void stop_relay(struct relay *relay)
{
    event_del(relay->tick_timer);
    if (relay->source) {
        postgres_source_close(relay->source);
        delivery_close(relay->delivery);
        /* A worker thread is blocked on a server. Exit handlers could unload what it uses. */
        if (!event_loop_run_until_idle(relay->base, is_relay_busy, relay, SHUTDOWN_TIMEOUT_US)) {
            log_flush();
            _exit(relay->exit_code);
        }
        postgres_source_free(relay->source);
        delivery_sink_free(relay->sink);
        delivery_free(relay->delivery);
    }
    if (relay->endpoints)
        http_endpoints_free(relay->endpoints);
    if (relay->metrics)
        metrics_free(relay->metrics);
    worker_free(relay->validation_worker);
    diagnostics_deinit(&relay->kafka_diagnostics);
    for (size_t i = 0; i < ARRAY_LENGTH(relay->signals); i++)
        event_free(relay->signals[i]);
    event_free(relay->drain_timer);
    event_free(relay->tick_timer);
    event_free(relay->step_event);
    event_base_free(relay->base);
}

int relay_run(const struct config *config)
{
    struct relay relay = {
        .config = config,
        .base = config->delivery.exactly_once ? event_loop_new_precise() : event_loop_new(),
    };
    struct error err;
    if (start_relay(&relay, &err))
        event_base_dispatch(relay.base);
    else
        relay.exit_code = log_fatal_error(&err);
    stop_relay(&relay);
    return relay.exit_code;
}
