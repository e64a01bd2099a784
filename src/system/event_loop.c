#include "walpost/system/event_loop.h"

#include "walpost/system/clock.h"

#include <stdlib.h>

static struct event_base *create_event_base(int flags)
{
    struct event_config *config = event_config_new();
    event_config_require_features(config, EV_FEATURE_ET);
    event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK | EVENT_BASE_FLAG_IGNORE_ENV |
                                      EVENT_BASE_FLAG_NO_CACHE_TIME | flags);
    struct event_base *base = event_base_new_with_config(config);
    event_config_free(config);
    if (!base)
        abort();
    return base;
}

struct event_base *event_loop_new(void)
{
    return create_event_base(0);
}

struct event_base *event_loop_new_precise(void)
{
    return create_event_base(EVENT_BASE_FLAG_PRECISE_TIMER);
}

void event_loop_schedule_timer(struct event *timer, int64_t delay_us)
{
    const struct timeval delay = {delay_us / SECOND_US, delay_us % SECOND_US};
    if (event_add(timer, &delay) != 0)
        abort();
}

static void on_timer(evutil_socket_t, short, void *)
{
}

bool event_loop_run_until_idle(struct event_base *base, bool (*is_busy)(void *context),
                               void *context, int64_t timeout_us)
{
    int64_t start_us = clock_get_monotonic_us();
    struct event *timer = event_new(base, -1, EV_PERSIST, on_timer, nullptr);
    event_loop_schedule_timer(timer, 100 * MILLISECOND_US);
    while (is_busy(context) && clock_get_monotonic_us() - start_us < timeout_us)
        event_base_loop(base, EVLOOP_ONCE);
    event_free(timer);
    return !is_busy(context);
}
