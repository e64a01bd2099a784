/* Fetches the partition counts of a producer's topics, and creates the missing ones. */
#pragma once

#include "walpost/kafka/producer.h"

struct topic_query {
    const char *name;
    /*
     * From producer_create_topic_handle(). If it is nullptr, the topic is looked up in the list of
     * all topics, and the producer learns nothing about it.
     */
    void *handle;
    bool is_awaited;          /* only such a topic is created if it is missing */
    bool has_deferred_acks;   /* the dead-letter topic's settings are then validated */
    bool checks_collision;    /* it needs the list of all topics */
    bool has_colliding_name;  /* output: it is missing, and Kafka would refuse to create it */
    int32_t partition_count;  /* output: 0 if the topic cannot be used yet */
    bool is_missing;          /* output */
    bool is_under_replicated; /* output: it has one replica, in a cluster of several brokers */
};

enum lookup_result {
    LOOKUP_USABLE,
    LOOKUP_UNUSABLE,
    LOOKUP_NO_RESPONSE,
    LOOKUP_FATAL, /* the producer must be replaced */
};

/*
 * Sets each query's outputs. `err` describes the first awaited topic that is unusable. If `count`
 * is 0, it only tests that a broker responds. Blocks.
 */
enum lookup_result metadata_fetch_partition_counts(struct producer *producer,
                                                   const struct config *config,
                                                   struct topic_query *queries, size_t count,
                                                   struct error *err);
