/*
 * A non-blocking interface to the producer, for the event loop. The blocking calls run on a worker
 * thread. After a producer is closed or has failed, no handler is called for it.
 */
#pragma once

#include "walpost/policy/partition_queues.h"
#include "walpost/relay/delivery/environment.h"

struct producer_failure {
    struct error err;
    bool is_init_failure;
    bool is_topic_change;
    bool has_batch;
    struct batch_failure batch; /* the failed batch with the lowest sequence number */
};

/* Only on_open and on_failure may close or open the producer. */
struct async_producer_handlers {
    void (*on_open)(void *context, const struct producer_init_result *result);
    void (*on_metadata)(void *context, struct topic *topic, int32_t partition_count);
    void (*on_topic_limits)(void *context, struct topic_limits limits);
    void (*on_ack)(void *context, const struct record_ack *ack);
    /* For an acknowledgement that was passed to async_producer_defer_ack(). */
    void (*on_verified_ack)(void *context, const struct record_ack *ack);
    void (*on_throttle)(void *context, int throttle_ms);
    void (*on_commit)(void *context);
    /* The producer is already closed. */
    void (*on_failure)(void *context, const struct producer_failure *failure);
    /* Follows each group of calls of the handlers above. */
    void (*on_events_handled)(void *context);
    void *context;
};

struct async_producer;

struct async_producer *async_producer_new(const struct delivery_environment *environment,
                                          const struct config *config,
                                          const struct async_producer_handlers *handlers);

/* It can be freed when it is closed and not busy. */
bool async_producer_is_busy(const struct async_producer *producer);
void async_producer_free(struct async_producer *producer);

/* Closes the producer, and opens another after `delay_us`. See producer_new() for the rest. */
void async_producer_open(struct async_producer *producer, const char *transactional_id,
                         int64_t delay_us);
void async_producer_close(struct async_producer *producer);

/* Whether it is open and has not failed. Otherwise the next four functions do nothing. */
bool async_producer_is_open(const struct async_producer *producer);

void async_producer_request_metadata(struct async_producer *producer, struct topic *topic);
void async_producer_request_topic_limits(struct async_producer *producer,
                                         const struct topic *topic);
void async_producer_send_record(struct async_producer *producer, const struct topic *topic,
                                int32_t partition, const struct record *record,
                                uint64_t sequence_number);

/*
 * Withholds `ack` until a later metadata request shows that the topic still has its partitions and,
 * if it is the dead-letter topic, that it retains its records. Otherwise the producer fails.
 */
void async_producer_defer_ack(struct async_producer *producer, struct topic *topic,
                              const struct record_ack *ack);

/* Refreshes the metadata of all topics in use. */
void async_producer_refresh_metadata(struct async_producer *producer);

/* Makes an open producer fail with `err`. */
void async_producer_fail(struct async_producer *producer, const struct error *err);

/*
 * Commits the records sent so far. Later records belong to the next transaction. All records must
 * be acknowledged, and the previous commit finished.
 */
void async_producer_commit_transaction(struct async_producer *producer);

/*
 * Call it each time the source becomes idle. If `may_defer` is true and records are sent at short
 * intervals, delivery reports are read in these calls and do not wake the event loop.
 */
void async_producer_update_report_polling(struct async_producer *producer, bool may_defer,
                                          int64_t now_us);

/* Why Kafka or a topic is unavailable, or nullptr. */
const struct error *async_producer_get_error(const struct async_producer *producer);
