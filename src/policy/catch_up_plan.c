#include "walpost/policy/catch_up_plan.h"

#include <sys/param.h>

/* Bounds both a range's WAL and its expected output. */
static constexpr uint64_t MAX_RANGE_BYTES = UINT64_C(256) << 20;
static constexpr uint64_t MAX_REREAD_BYTES = UINT64_C(1) << 30;

/* Within the bounds, a range is this many times as long as the WAL that it rereads. */
static constexpr int RANGE_TO_REREAD_RATIO = 4;

/* A send costs Postgres about as much as this many bytes of output, or twice as many of WAL. */
static constexpr double SEND_COST_BYTES = 650.0;
static constexpr double TLS_SEND_COST_BYTES = 2000.0;

/* Switching readers has its own cost, so a small difference keeps the current one. */
static constexpr double HYSTERESIS_FACTOR = 1.25;

/* The limit allows for a change in traffic, and for the growth of tables during the call. */
static constexpr double TEMP_FILE_HEADROOM = 1.5;
static constexpr uint64_t MIN_TEMP_FILE_LIMIT = UINT64_C(32) << 20;

/* Output bytes for each byte of WAL, and at least 1. The WAL holds large values compressed. */
static double get_expansion_ratio(const struct stream_stats *stats)
{
    return MAX(1.0, (double)stats->output_bytes / (double)MAX(stats->wal_bytes, 1));
}

uint64_t catch_up_plan_get_temp_file_limit(const struct stream_stats *stats, uint64_t wal_bytes)
{
    double expected_bytes = get_expansion_ratio(stats) * (double)wal_bytes;
    return MAX((uint64_t)(expected_bytes * TEMP_FILE_HEADROOM), MIN_TEMP_FILE_LIMIT);
}

static bool is_cheaper(const struct catch_up_backlog *backlog, double reread_ratio)
{
    const struct stream_stats *stats = &backlog->recent_stats;
    double cost = (double)stats->output_bytes + reread_ratio * (double)stats->wal_bytes / 2;
    double saving =
        (double)stats->message_count * (backlog->uses_tls ? TLS_SEND_COST_BYTES : SEND_COST_BYTES);
    return backlog->has_started ? cost <= saving * HYSTERESIS_FACTOR
                                : cost * HYSTERESIS_FACTOR <= saving;
}

/*
 * While restart_lsn does not advance, each range ends five times as far from it as the previous
 * one. The first is shortened so that one ends at `max_readable_lsn`: a short remainder would
 * reread all.
 */
static uint64_t get_first_range_bytes(const struct catch_up_backlog *backlog, uint64_t reread_bytes,
                                      uint64_t min_range_bytes)
{
    uint64_t end_offset = backlog->max_readable_lsn - backlog->restart_lsn;
    while (end_offset / (RANGE_TO_REREAD_RATIO + 1) >
           reread_bytes + MAX(reread_bytes, min_range_bytes / 2))
        end_offset /= RANGE_TO_REREAD_RATIO + 1;
    return end_offset - reread_bytes;
}

lsn_t catch_up_plan_next_range(const struct catch_up_backlog *backlog, const char **reason)
{
    uint64_t min_range_bytes = backlog->threshold_bytes / 2;
    uint64_t reread_bytes = backlog->confirmed_lsn - backlog->restart_lsn;
    uint64_t max_range_bytes =
        (uint64_t)(MAX_RANGE_BYTES / get_expansion_ratio(&backlog->recent_stats));
    uint64_t range_bytes =
        MIN(MAX(RANGE_TO_REREAD_RATIO * reread_bytes, min_range_bytes), max_range_bytes);
    *reason = nullptr;
    if (backlog->max_readable_lsn < backlog->confirmed_lsn + min_range_bytes / 8)
        return 0;
    if (!is_cheaper(backlog, 1.0 / RANGE_TO_REREAD_RATIO))
        *reason = "its events are too large, or too far apart, for that to be faster";
    else if (reread_bytes > MAX_REREAD_BYTES ||
             !is_cheaper(backlog, (double)reread_bytes / (double)range_bytes))
        *reason = "each read would have to start too far back, as it does after a burst or behind "
                  "a long transaction";
    if (*reason)
        return 0;
    if (!backlog->has_started)
        range_bytes =
            MIN(get_first_range_bytes(backlog, reread_bytes, min_range_bytes), max_range_bytes);
    lsn_t end_lsn = backlog->confirmed_lsn + range_bytes;
    return end_lsn + range_bytes / 4 < backlog->max_readable_lsn ? end_lsn
                                                                 : backlog->max_readable_lsn;
}
