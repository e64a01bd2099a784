/*
 * A relay process around the real delivery. It stands in for relay.c and the Postgres source: it
 * connects, offers the stream, confirms, stands by, drains and exits as they do.
 */
#pragma once

#include "walpost/util/error.h"

#include <stdint.h>

struct relay_options {
    bool has_dead_letter_topic;
    bool retires_checkpoint;
    /* Follows an exit that the relay chose. The relay has been freed. */
    void (*on_exit)(void *context, enum error_kind exit_code);
    void (*on_stream_start)(void *context); /* may be nullptr */
    void *context;
};

struct relay_model;

void relay_model_reset(void);

struct relay_model *relay_model_start(const struct relay_options *options);

/* SIGKILL. It frees the relay. */
void relay_model_kill(struct relay_model *relay);

/* SIGTERM. */
void relay_model_terminate(struct relay_model *relay);

/* SIGSTOP, then SIGCONT after `duration_us`. Postgres ends the stream if that takes long. */
void relay_model_suspend(struct relay_model *relay, int64_t duration_us);

/* The relay can reach neither Postgres nor Kafka for `duration_us`. Postgres ends its stream. */
void relay_model_partition_network(struct relay_model *relay, int64_t duration_us);

bool relay_model_is_streaming(const struct relay_model *relay);

/* The delivery's reason for /readyz, or nullptr. */
const char *relay_model_get_not_ready_reason(const struct relay_model *relay);
