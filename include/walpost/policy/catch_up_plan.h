/*
 * Chooses the LSN range of the next bulk read, and decides whether it is cheaper than streaming.
 *
 * A bulk read saves Postgres a send() for each message, but has a cost for each byte: the output
 * goes through a temporary file, and the WAL is read again from the slot's restart_lsn.
 */
#pragma once

#include "walpost/model/position.h"

/* The output of pgoutput for `wal_bytes` of WAL. */
struct stream_stats {
    uint64_t message_count;
    uint64_t output_bytes;
    uint64_t wal_bytes;
};

struct catch_up_backlog {
    lsn_t restart_lsn;
    lsn_t confirmed_lsn;    /* where the range begins */
    lsn_t max_readable_lsn; /* the upper bound of its end */
    uint64_t threshold_bytes;
    struct stream_stats recent_stats;
    bool uses_tls;
    bool has_started; /* this is not the first range */
};

/*
 * Returns the range's end LSN, or 0 if the stream should be used. `*reason` then has the cause, or
 * is nullptr if little WAL remains before `max_readable_lsn`.
 */
lsn_t catch_up_plan_next_range(const struct catch_up_backlog *backlog, const char **reason);

/*
 * The most temporary file space that a range of `wal_bytes` may take, given the `stats` traffic.
 * For a range from catch_up_plan_next_range() it is at most 480 MB.
 */
uint64_t catch_up_plan_get_temp_file_limit(const struct stream_stats *stats, uint64_t wal_bytes);
