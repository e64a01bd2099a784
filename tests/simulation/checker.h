/*
 * The guarantees. The models report what happens, and a violation ends the run. The checker knows
 * the scenario and what consumers see, and nothing of the delivery's state.
 */
#pragma once

#include "scenario.h"

enum record_kind {
    RECORD_EVENT,
    RECORD_DEAD_LETTER,
    RECORD_CHECKPOINT,
};

/* What the models keep of a record. */
struct model_record {
    enum record_kind kind;
    size_t topic_index;
    int32_t partition;
    size_t size_bytes;
    bool has_key;
    bool is_invalid; /* every broker rejects it */
    uint64_t sequence_number;

    size_t event_index;
    uint64_t chunk_set_id;
    uint32_t chunk_number; /* from 1 */
    uint32_t chunk_count;
    struct resume_point checkpoint; /* zeros for a tombstone */
};

/* One relay process's view. All zeros is a new process. */
struct process_history {
    bool is_acknowledged[MAX_EVENT_COUNT + 1];
    size_t acknowledged_prefix_count;
    bool may_be_skipped[MAX_EVENT_COUNT + 1]; /* an earlier producer had it acknowledged */
    bool is_sent[MAX_EVENT_COUNT + 1];        /* to its current producer */
    int64_t queued_bytes; /* of accepted events that the producer does not have yet */
    size_t producer_bytes;
    size_t cleanup_bytes;
    int64_t first_row_us; /* of the current Kafka transaction, or 0 */
};

void checker_reset(void);

/* Something happened after which duplicates are allowed in at-least-once mode. */
void checker_allow_duplicates(void);

/* Offsets were reset, so a relay may discard an acknowledgement that it has read. */
void checker_allow_deferred_acks(void);

/* A relay was told that the topic does not exist. */
void checker_handle_missing_topic(size_t topic_index);

/* The relay logged that it splits this Postgres transaction. */
void checker_allow_split(lsn_t commit_lsn);

/* Events of a relay process. */
void checker_handle_attach(struct process_history *identity, lsn_t confirmed_lsn);
size_t checker_get_buffer_bytes(const struct process_history *identity);
void checker_handle_accepted_row(struct process_history *identity, size_t event_index,
                                 size_t previous_buffer_bytes);
void checker_handle_send(struct process_history *identity, const struct model_record *record);
void checker_handle_ack(struct process_history *identity, const struct model_record *record);
void checker_handle_producer_close(struct process_history *identity);
void checker_handle_bad_event_exit(void);

/* A read_committed consumer sees the record. Calls for one partition are in offset order. */
void checker_handle_visible_record(const struct model_record *record);

/* Follows the visible records of a Kafka transaction. */
void checker_handle_commit(const struct resume_point *checkpoint);

/* Events of Postgres. The first `transaction_count` transactions exist on the slot's timeline. */
void checker_handle_confirmation(lsn_t lsn, size_t transaction_count);
void checker_handle_cleanup(size_t event_index);
