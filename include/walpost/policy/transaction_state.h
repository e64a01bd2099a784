/*
 * The state machine of Kafka transactions: an event and the time go in, and an action comes out.
 *
 * A Kafka transaction ends with a checkpoint record, between two Postgres transactions: at once if
 * the source is idle, and otherwise when it is old enough that the commit costs little. Only a
 * Postgres transaction that cannot fit in one Kafka transaction is split.
 *
 * The next transaction accepts events when all records of this one are acknowledged, which
 * preserves order. It is committed only after this one, which leaves no gap.
 */
#pragma once

#include "walpost/policy/ack_tracker.h"
#include "walpost/util/error.h"

/* The rest of the delivery at the time of an event. */
struct transaction_inputs {
    const struct watermarks *watermarks;
    lsn_t last_event_lsn;
    bool has_unacknowledged_records;
    bool has_backlog;
    bool is_draining;
    int64_t max_batch_delay_us;
    size_t buffer_limit_bytes;
};

/* The comments name the members of `struct transaction_event` that each type needs. */
enum transaction_event_type {
    TRANSACTION_EVENT_FENCED,         /* timeout_us, has_checkpoint */
    TRANSACTION_EVENT_STEP,           /* inputs */
    TRANSACTION_EVENT_ROW_OFFERED,    /* inputs, commit_lsn, has_failed_before */
    TRANSACTION_EVENT_ROW_SENT,       /* commit_lsn */
    TRANSACTION_EVENT_ROW_REJECTED,   /* inputs, commit_lsn, error; no dead-letter topic */
    TRANSACTION_EVENT_CLEANUP_QUEUED, /* cleanup_queue_get_memory_bytes */
    TRANSACTION_EVENT_BUFFER_FULL,    /* inputs */
    TRANSACTION_EVENT_KAFKA_STALLED,
    TRANSACTION_EVENT_COMMITTED,
    TRANSACTION_EVENT_DELETE_CHECKPOINT, /* inputs; transaction_state_is_idle() must be true */
    TRANSACTION_EVENT_PRODUCER_CLOSED,
};

struct transaction_event {
    enum transaction_event_type type;
    bool has_checkpoint;    /* Kafka has one for this relay */
    bool has_failed_before; /* the row's Postgres transaction has an event to isolate */
    int64_t now_us;         /* for those with `inputs`, and for FENCED and ROW_SENT */
    const struct transaction_inputs *inputs;
    lsn_t commit_lsn;   /* of the row's Postgres transaction */
    int64_t timeout_us; /* transaction.timeout.ms */
    size_t cleanup_bytes;
    const struct error *error;
};

/* Only ADMIT_ROW lets an offered row be sent. */
enum transaction_action_type {
    TRANSACTION_ACTION_NONE,
    TRANSACTION_ACTION_ADMIT_ROW,
    TRANSACTION_ACTION_STEP_AT, /* send TRANSACTION_EVENT_STEP at `deadline_us` */
    TRANSACTION_ACTION_SEND_CHECKPOINT,
    TRANSACTION_ACTION_SPLIT_FOR_TIMEOUT, /* send a checkpoint inside a Postgres transaction */
    TRANSACTION_ACTION_SPLIT_FOR_MEMORY,  /* likewise */
    TRANSACTION_ACTION_SEND_TOMBSTONE,
    TRANSACTION_ACTION_COMMIT,
    TRANSACTION_ACTION_ABORT, /* close the producer, and restart from the committed watermark */
    TRANSACTION_ACTION_STOP,  /* accept no more rows, because of `error` */
};

struct transaction_action {
    enum transaction_action_type type;
    union {
        int64_t deadline_us;
        const struct error *error;
    };
};

/* What a transaction's checkpoint says. */
struct transaction_end {
    struct position position;
    lsn_t last_event_lsn;
};

struct transaction_state;

struct transaction_state *transaction_state_new(void);
void transaction_state_free(struct transaction_state *state);

/* The only function that changes the state. It assumes that the caller performs the action. */
struct transaction_action transaction_state_handle_event(struct transaction_state *state,
                                                         const struct transaction_event *event);

/* Whether a producer has fenced its predecessors and is still open. */
bool transaction_state_is_active(const struct transaction_state *state);

/* Whether it is active, and no checkpoint is due, in flight or being committed. */
bool transaction_state_is_idle(const struct transaction_state *state);

/* Whether the current transaction has an event. */
bool transaction_state_has_events(const struct transaction_state *state);

/* Whether the current producer has been given a tombstone for the checkpoint. */
bool transaction_state_has_sent_tombstone(const struct transaction_state *state);

/* The end of the transaction that is being committed, or nullptr. */
const struct transaction_end *
transaction_state_get_pending_commit(const struct transaction_state *state);
