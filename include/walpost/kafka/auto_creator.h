/*
 * Asks the brokers to create event topics with their defaults (auto.create.topics.enable).
 *
 * librdkafka allows automatic creation for all of a client's topics or for none. So the producer
 * allows none, and only this client, which never names an internal topic, allows it.
 */
#pragma once

#include "walpost/kafka/client.h"

/* The most topics in one call, since librdkafka sends a request for each new topic handle. */
static constexpr size_t AUTO_CREATOR_MAX_TOPICS = 100;

struct auto_creator;

/* It has no client until the first request. */
struct auto_creator *auto_creator_new(const struct config *config);

/* Blocks. Accepts nullptr. */
void auto_creator_free(struct auto_creator *creator);

/*
 * Returns the brokers' response, which the caller destroys, or nullptr. With no `topic_names`, it
 * only closes a client that has been idle for several seconds. Blocks.
 */
const rd_kafka_metadata_t *auto_creator_request_topics(struct auto_creator *creator,
                                                       const struct string_list *topic_names);
