/* Exponential backoff, for every retry and poll whose interval grows. */
#pragma once

#include <stdint.h>

/* Returns `initial` doubled `doubling_count` times, but at most `max`. Both have the same unit. */
static inline int64_t backoff_compute(int64_t initial, int64_t max, unsigned doubling_count)
{
    int64_t value = initial;
    for (unsigned i = 0; i < doubling_count && value < max; i++)
        value *= 2;
    return value < max ? value : max;
}

/*
 * The delay before reconnecting after `failure_count` consecutive failures: 0 for none, otherwise
 * from 25 ms to 3.2 s, less a random jitter of up to half.
 */
int64_t backoff_get_delay_us(unsigned failure_count);
