/* Creates libevent loops, schedules their timers, and runs them during shutdown. */
#pragma once

#include <event2/event.h>
#include <stdint.h>

/* Its timers may be a few milliseconds late. */
struct event_base *event_loop_new(void);

/* Its timers have sub-millisecond precision, at the cost of a system call per iteration. */
struct event_base *event_loop_new_precise(void);

void event_loop_schedule_timer(struct event *timer, int64_t delay_us);

/* Runs the loop until `is_busy` returns false. Returns false if `timeout_us` expires first. */
bool event_loop_run_until_idle(struct event_base *base, bool (*is_busy)(void *context),
                               void *context, int64_t timeout_us);
