/* Detects that Kafka has not acknowledged the oldest pending write for several seconds. */
#pragma once

#include <stdint.h>

/* The interval at which the caller runs stall_detector_check_progress(). */
static constexpr int64_t STALL_CHECK_INTERVAL_US = 1'000'000;

struct stall_detector;

struct stall_detector *stall_detector_new(void);
void stall_detector_free(struct stall_detector *detector);

/* Another write has become the oldest pending one. */
void stall_detector_restart_timeout(struct stall_detector *detector, int64_t now_us);

/* Returns the duration of the stall, or 0 if the timeout has not expired. */
int64_t stall_detector_check_progress(struct stall_detector *detector, bool has_pending_write,
                                      int64_t now_us);

/* A quota delays requests by `duration_us`. Returns true at most once a minute, for the log. */
bool stall_detector_record_throttling(struct stall_detector *detector, int64_t duration_us,
                                      int64_t now_us);

/* Whether a quota explains the lack of progress. */
bool stall_detector_is_throttled(const struct stall_detector *detector, int64_t now_us);

/*
 * Call it after each check. Returns true once a stall has lasted so long with no known cause that
 * the producer itself may be at fault.
 */
bool stall_detector_check_producer(struct stall_detector *detector, bool has_known_cause);

/* True from a check that finds a stall until stall_detector_clear_stall(). */
bool stall_detector_is_stalled(const struct stall_detector *detector);
void stall_detector_clear_stall(struct stall_detector *detector);
