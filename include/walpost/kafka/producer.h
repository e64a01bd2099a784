/*
 * One librdkafka producer. After any failure it is freed and replaced, never reused. Functions
 * marked "Blocks" are for a worker thread, one at a time; the others are for the event loop's.
 *
 * With transactions it has two clients that alternate, so that one takes records while the other
 * commits. A single client would also be delayed: the coordinator responds to a commit before it
 * has written the markers, and refuses that id's next transaction until then, which costs 20 ms.
 */
#pragma once

#include "walpost/model/config.h"
#include "walpost/model/record.h"
#include "walpost/model/topic_limits.h"
#include "walpost/policy/recovery.h"
#include "walpost/util/error.h"

struct producer;

/* `transactional_id` may be nullptr. Blocks. */
struct producer *producer_new(const struct config *config, const char *transactional_id,
                              struct error *err);

/* Purges the queued records, and makes a blocking call return soon. */
void producer_cancel(struct producer *producer);

/* Aborts uncommitted transactions, with a short timeout. Blocks. */
void producer_free(struct producer *producer);

static constexpr size_t CLUSTER_ID_SIZE = 64;

struct producer_init_result {
    char cluster_id[CLUSTER_ID_SIZE]; /* empty if the brokers report none */
    size_t max_batch_bytes;
    bool is_compressed;
    int64_t transaction_timeout_ms;
    size_t max_dead_letter_bytes;   /* the dead-letter topic's max.message.bytes */
    struct resume_point checkpoint; /* read after fencing; zeros if there is none */
};

enum producer_init_status {
    PRODUCER_INIT_OK,
    PRODUCER_INIT_RETRIABLE, /* it may be called again on this producer */
    PRODUCER_INIT_FAILED,
};

/*
 * Waits briefly for a broker, and creates or validates the dead-letter topic. With a transactional
 * id it then does the same for the checkpoint topic, fences all earlier producers of that id,
 * begins a transaction and reads the checkpoint. Blocks.
 */
enum producer_init_status producer_initialize(struct producer *producer,
                                              struct producer_init_result *result,
                                              struct error *err);

/* The client for admin requests. */
struct rd_kafka_s *producer_get_client(const struct producer *producer);

/* nullptr with -X allow.auto.create.topics=false. The producer itself never creates a topic. */
struct auto_creator *producer_get_auto_creator(const struct producer *producer);

/* Fails if the latest metadata is of another cluster than at producer_initialize(). */
[[nodiscard]] bool producer_check_cluster_id(const struct producer *producer, struct error *err);

/* Valid until the producer is freed. */
void *producer_create_topic_handle(struct producer *producer, const char *topic_name);

/* For one topic, or with nullptr for every topic that has a handle. Blocks. */
const struct rd_kafka_metadata *
producer_fetch_metadata(struct producer *producer, const void *topic_handle, struct error *err);

/* Blocks. */
struct topic_limits producer_fetch_topic_limits(struct producer *producer, const char *topic_name);

/* Copies the record. Its delivery report carries `sequence_number`. */
[[nodiscard]] bool producer_send_record(struct producer *producer, const void *topic_handle,
                                        int32_t partition, const struct record *record,
                                        uint64_t sequence_number, enum produce_error *error_code,
                                        struct error *err);

struct record_ack {
    uint64_t sequence_number;
    int32_t partition;
    bool is_last_in_batch; /* all records of a batch are for one partition */
    int64_t offset;
};

struct producer_report_handlers {
    void (*on_ack)(void *context, const struct record_ack *ack);
    void (*on_batch_failure)(void *context, const struct batch_failure *failure,
                             const struct error *err);
    /* An error of the client as a whole. After a fatal one, the producer must be replaced. */
    void (*on_client_error)(void *context, const struct error *err, bool is_fatal);
    /* A broker delays the next requests because of a quota. */
    void (*on_throttle)(void *context, int throttle_ms);
    void *context;
};

/* The producer writes to the eventfd when it has new reports. */
void producer_set_wakeup_fd(struct producer *producer, int event_fd);
void producer_poll_reports(struct producer *producer,
                           const struct producer_report_handlers *handlers);

/*
 * Later records belong to the next transaction. All records must be acknowledged, and the previous
 * commit finished.
 */
void producer_switch_transaction(struct producer *producer);

/* Commits the transaction from before the last switch, with no timeout. Blocks. */
[[nodiscard]] bool producer_commit_transaction(struct producer *producer, struct error *err);
