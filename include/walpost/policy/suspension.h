/*
 * Detects that the process was suspended, or its event loop blocked. What the caller knew before a
 * suspension is out of date: another relay may have taken over, and no server caused the delay.
 */
#pragma once

#include <stdint.h>

/*
 * For a task that runs far more often than every `threshold_us`, and last ran at `last_run_us`.
 * A `threshold_us` of 0 disables the detection.
 */
static inline bool suspension_has_occurred(int64_t last_run_us, int64_t now_us,
                                           int64_t threshold_us)
{
    return threshold_us > 0 && now_us - last_run_us > threshold_us;
}
