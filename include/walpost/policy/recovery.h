/*
 * The state that survives a recovery, so that recoveries are few and repeat few records.
 *
 * A failed delivery report applies to a whole batch. Only an event that Kafka rejects in a batch of
 * its own, or that Kafka names, is a bad event. When the source resends a rejected batch,
 * *barriers* divide it into groups: an event at a barrier is sent only after all earlier records
 * are acknowledged. The group that fails is divided again. A failure costs a new producer and a
 * success only a round trip, so there are many groups rather than two.
 *
 * Events that Kafka acknowledged before a rejection are skipped when the source resends them. In
 * exactly-once mode they were aborted, so skipping them starts a *dry run*: a Kafka transaction
 * that only finds the remaining bad events of its Postgres transaction, and is then aborted too.
 */
#pragma once

#include "walpost/policy/ack_tracker.h"

enum produce_error {
    PRODUCE_ERROR_OTHER,          /* not caused by a record */
    PRODUCE_ERROR_TOO_LARGE,      /* the batch exceeds a size limit */
    PRODUCE_ERROR_INVALID_RECORD, /* the broker does not accept a record of the batch */
};

/* No record of this batch is known to be written. */
struct batch_failure {
    /* The range that contains the cause. Both are the same if one record is known to be it. */
    uint64_t first_sequence_number;
    uint64_t last_sequence_number;
    enum produce_error error_code;
    size_t batch_bytes;
};

struct delivery_failure {
    struct position position;   /* of the batch's first record; zeros if no record was pending */
    struct batch_failure batch; /* zeros if no batch has failed */
    const char *reason;
    bool is_topic_change; /* no write failed, but a topic's metadata made the producer unusable */
};

struct recovery;

/* `tracker` is borrowed. */
struct recovery *recovery_new(const struct ack_tracker *tracker, bool is_exactly_once);
void recovery_free(struct recovery *recovery);

/* Call it before the tracker is reset. It may lower `max_batch_bytes` of the batch's topic. */
void recovery_record_failure(struct recovery *recovery, const struct delivery_failure *failure);

/* Call it when Kafka has made progress. Discards the state that these watermarks have passed. */
void recovery_record_progress(struct recovery *recovery, struct position acknowledged,
                              struct position committed);

/* The isolated event waits for a missing topic, which must not delay the events of others. */
void recovery_cancel_isolation(struct recovery *recovery);

/* Whether an event at `position` must be sent with no other record in flight. */
bool recovery_needs_isolation(const struct recovery *recovery, struct position position);

/* Whether that is so for some event of the Postgres transaction at `commit_lsn`. */
bool recovery_needs_isolation_in_transaction(const struct recovery *recovery, lsn_t commit_lsn);

/* Whether the next event, at `position`, must wait until all earlier records are acknowledged. */
bool recovery_has_barrier(const struct recovery *recovery, struct position position);

/* Whether the event is accepted without being sent. In exactly-once mode, that is a dry run. */
bool recovery_should_skip_event(const struct recovery *recovery, struct position position,
                                int64_t commit_time_us);

/* Without Kafka transactions only: an earlier process has delivered these events. */
void recovery_skip_prefix(struct recovery *recovery, struct transaction_prefix prefix);

/* The next attempt sends every event of the Postgres transaction. */
void recovery_end_dry_run(struct recovery *recovery);

/* The reason for which Kafka rejected the event at `position`, or nullptr. */
const char *recovery_get_rejection_reason(const struct recovery *recovery,
                                          struct position position);

/* Whether the last failure had a position that is not yet committed. */
bool recovery_has_uncommitted_failure(const struct recovery *recovery);

/* Consecutive failures that neither narrowed the search for a bad event nor lowered a batch size.
 */
unsigned recovery_get_failure_count(const struct recovery *recovery);
