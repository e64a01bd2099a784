/*
 * Takes rows from a source, delivers them to Kafka, and tells which LSN may be confirmed. It feeds
 * events to the modules of policy/, and performs what they decide through its environment.
 *
 * A source offers rows and commit boundaries in stream order. If one is not accepted, the source
 * offers it again after the next `on_change`.
 */
#pragma once

#include "walpost/observability/metrics.h"
#include "walpost/policy/ack_tracker.h"
#include "walpost/policy/timeline.h"
#include "walpost/record/router.h"
#include "walpost/relay/delivery/environment.h"

struct delivery_options {
    bool exactly_once;
    struct metrics *metrics; /* may be nullptr */
    /* The delivery's state has changed. It must not call back into the delivery. */
    void (*on_change)(void *context);
    /* Optional: bad events are reported to it and skipped. A recovery can repeat a report. */
    void (*on_bad_event)(void *context, struct position position, const struct error *err);
    void *context;
};

struct delivery;

struct delivery *delivery_new(struct delivery_environment environment, const struct config *config,
                              const struct delivery_options *options);

/* Discards all undelivered records. The delivery can then be freed when it is not busy. */
void delivery_close(struct delivery *delivery);
bool delivery_is_busy(const struct delivery *delivery);
void delivery_free(struct delivery *delivery);

/* A source whose stream starts at or before the confirmable watermark. */
struct source_attachment {
    const char *relay_id;
    struct server_identity identity; /* zeros if the source is not the WAL */
    struct position limit; /* from timeline_find_valid_limit(), for delivery_get_resume_point() */
    lsn_t confirmed_lsn;   /* the slot's confirmed_flush_lsn */
    uint64_t generation;
};

void delivery_attach_source(struct delivery *delivery, const struct source_attachment *attachment);

/* Adopts the slot's history and position without attaching a source. */
void delivery_follow_slot(struct delivery *delivery, const struct source_attachment *attachment);

/* Without Kafka transactions only: these events are accepted, but not sent again. */
void delivery_skip_prefix(struct delivery *delivery, struct transaction_prefix prefix);

/* Accepted rows are still delivered, except in exactly-once mode. */
void delivery_detach_source(struct delivery *delivery);

/* Another relay may be ahead: discards queued records, and only stays connected to Kafka. */
void delivery_enter_standby(struct delivery *delivery);

/* A recovery that discards rows detaches the source, which must then restart its stream. */
bool delivery_is_detached(const struct delivery *delivery);

/* Each returns whether it was accepted. `is_stored` means that an outbox table has the row. */
[[nodiscard]] bool delivery_offer_row(struct delivery *delivery, const struct row *row,
                                      struct position position, bool is_stored);
[[nodiscard]] bool delivery_offer_boundary(struct delivery *delivery, lsn_t lsn);

/* The source has stopped offering for now. `has_backlog` means that it will soon continue. */
void delivery_handle_source_idle(struct delivery *delivery, bool has_backlog);

/* From now on, sends batches and ends Kafka transactions without waiting for more rows. */
void delivery_start_drain(struct delivery *delivery);

/* Whether everything that was accepted is confirmable. */
bool delivery_is_drained(const struct delivery *delivery);

/* Deletes the exactly-once checkpoint. Call it whenever drained, until it returns true. */
bool delivery_delete_checkpoint(struct delivery *delivery);

/* Why no more rows are accepted, or nullptr. After ERROR_BAD_EVENT, earlier rows still drain. */
const struct error *delivery_get_stop_error(const struct delivery *delivery);

/* Why it cannot deliver at the moment, or nullptr. */
const char *delivery_get_not_ready_reason(const struct delivery *delivery);

/* Whether Kafka acknowledges records as fast as they are sent. */
bool delivery_is_keeping_up(const struct delivery *delivery);

/* Whether Kafka has responded, and accepted the credentials, at least once. */
bool delivery_has_connected(const struct delivery *delivery);

struct router *delivery_get_router(const struct delivery *delivery);

/* The address is valid, and its contents are current, until the delivery is freed. */
const struct watermarks *delivery_get_watermarks(const struct delivery *delivery);

/* The received watermark, in the history of the last attachment. */
struct resume_point delivery_get_resume_point(const struct delivery *delivery);

/* Fills in the gauges and counters that concern Kafka and the buffer. */
void delivery_fill_gauges(const struct delivery *delivery, struct relay_gauges *gauges);
