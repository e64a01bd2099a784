/* Opens sessions on a worker thread, and classifies the outcome of each attempt. */
#pragma once

#include "walpost/postgres/session.h"
#include "walpost/relay/delivery/delivery.h"
#include "walpost/system/worker.h"

/* Except with CONNECT_USE_SESSION, the session's `err` has the cause. */
enum connect_action {
    CONNECT_USE_SESSION, /* it streams, or another process holds the slot */
    CONNECT_RETRY,
    CONNECT_HALT, /* also retries, since an exit would erase the evidence of a gap */
    CONNECT_STOP,
};

/* Every pointer is borrowed. */
struct connector_options {
    struct event_base *base;
    const struct config *config;
    const struct delivery *delivery;
    struct worker *worker;
    struct reconnect_state *reconnect_state; /* owned by the worker thread while it is busy */

    /* Takes ownership of `session`. */
    void (*on_session_opened)(void *context, struct session *session, enum connect_action action);
    void *context;
};

struct connector;

struct connector *connector_new(const struct connector_options *options);

/* The worker must not be busy. */
void connector_free(struct connector *connector);

/*
 * Opens one session after `delay_us`, from the delivery's position at that time. `validated_at_s`
 * is as in struct session_request.
 */
void connector_schedule_connect(struct connector *connector, int64_t delay_us,
                                int64_t validated_at_s);

/* Cancels any attempt: `on_session_opened` is not called again. */
void connector_close(struct connector *connector);
