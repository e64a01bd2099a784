/*
 * Chooses each record's partition, and queues the record until the producer may have it.
 *
 * A broker with no state for a producer on a partition accepts any first sequence number. If the
 * first request fails and the second succeeds, librdkafka reports both as written. So such a
 * partition gets one record, and later records are queued until that one is acknowledged.
 *
 * With batching enabled, each partition's records are also queued until they make a batch.
 *
 * Within a partition, records leave in the order in which they were added. A record that need not
 * wait is not copied.
 */
#pragma once

#include "walpost/model/record.h"
#include "walpost/util/buffer.h"

enum topic_lookup_state {
    TOPIC_LOOKUP_NONE, /* the current producer has not used the topic */
    TOPIC_LOOKUP_IDLE,
    TOPIC_LOOKUP_REQUESTED,
    TOPIC_LOOKUP_RETRYING,
};

#define COLLIDING_TOPIC_FORMAT                                                                     \
    "topic \"%s\" cannot be created: an existing topic's name differs only in '.' and '_'"

/* What metadata_refresher remembers about a topic across producers. */
struct topic_history {
    int64_t missing_since_us; /* 0 unless it is missing */
    bool rejects_events;      /* after --missing-topic-timeout, or with a colliding name */
    bool has_colliding_name;
    int64_t collision_check_due_us;
    bool has_replication_warning;
};

/* Keeps its address until the queues are freed. */
struct topic {
    char *name;
    int32_t partition_count;     /* 0 until the current producer has the topic's metadata */
    int32_t min_partition_count; /* what the records that wait for metadata require */

    /* If it is not 0, each partition has one batch in flight, of this size. A reset keeps it. */
    size_t max_batch_bytes;

    /* Attributes that other modules attach. A reset clears all but the last two. */
    bool may_accept_null_key;    /* admission: it is not known to be compacted */
    size_t max_accepted_bytes;   /* admission: a record of this size is known to fit */
    struct buffer deferred_acks; /* async_producer: an array of struct record_ack */
    void *producer_handle;       /* metadata_refresher, as are the next three */
    enum topic_lookup_state lookup_state;
    bool is_missing; /* and is not about to be created */
    struct topic_history history;
    struct topic_counters *metrics;
};

/* None of these may call back into the queues. */
struct partition_queues_output {
    /* The response is a call of partition_queues_set_partition_count(). */
    void (*request_metadata)(void *context, struct topic *topic);
    void (*send_record)(void *context, struct topic *topic, int32_t partition,
                        const struct record *record, uint64_t sequence_number);
    /* Returns the key's partition, or -1 if any partition is acceptable. */
    int32_t (*partition_key)(struct bytes key, int32_t partition_count);
    void *context;
};

struct partition_queues;

struct partition_queues *partition_queues_new(const struct partition_queues_output *output);
void partition_queues_free(struct partition_queues *queues);

/* For a new producer: discards every queued record and all topic metadata. */
void partition_queues_reset(struct partition_queues *queues);

/* Finds or adds the topic. The first call after a reset requests its metadata. */
struct topic *partition_queues_resolve_topic(struct partition_queues *queues, struct bytes name);

/* `partition_count` is at least `min_partition_count`. It is ignored unless it has increased. */
void partition_queues_set_partition_count(struct partition_queues *queues, struct topic *topic,
                                          int32_t partition_count, int64_t now_us);

/* Sends or queues the record. If the topic has metadata, it must have the record's partition. */
void partition_queues_add_record(struct partition_queues *queues, struct topic *topic,
                                 const struct record *record, uint64_t sequence_number,
                                 int64_t now_us);

/* A record of `size_bytes` was acknowledged, so the producer has freed its copy. */
void partition_queues_handle_record_ack(struct partition_queues *queues, size_t size_bytes);

/* Whether an earlier batch of the partition was acknowledged with `offset` or a higher one. */
bool partition_queues_is_offset_reused(struct topic *topic, int32_t partition, int64_t offset);

/* A batch that ends at `offset` was acknowledged. Returns false if the offset has decreased. */
bool partition_queues_handle_batch_ack(struct partition_queues *queues, struct topic *topic,
                                       int32_t partition, int64_t offset, int64_t now_us);

/* For each acknowledgement of a topic with `max_batch_bytes`. Sends the next batch when due. */
void partition_queues_handle_limited_ack(struct partition_queues *queues, struct topic *topic,
                                         int32_t partition, uint64_t sequence_number);

/* Disabling it does not send the open batches. */
void partition_queues_set_batching(struct partition_queues *queues, bool is_enabled);
bool partition_queues_has_open_batch(const struct partition_queues *queues);

/* Sends the oldest open batch if it was started by `cutoff_us`. Returns whether one was sent. */
bool partition_queues_send_oldest_batch(struct partition_queues *queues, int64_t cutoff_us);

/* The memory that unacknowledged records take in the producer. */
size_t partition_queues_get_in_flight_bytes(const struct partition_queues *queues);

/* The same plus the memory of queued records. */
size_t partition_queues_get_memory_bytes(const struct partition_queues *queues);

/* The sum over all topics whose metadata is known. */
size_t partition_queues_get_partition_count(const struct partition_queues *queues);
