/* What a seed chooses before the run starts: the flags, the topics, the WAL and the fault rates. */
#pragma once

#include "walpost/model/position.h"
#include "walpost/util/bytes.h"

enum {
    EVENT_TOPIC_COUNT = 3,
    DEAD_LETTER_TOPIC = EVENT_TOPIC_COUNT,
    CHECKPOINT_TOPIC,
    TOPIC_COUNT,

    MAX_PARTITION_COUNT = 4,
    KEY_COUNT = 4 + MAX_PARTITION_COUNT, /* the last ones are for events that name a partition */
    MAX_EVENT_COUNT = 128,
};

static constexpr int64_t NEVER_US = INT64_MAX;
static constexpr lsn_t FIRST_LSN = 1000;

struct topic_spec {
    const char *name;
    int32_t initial_partition_count;
    int64_t creation_us;
    int64_t growth_us; /* when it gets one more partition */
    size_t max_message_bytes;
    bool is_compacted; /* it rejects a record with no key */
    bool is_describable;
};

struct event_spec {
    struct position position;
    size_t transaction_index;
    size_t topic_index;
    size_t key_index;
    char id[8];
    struct bytes key;
    struct bytes payload;
    struct bytes partition; /* the partition column's value */
    size_t record_bytes;
    bool is_malformed;
    bool is_invalid; /* for a reason that only the broker knows */
    bool is_stored;  /* a row, not a logical message */
    bool is_bad;     /* it can never be written to its topic */
};

struct transaction_spec {
    lsn_t commit_lsn;
    lsn_t end_lsn;
    int64_t commit_us;
    size_t first_event_index;
    size_t event_count;
};

/* The faults that the models inject at random into single requests. */
enum request_fault {
    FAULT_LOST_REQUEST,
    FAULT_LOST_RESPONSE,
    FAULT_RETRIABLE_ERROR,
    FAULT_FATAL_ERROR,
    FAULT_COMMIT_ERROR,
    FAULT_INIT_ERROR,
    FAULT_STREAM_DELAY,
    REQUEST_FAULT_COUNT,
};

struct scenario {
    bool is_exactly_once;
    bool has_dead_letter_topic; /* from the start; otherwise after the first exit at a bad event */
    bool has_cleanup;
    bool has_metrics;
    bool is_compressed;
    size_t relay_count;
    size_t max_buffer_bytes;
    size_t max_event_bytes;
    size_t max_batch_bytes;
    size_t max_record_bytes; /* the client's message.max.bytes */
    int64_t transaction_timeout_us;
    int64_t missing_topic_timeout_ms;
    int64_t max_network_latency_us;
    int64_t max_confirm_delay_us;
    int64_t row_read_us; /* the time that the source takes for each row */

    struct topic_spec topics[TOPIC_COUNT];
    struct event_spec events[MAX_EVENT_COUNT + 1];
    size_t event_count;
    /* One more follows the counted ones. Only a restored snapshot has it. */
    struct transaction_spec transactions[MAX_EVENT_COUNT + 1];
    size_t transaction_count;
    size_t failover_index; /* the first transaction of timeline 2, or SIZE_MAX */
    int64_t idle_end_us;   /* of a pause in which brokers expire producer state, or NEVER_US */

    unsigned fault_percents[REQUEST_FAULT_COUNT];
    int64_t faults_end_us; /* no fault starts after this */
};

/* Read-only, and valid from scenario_generate() on. */
extern const struct scenario *const scenario;

void scenario_generate(void);

/* Whether to inject the fault into the current request. */
bool scenario_draw_fault(enum request_fault fault);

/* The size that the broker compares with max.message.bytes. */
size_t scenario_get_batch_wire_bytes(size_t record_bytes, size_t record_count);

int32_t scenario_get_partition_count(size_t topic_index, int64_t time_us);
