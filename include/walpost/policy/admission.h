/* Decides whether a row is sent now, must wait, or is a bad event. */
#pragma once

#include "walpost/model/topic_limits.h"
#include "walpost/policy/ack_tracker.h"
#include "walpost/policy/partition_queues.h"
#include "walpost/policy/recovery.h"
#include "walpost/record/router.h"

enum admission_decision {
    ADMISSION_SEND,
    ADMISSION_REJECT, /* it is a bad event */
    ADMISSION_STOP,   /* it is a bad event that is too large even for a dead letter */

    /* After each of these, the row must be classified again when Kafka has responded. */
    ADMISSION_WAIT,
    ADMISSION_REFRESH_METADATA, /* the caller requests the topic's metadata */
    ADMISSION_FETCH_LIMITS,     /* the caller requests the topic's limits */
};

struct admission_result {
    struct record record; /* valid until the next row is classified */
    struct topic *topic;
    bool is_isolated; /* for ADMISSION_SEND and ADMISSION_REJECT */
};

/* All are borrowed, and must outlive the admission. */
struct admission_dependencies {
    struct router *router;
    struct partition_queues *queues;
    const struct ack_tracker *tracker;
    const struct recovery *recovery;
    size_t max_event_bytes; /* --max-event-size */
};

/* A row that waits for a topic. */
struct blocked_event {
    struct position position;
    const struct topic *topic; /* nullptr if no row waits */
};

struct admission;

struct admission *admission_new(const struct admission_dependencies *dependencies);
void admission_free(struct admission *admission);

/* The producer has been closed: ends any isolation, and forgets the pending requests. */
void admission_reset(struct admission *admission);

/* The settings of the producer that has been opened. */
void admission_set_producer_limits(struct admission *admission, size_t max_batch_bytes,
                                   bool is_compressed);

/* Fills in `err` for a bad event. No isolated event may be in flight. */
enum admission_decision admission_classify_row(struct admission *admission, const struct row *row,
                                               struct position position,
                                               struct admission_result *result, struct error *err);

struct blocked_event admission_get_blocked_event(const struct admission *admission);

/* Makes the failed Postgres transaction wait, before its first event, until `topic` exists. */
void admission_require_topic(struct admission *admission, const struct topic *topic);

/* An event with `is_isolated` has been sent. No row is admitted until all records are acked. */
void admission_start_isolation(struct admission *admission);
void admission_cancel_isolation(struct admission *admission);
void admission_end_isolation_if_acknowledged(struct admission *admission);
bool admission_is_isolating(const struct admission *admission);

/* Kafka's responses. */
void admission_handle_metadata(struct admission *admission, const struct topic *topic);
void admission_handle_limits(struct admission *admission, struct topic_limits limits);
void admission_handle_record_ack(const struct admission *admission, struct topic *topic,
                                 size_t size_bytes);
