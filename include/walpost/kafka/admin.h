/* Blocking admin requests about topics, each with a timeout. They do not poll the main queue. */
#pragma once

#include "walpost/kafka/client.h"

/* Creates the topics with the settings of --create-topics. An existing topic is not an error. */
[[nodiscard]] bool admin_create_topics(rd_kafka_t *client, const struct config *config,
                                       const struct string_list *topic_names, struct error *err);

/*
 * Creates `topic` with compaction and no retention limit, or fails with ERROR_SETUP if it exists
 * with other settings. Messages cite `flag`. Sets `max_message_bytes`, which may be nullptr.
 */
[[nodiscard]] bool admin_ensure_compacted_topic(rd_kafka_t *client, const struct config *config,
                                                const char *topic, const char *flag,
                                                size_t *max_message_bytes, struct error *err);

/* Fails with ERROR_SETUP unless the existing `topic` has the settings that walpost requires. */
[[nodiscard]] bool admin_check_compaction(rd_kafka_t *client, const char *topic, const char *flag,
                                          struct error *err);

DEFINE_AUTO(kafka_metadata, const rd_kafka_metadata_t *, rd_kafka_metadata_destroy)
DEFINE_AUTO(kafka_event, rd_kafka_event_t *, rd_kafka_event_destroy)
DEFINE_AUTO(kafka_queue, rd_kafka_queue_t *, rd_kafka_queue_destroy)
DEFINE_AUTO(kafka_topic, rd_kafka_topic_t *, rd_kafka_topic_destroy)

/*
 * Returns the metadata of the brokers and of `topic`, which may be nullptr. Fails early after an
 * authentication failure.
 */
const rd_kafka_metadata_t *admin_fetch_metadata(rd_kafka_t *client, rd_kafka_topic_t *topic,
                                                struct error *err);

struct topic_config {
    size_t max_message_bytes;
    int64_t min_insync_replicas;
    rd_kafka_resp_err_t error_code; /* if set, the other members are zero */
    bool allows_unclean_election;
    bool is_compacted;
    bool has_retention_limit;
};

/* Sets `topic_config[i]` for each name. Returns false only if no broker responded. */
[[nodiscard]] bool admin_describe_topics(rd_kafka_t *client, const struct string_list *topic_names,
                                         struct topic_config *topic_config, struct error *err);

/* Whether admin_create_topics() would succeed. Changes nothing. */
[[nodiscard]] bool admin_validate_create_topics(rd_kafka_t *client, const struct config *config,
                                                const struct string_list *topic_names,
                                                struct error *err);

/* Whether admin_ensure_compacted_topic() would succeed. Changes nothing. */
[[nodiscard]] bool admin_validate_compacted_topic(rd_kafka_t *client, const struct config *config,
                                                  const char *topic, const char *flag,
                                                  struct error *err);

/* Sets the hint to the command that grants `operation` on `topic`. Always returns false. */
bool admin_set_acl_hint(const char *operation, const char *topic, struct error *err);

/* Waits for metadata to propagate between brokers, with exponential backoff by `attempt_count`. */
void admin_sleep_before_retry(unsigned attempt_count);
