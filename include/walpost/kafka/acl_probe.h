/*
 * Tests a producer's ACLs without writing anything. Kafka authorizes a request before it validates
 * it, so the error code of a deliberately invalid request shows whether the ACL exists.
 */
#pragma once

#include "walpost/kafka/client.h"

/* Whether the cluster is Apache Kafka. Another implementation might execute an invalid request. */
bool acl_probe_is_supported(rd_kafka_t *client);

/* Sets `denied[i]` for each of `topics`, which must exist. Returns false if a probe failed. */
[[nodiscard]] bool acl_probe_topic_writes(const struct config *config,
                                          const struct string_list *topics, bool *denied,
                                          struct error *err);

[[nodiscard]] bool acl_probe_transactions(const struct config *config, struct error *err);

/* Acquires a producer id, as `run` would. This probe is safe on any broker. */
[[nodiscard]] bool acl_probe_idempotence(const struct config *config, struct error *err);
