/* One virtual event loop for all processes: timers, wakeups and workers, in simulated time. */
#pragma once

#include "walpost/relay/delivery/environment.h"

/* A process's part of the loop. All zeros is a running process. */
struct loop {
    int64_t suspended_until_us;
    struct worker *worker;
    struct wakeup *wakeup;
};

struct timer {
    struct loop *loop; /* nullptr for a timer outside the relay processes */
    struct callback callback;
    int64_t deadline_us;
    bool is_running;
    struct timer *prev, *next;
};

/* The timer, wakeup and worker operations, for a delivery whose `loop` is a `struct loop`. */
void event_loop_fill_environment(struct delivery_environment *environment);

void event_loop_init_timer(struct timer *timer, struct loop *loop, void (*function)(void *context),
                           void *context);
void event_loop_start_timer(struct timer *timer, int64_t delay_us);
void event_loop_stop_timer(struct timer *timer);

/* Calls `function` once, outside the relay processes. */
void event_loop_call_later(int64_t delay_us, void (*function)(void *context), void *context);

/* Advances the time to the earliest deadline, and runs that timer. */
void event_loop_run_next_timer(void);

/* Forgets every running timer, at the end of a run. */
void event_loop_reset(void);

/* Nothing of the process runs for `duration_us`, as after SIGSTOP. */
void event_loop_suspend(struct loop *loop, int64_t duration_us);

/* What a write to the process's wakeup file descriptor does. */
void event_loop_signal_wakeup(struct loop *loop);

/* For a blocking call: discards the running job's result, and runs it again after `delay_us`. */
void event_loop_repeat_job(struct loop *loop, int64_t delay_us);

/* For a blocking call: the running job finishes `delay_us` later than it would. */
void event_loop_prolong_job(struct loop *loop, int64_t delay_us);

/* Runs and finishes all jobs of an exiting process at once. */
void event_loop_complete_jobs(struct loop *loop);
