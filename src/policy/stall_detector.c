#include "walpost/policy/stall_detector.h"

#include "walpost/policy/suspension.h"
#include "walpost/util/memory.h"

#include <sys/param.h>

static constexpr int64_t STALL_TIMEOUT_US = 5'000'000;
static constexpr int64_t PRODUCER_TIMEOUT_US = 90'000'000;
static constexpr int64_t THROTTLING_LOG_INTERVAL_US = 60'000'000;

struct stall_detector {
    int64_t last_progress_us;
    int64_t last_check_us;
    bool is_stalled;
    int64_t unexplained_stall_us;
    int64_t throttling_end_us;
    int64_t next_throttling_log_us;
};

struct stall_detector *stall_detector_new(void)
{
    return memory_new(1, sizeof(struct stall_detector));
}

void stall_detector_free(struct stall_detector *detector)
{
    free(detector);
}

void stall_detector_restart_timeout(struct stall_detector *detector, int64_t now_us)
{
    detector->last_progress_us = now_us;
}

int64_t stall_detector_check_progress(struct stall_detector *detector, bool has_pending_write,
                                      int64_t now_us)
{
    /* A late check means that the event loop was blocked, which is not Kafka's delay. */
    if (suspension_has_occurred(detector->last_check_us, now_us, 3 * STALL_CHECK_INTERVAL_US))
        detector->last_progress_us = now_us;
    detector->last_check_us = now_us;
    int64_t elapsed_us = now_us - detector->last_progress_us;
    if (!has_pending_write || elapsed_us <= STALL_TIMEOUT_US)
        return 0;
    detector->is_stalled = true;
    return elapsed_us;
}

bool stall_detector_record_throttling(struct stall_detector *detector, int64_t duration_us,
                                      int64_t now_us)
{
    /* The next response follows the delay, so the usual timeout starts only then. */
    detector->throttling_end_us =
        MAX(detector->throttling_end_us, now_us + duration_us + STALL_TIMEOUT_US);
    if (now_us < detector->next_throttling_log_us)
        return false;
    detector->next_throttling_log_us = now_us + THROTTLING_LOG_INTERVAL_US;
    return true;
}

bool stall_detector_is_throttled(const struct stall_detector *detector, int64_t now_us)
{
    return now_us < detector->throttling_end_us;
}

bool stall_detector_check_producer(struct stall_detector *detector, bool has_known_cause)
{
    if (detector->is_stalled && !has_known_cause)
        detector->unexplained_stall_us += STALL_CHECK_INTERVAL_US;
    else
        detector->unexplained_stall_us = 0;
    return detector->unexplained_stall_us >= PRODUCER_TIMEOUT_US;
}

bool stall_detector_is_stalled(const struct stall_detector *detector)
{
    return detector->is_stalled;
}

void stall_detector_clear_stall(struct stall_detector *detector)
{
    detector->is_stalled = false;
    detector->unexplained_stall_us = 0;
}
