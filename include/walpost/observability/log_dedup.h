/*
 * Deduplicates log entries. An entry is emitted LOG_DEDUP_BURST times, so that a short sequence
 * stays in order. After that it is emitted once per LOG_DEDUP_INTERVAL_S with a repeat count, until
 * an interval passes without it.
 */
#pragma once

#include "walpost/model/config.h"

#include <stdint.h>

static constexpr int LOG_DEDUP_BURST = 3;
static constexpr int LOG_DEDUP_INTERVAL_S = 60;
static constexpr int LOG_DEDUP_CAPACITY = 32; /* distinct entries tracked at a time */

struct log_entry {
    enum log_level level;
    const char *message;
    const char *hint;      /* may be empty */
    uint64_t repeat_count; /* suppressed entries that this one summarizes, or 0 */
};

struct log_dedup_entry {
    enum log_level level;
    char *message; /* NULL if this element is unused */
    char *hint;
    unsigned emitted_count;
    uint64_t suppressed_count;
    uint64_t last_sequence; /* log_dedup.sequence when it was last submitted */
    int64_t due_s;
};

/* Set `emit` and zero the rest. */
struct log_dedup {
    void (*emit)(const struct log_entry *entry);
    uint64_t sequence;
    struct log_dedup_entry entries[LOG_DEDUP_CAPACITY];
};

/* Emits `entry` or counts it. Entries that differ only in durations such as "12ms" are the same. */
void log_dedup_submit(struct log_dedup *dedup, const struct log_entry *entry, int64_t now_s);

/* Emits the counts that are due. */
void log_dedup_emit_due(struct log_dedup *dedup, int64_t now_s);

/* Emits every count and clears all entries. */
void log_dedup_flush(struct log_dedup *dedup);
