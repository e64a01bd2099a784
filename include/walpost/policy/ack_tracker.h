/*
 * Tracks which records Kafka has acknowledged, and so which LSN may be confirmed to Postgres.
 *
 * Records are added in stream order and acknowledged in any order. The watermarks advance over the
 * contiguous acknowledged prefix only.
 */
#pragma once

#include "walpost/model/position.h"

#include <stddef.h>

/* Invariant: received >= acknowledged >= committed >= confirmable. */
struct watermarks {
    struct position received;     /* every event up to here was accepted from the source */
    struct position acknowledged; /* Kafka reported each of them as written */
    struct position committed;    /* no abort of a Kafka transaction can undo them */
    struct position confirmable;  /* their rows are cleaned up, so this LSN may be confirmed */
};

/* Whether the event at `position` is a repeat. Postgres resends whole transactions. */
static inline bool watermarks_has_received(const struct watermarks *watermarks,
                                           struct position position)
{
    return !position_is_before(watermarks->received, position);
}

/* Whether the last thing received was an event, so that its Postgres transaction is unfinished. */
static inline bool watermarks_is_inside_transaction(const struct watermarks *watermarks)
{
    return watermarks->received.ordinal != 0;
}

struct tracked_record {
    struct position position; /* of the event that the record carries, or is a chunk of */
    int64_t commit_time_us;
    size_t size_bytes;
    struct topic *topic;
    uint32_t header_count;
    bool is_event; /* not a dead letter or a checkpoint */
};

struct ack_tracker;

struct ack_tracker *ack_tracker_new(void);
void ack_tracker_free(struct ack_tracker *tracker);

/* The address is valid, and its contents are current, until the tracker is freed. */
const struct watermarks *ack_tracker_get_watermarks(const struct ack_tracker *tracker);

/* Whether every record is acknowledged. */
bool ack_tracker_is_empty(const struct ack_tracker *tracker);

/*
 * The memory for the records from the oldest unacknowledged one on: their entries here, and what
 * the producer needs for their headers beyond the names and values.
 */
size_t ack_tracker_get_memory_bytes(const struct ack_tracker *tracker);

/*
 * Returns the record's sequence number. `completes_event` is false for a checkpoint, and for every
 * chunk of a dead letter but the last. Such a record advances no watermark.
 */
uint64_t ack_tracker_add_record(struct ack_tracker *tracker, const struct tracked_record *record,
                                bool completes_event);

/* Records that every event before `position` was added. Ignores a position that is not ahead. */
void ack_tracker_add_boundary(struct ack_tracker *tracker, struct position position);

/* `sequence_number` must not be below that of the oldest unacknowledged record. */
const struct tracked_record *ack_tracker_get_record(const struct ack_tracker *tracker,
                                                    uint64_t sequence_number);

/* The oldest unacknowledged record, or nullptr. */
const struct tracked_record *ack_tracker_get_oldest_record(const struct ack_tracker *tracker);

/* The record that was added last, or nullptr if every record is acknowledged. */
const struct tracked_record *ack_tracker_get_newest_record(const struct ack_tracker *tracker);

/* Calls `visit` for each event above the acknowledged watermark whose records are acknowledged. */
void ack_tracker_visit_acknowledged_events(const struct ack_tracker *tracker,
                                           void (*visit)(void *context,
                                                         const struct tracked_record *record),
                                           void *context);

/* Returns whether it was the oldest unacknowledged record. */
bool ack_tracker_acknowledge_record(struct ack_tracker *tracker, uint64_t sequence_number);

/* Each ignores a position that is not ahead of its watermark. */
void ack_tracker_advance_committed(struct ack_tracker *tracker, struct position position);
void ack_tracker_advance_confirmable(struct ack_tracker *tracker, struct position position);

/* Discards everything above the committed watermark. Invalidates every sequence number. */
void ack_tracker_reset_to_committed(struct ack_tracker *tracker);

/* Lowers every watermark to at most `limit`. No tracked record may lie above `limit`. */
void ack_tracker_clamp_watermarks(struct ack_tracker *tracker, struct position limit);
