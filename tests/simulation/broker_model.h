/* A Kafka cluster: idempotent writes, size and key checks, transactions, fencing and outages. */
#pragma once

#include "checker.h"

enum broker_status {
    BROKER_OK,
    BROKER_RETRIABLE_ERROR, /* the producer sends the batch again */
    BROKER_TOO_LARGE,
    BROKER_INVALID_RECORD,
    BROKER_NOT_AUTHORIZED,
    BROKER_UNKNOWN_TOPIC,
    BROKER_FENCED,
};

struct record_batch {
    struct model_record **records; /* all for one partition */
    size_t record_count;
    size_t record_bytes;
    uint64_t
        base_sequence; /* Kafka's idempotence sequence, which counts from 0 in each partition */
};

/* The cluster's state for one client. It lasts for the run. */
struct broker_session;

void broker_reset(void);
struct broker_session *broker_open_session(void);

/* Aborts the transactions of all earlier sessions, and makes these two the transactional ones. */
void broker_fence(struct broker_session *first, struct broker_session *second);

/* Gives the offset of the batch's first record. A repeated batch is written only once. */
enum broker_status broker_write_batch(struct broker_session *session,
                                      const struct record_batch *batch, int64_t *offset);

/* Returns false if the session was fenced, or its transaction has timed out. */
[[nodiscard]] bool broker_commit_transaction(struct broker_session *session);
void broker_abort_transaction(struct broker_session *session);

/* The newest committed checkpoint, or zeros. */
struct resume_point broker_get_checkpoint(void);

/* The remaining duration of an outage of the whole cluster, or 0. */
int64_t broker_get_outage_us(void);

/* The time that a response takes, which throttling prolongs. */
int64_t broker_draw_response_delay_us(void);

/* The delay that a quota adds to each response, or 0. */
int64_t broker_get_throttling_us(void);

bool broker_is_topic_missing(size_t topic_index);

/* Faults. */
void broker_delete_topic(size_t topic_index, int64_t duration_us); /* then it is recreated */
void broker_start_outage(int64_t duration_us);
void broker_start_partition_outage(size_t topic_index, int32_t partition, int64_t duration_us);
void broker_start_throttling(int64_t duration_us, int64_t delay_us);
void broker_expire_idle_producers(int64_t min_idle_us);
void broker_reset_offsets(size_t topic_index);
void broker_expire_transactions(void);
