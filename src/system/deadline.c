#include "walpost/system/deadline.h"

#include "walpost/system/clock.h"

#include <errno.h>
#include <limits.h>

static int64_t get_monotonic_ms(void)
{
    return clock_get_monotonic_us() / MILLISECOND_US;
}

int64_t deadline_from_timeout(int timeout_ms)
{
    return timeout_ms > 0 ? get_monotonic_ms() + timeout_ms : INT64_MAX;
}

bool deadline_poll_fd(int64_t deadline_ms, int fd, short events)
{
    struct pollfd descriptor = {.fd = fd, .events = events};
    for (int64_t remaining_ms; (remaining_ms = deadline_ms - get_monotonic_ms()) > 0;) {
        int ready = poll(&descriptor, 1, remaining_ms < INT_MAX ? (int)remaining_ms : INT_MAX);
        if (ready > 0 || (ready < 0 && errno != EINTR))
            return true;
    }
    return false;
}
