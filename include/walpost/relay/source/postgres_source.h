/*
 * The lifecycle of the relay's Postgres session: it connects, streams or waits as a standby, and
 * reconnects after a failure or a catalog change. It confirms the LSNs that the slot_monitor has
 * verified. No row passes through this module.
 */
#pragma once

#include "walpost/relay/source/delivery_sink.h"

struct postgres_source_options {
    struct event_base *base;
    const struct config *config;
    struct delivery *delivery;
    struct delivery_sink *sink;

    /* Must schedule a call of postgres_source_step(). */
    void (*request_step)(void *context);
    void *context;
};

struct postgres_source;

struct postgres_source *postgres_source_new(const struct postgres_source_options *options);

/* Acts on changes of the session and the delivery. Call it directly from the event loop. */
void postgres_source_step(struct postgres_source *source);

/* From now on, confirms each LSN without delay. */
void postgres_source_start_drain(struct postgres_source *source);

/* After the close, the source is busy until the slot is inactive and its worker is idle. */
void postgres_source_close(struct postgres_source *source);
bool postgres_source_is_busy(const struct postgres_source *source);
void postgres_source_free(struct postgres_source *source);

struct postgres_source_status {
    enum relay_state state;          /* never RELAY_DRAINING */
    const struct error *fatal_error; /* why the relay must exit, or nullptr */
    const struct error *halt_error;  /* in RELAY_HALTED */

    /* A validation error that ends the relay once the earlier events are delivered, or nullptr. */
    const struct error *deferred_error;

    bool is_comparing_history; /* nothing is confirmed until the stream has come further */
    bool awaits_checkpoint;    /* see checkpointer_is_starting() */
    lsn_t confirmed_lsn;       /* the slot's confirmed_flush_lsn at the last poll */
    lsn_t startup_lsn;         /* with --until-caught-up, once known: see session.h */
};

struct postgres_source_status postgres_source_get_status(const struct postgres_source *source);

/* Fills in the gauges and counters that concern Postgres. */
void postgres_source_fill_gauges(const struct postgres_source *source, struct relay_gauges *gauges);
