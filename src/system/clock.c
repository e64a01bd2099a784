#include "walpost/system/clock.h"

#include <time.h>

static int64_t read_clock_us(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND_US + now.tv_nsec / 1000;
}

int64_t clock_get_monotonic_us(void)
{
    return read_clock_us(CLOCK_BOOTTIME);
}

int64_t clock_get_wall_us(void)
{
    return read_clock_us(CLOCK_REALTIME);
}
