/* The relay's metrics, and their Prometheus text format. Used on the loop's thread only. */
#pragma once

#include "walpost/util/buffer.h"

#include <stdint.h>

enum relay_state {
    RELAY_CONNECTING,
    RELAY_STANDBY,
    RELAY_STREAMING,
    RELAY_DRAINING,
    RELAY_HALTED, /* it detected a gap that would be undetectable after a restart */
};

const char *relay_state_get_name(enum relay_state state);

struct topic_counters {
    uint64_t events;
    uint64_t bytes;
};

/* Counters that the relay adds to directly. */
struct relay_counters {
    uint64_t dead_letters;
    uint64_t ignored_messages; /* non-transactional ones */
    uint64_t postgres_reconnects;
    uint64_t kafka_recoveries;
    uint64_t kafka_transactions;
};

/* A snapshot of the relay's state. A negative value means unknown. */
struct relay_gauges {
    enum relay_state state;
    const char *not_ready_reason; /* the reason, or NULL when ready */
    int64_t oldest_undelivered_age_us;
    int64_t lag_bytes;      /* from the slot's confirmed position to the end of the WAL */
    int64_t retained_bytes; /* WAL that the slot holds */
    int64_t safe_wal_bytes; /* WAL that may still be written before the slot is invalidated */
    int64_t table_bytes;
    int64_t buffer_bytes;
    int64_t buffer_limit_bytes;
    struct relay_counters counters;
};

struct metrics;

struct metrics *metrics_new(const char *slot);
void metrics_free(struct metrics *metrics);

/* The counters of a topic, at a fixed address. Topics beyond the limit share one instance. */
struct topic_counters *metrics_get_topic_counters(struct metrics *metrics, const char *topic);

/* One event's time from commit to acknowledgement. Called for every event. */
void metrics_observe_latency(struct metrics *metrics, int64_t latency_us);

void metrics_render(const struct metrics *metrics, const struct relay_gauges *gauges,
                    struct buffer *out);
