/*
 * Schedules one producer's metadata requests: at once for a new topic, repeatedly for a missing
 * one, and periodically for all topics in use. The caller executes the requests.
 */
#pragma once

#include "walpost/policy/partition_queues.h"
#include "walpost/relay/delivery/environment.h"

struct metadata_request {
    struct topic **topics;
    struct topic_query *queries; /* one for each topic */
    size_t *deferred_ack_bytes;  /* the size of each topic's `deferred_acks` at the start */
    size_t topic_count;
    bool is_periodic; /* it includes all topics in use */
    bool is_retry;    /* it includes the topics that were unusable */

    /* The caller fills in these, and the outputs of each query. */
    enum lookup_result result;
    struct error err;
};

void metadata_request_free(struct metadata_request *request);

struct metadata_refresher;

/* `on_request_due` is called from a timer. The refresher creates the topic handles of `client`. */
struct metadata_refresher *metadata_refresher_new(const struct delivery_environment *environment,
                                                  const struct config *config,
                                                  struct producer *client,
                                                  struct callback on_request_due);
void metadata_refresher_free(struct metadata_refresher *refresher);

/* Requests the topic's metadata now, again until the topic is usable, and then periodically. */
void metadata_refresher_request_topic(struct metadata_refresher *refresher, struct topic *topic);

/* After an error or a stall, finds out whether the brokers and the topics are still there. */
void metadata_refresher_schedule_refresh(struct metadata_refresher *refresher);

/* Returns a request that the caller owns, or nullptr if the previous one is unfinished. */
struct metadata_request *metadata_refresher_start_request(struct metadata_refresher *refresher);

/*
 * Returns false if the producer must be replaced, because of `request->err`. Otherwise each topic
 * whose query has a partition count can be used.
 */
[[nodiscard]] bool metadata_refresher_finish_request(struct metadata_refresher *refresher,
                                                     struct metadata_request *request);

/* Why a topic or all brokers have been unavailable for more than two seconds, or nullptr. */
const struct error *metadata_refresher_get_error(const struct metadata_refresher *refresher);
