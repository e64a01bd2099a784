#include "walpost/system/backoff.h"

#include "walpost/system/clock.h"

#include <sys/random.h>

static constexpr int64_t INITIAL_DELAY_US = 25 * MILLISECOND_US;
static constexpr int64_t MAX_DELAY_US = 3200 * MILLISECOND_US;

int64_t backoff_get_delay_us(unsigned failure_count)
{
    if (failure_count == 0)
        return 0;
    int64_t delay_us = backoff_compute(INITIAL_DELAY_US, MAX_DELAY_US, failure_count - 1);
    uint8_t jitter = 0;
    if (getrandom(&jitter, sizeof(jitter), 0) < 0)
        return delay_us;
    return delay_us / 2 + delay_us * jitter / 512;
}
