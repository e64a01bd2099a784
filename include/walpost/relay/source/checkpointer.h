/*
 * Maintains the checkpoint outside Kafka transactions. When a session acquires the slot, it
 * compares the slot with the stored checkpoint. After that, it writes each LSN to Kafka before that
 * LSN may be confirmed. Events never wait for those writes.
 *
 * In both modes it also stores the baseline that the publication's comment lacks.
 *
 * While Kafka refuses the topic, every LSN may be confirmed. The checkpoint then becomes stale, so
 * the slot generation is set to GENERATION_NONE first, and renewed when a write succeeds again.
 */
#pragma once

#include "walpost/postgres/session.h"
#include "walpost/relay/delivery/delivery.h"
#include "walpost/relay/source/query_queue.h"

struct checkpointer_options {
    struct event_base *base;
    const struct config *config;
    struct delivery *delivery;
    struct reconnect_state *reconnect_state;

    void (*request_step)(void *context);
    /* The session must be replaced. With `gap`, the relay must exit instead. */
    void (*request_reconnect)(void *context, const struct error *gap);
    void *context;
};

struct checkpointer;

struct checkpointer *checkpointer_new(const struct checkpointer_options *options);

/* After the close, it can be freed when it is not busy. */
void checkpointer_close(struct checkpointer *checkpointer);
bool checkpointer_is_busy(const struct checkpointer *checkpointer);
void checkpointer_free(struct checkpointer *checkpointer);

/* For a streaming session, once the delivery is attached. Both are borrowed until the detach. */
void checkpointer_attach_session(struct checkpointer *checkpointer, const struct session *session,
                                 struct query_queue *query_queue);
void checkpointer_detach_session(struct checkpointer *checkpointer);

/* Takes each status of the slot while another process holds it. */
void checkpointer_handle_standby_status(struct checkpointer *checkpointer,
                                        struct query_queue *query_queue,
                                        const struct slot_status *slot_status);

/* Takes each event and commit boundary. After false, offer it again at the next step. */
[[nodiscard]] bool checkpointer_verify_position(struct checkpointer *checkpointer,
                                                struct position position);

/* Starts the read or write that is due. Returns how much of `verified_lsn` may be confirmed. */
lsn_t checkpointer_step(struct checkpointer *checkpointer, lsn_t verified_lsn);

/* Whether the slot has yet to be compared with the checkpoint, or a write is due that no
 * confirmation waits for: the first checkpoint, a baseline, or the prefix before a bad event. */
bool checkpointer_is_starting(const struct checkpointer *checkpointer);

/* Whether Kafka refuses the topic. */
bool checkpointer_is_refused(const struct checkpointer *checkpointer);
