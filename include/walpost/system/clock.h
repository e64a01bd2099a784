/* The monotonic clock and the wall clock. */
#pragma once

#include <stdint.h>

static constexpr int64_t MILLISECOND_US = 1000;
static constexpr int64_t SECOND_US = 1'000'000;

/* Never decreases, and includes the time for which the process or the machine was suspended. */
int64_t clock_get_monotonic_us(void);

/* Microseconds since the Unix epoch. */
int64_t clock_get_wall_us(void);
