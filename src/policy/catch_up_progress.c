#include "walpost/policy/catch_up_progress.h"

#include "walpost/util/memory.h"
#include "walpost/util/string.h"

static constexpr int64_t LOG_INTERVAL_US = 10'000'000;
static constexpr double MEGABYTE = 1048576.0;
static constexpr uint64_t LAG_THRESHOLD_BYTES = UINT64_C(32) << 20;

static char *format_progress(const struct catch_up_progress *previous, lsn_t current_lsn,
                             lsn_t wal_end, double seconds)
{
    double remaining_bytes = (double)(wal_end - current_lsn);
    double read_rate = (double)(current_lsn - previous->current_lsn) / seconds;
    double net_rate = read_rate - (double)(wal_end - previous->wal_end) / seconds;
    AUTO(string)
    char *estimate =
        net_rate > 0 ? string_format("about %.0fs left", remaining_bytes / net_rate) : nullptr;
    const char *estimate_text = estimate ? estimate : "which is no faster than it is written";
    return string_format("catching up: %.0f MB of WAL behind, reading %.1f MB/s, %s",
                         remaining_bytes / MEGABYTE, read_rate / MEGABYTE, estimate_text);
}

char *catch_up_progress_update(struct catch_up_progress *progress, lsn_t current_lsn, lsn_t wal_end,
                               int64_t now_us)
{
    const struct catch_up_progress previous = *progress;
    bool is_lagging = wal_end > current_lsn && wal_end - current_lsn > LAG_THRESHOLD_BYTES;
    if (is_lagging && previous.sample_time_us != 0 &&
        now_us - previous.sample_time_us < LOG_INTERVAL_US)
        return nullptr;
    *progress = (struct catch_up_progress){.sample_time_us = is_lagging ? now_us : 0,
                                           .current_lsn = current_lsn,
                                           .wal_end = wal_end,
                                           .is_behind = is_lagging && previous.is_behind};
    if (!is_lagging)
        return previous.is_behind ? string_copy("caught up") : nullptr;
    /* No progress means an outage, which has its own messages. */
    if (previous.sample_time_us == 0 || current_lsn <= previous.current_lsn ||
        wal_end < previous.wal_end)
        return nullptr;
    progress->is_behind = true;
    return format_progress(&previous, current_lsn, wal_end,
                           (double)(now_us - previous.sample_time_us) / 1e6);
}
