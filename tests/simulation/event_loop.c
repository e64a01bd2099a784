#include "event_loop.h"

#include "support.h"

#include <assert.h>
#include <utlist.h>

struct wakeup {
    struct timer timer;
    bool is_enabled;
    bool was_signalled_while_disabled;
};

struct model_job {
    void (*run)(void *argument);
    void (*finish)(void *argument);
    void *argument;
    struct model_job *prev, *next;
};

/* Running and finishing are separate steps, so that other events can come between them. */
struct worker {
    struct timer run_timer;
    struct timer finish_timer;
    struct model_job *queued_jobs;
    struct model_job *completed_jobs;
    bool is_job_complete; /* the first queued job has run, and its time is passing */
    int64_t repeat_delay_us;
    int64_t duration_us;
};

static struct timer *running_timers; /* by deadline, then in the order of their start */

void event_loop_init_timer(struct timer *timer, struct loop *loop, void (*function)(void *context),
                           void *context)
{
    *timer = (struct timer){.loop = loop, .callback = {.function = function, .context = context}};
}

void event_loop_stop_timer(struct timer *timer)
{
    if (timer->is_running)
        DL_DELETE(running_timers, timer);
    timer->is_running = false;
}

void event_loop_start_timer(struct timer *timer, int64_t delay_us)
{
    assert(delay_us >= 0);
    event_loop_stop_timer(timer);
    timer->is_running = true;
    timer->deadline_us = get_time_us() + delay_us;
    struct timer *successor = running_timers;
    while (successor && successor->deadline_us <= timer->deadline_us)
        successor = successor->next;
    DL_PREPEND_ELEM(running_timers, successor, timer);
}

void event_loop_call_later(int64_t delay_us, void (*function)(void *context), void *context)
{
    struct timer *timer = allocate_for_run(sizeof(*timer));
    event_loop_init_timer(timer, nullptr, function, context);
    event_loop_start_timer(timer, delay_us);
}

void event_loop_run_next_timer(void)
{
    struct timer *timer = running_timers;
    assert(timer);
    advance_time_to(timer->deadline_us);
    event_loop_stop_timer(timer);
    int64_t suspension_us = timer->loop ? timer->loop->suspended_until_us - get_time_us() : 0;
    if (suspension_us > 0)
        event_loop_start_timer(timer, suspension_us + draw_between(0, 50));
    else
        timer->callback.function(timer->callback.context);
}

void event_loop_reset(void)
{
    running_timers = nullptr;
}

void event_loop_suspend(struct loop *loop, int64_t duration_us)
{
    loop->suspended_until_us = get_time_us() + duration_us;
}

/* Real timers are late by a varying amount, which reorders events that are close in time. */
static void start_timer_with_jitter(struct timer *timer, int64_t delay_us)
{
    event_loop_start_timer(timer, delay_us + draw_between(0, 200));
}

static void start_timer_if_stopped(struct timer *timer)
{
    if (!timer->is_running)
        start_timer_with_jitter(timer, 0);
}

static struct timer *create_timer(void *loop, struct callback callback)
{
    struct timer *timer = memory_new(1, sizeof(*timer));
    event_loop_init_timer(timer, loop, callback.function, callback.context);
    return timer;
}

static void destroy_timer(struct timer *timer)
{
    event_loop_stop_timer(timer);
    free(timer);
}

static struct wakeup *create_wakeup(void *argument, struct callback callback)
{
    struct loop *loop = argument;
    loop->wakeup = memory_new(1, sizeof(*loop->wakeup));
    loop->wakeup->is_enabled = true;
    event_loop_init_timer(&loop->wakeup->timer, loop, callback.function, callback.context);
    return loop->wakeup;
}

static int get_wakeup_fd(const struct wakeup *)
{
    return -1; /* the producer model calls event_loop_signal_wakeup() */
}

static void trigger_wakeup(struct wakeup *wakeup)
{
    start_timer_if_stopped(&wakeup->timer);
}

static void set_wakeup_enabled(struct wakeup *wakeup, bool is_enabled)
{
    assert(is_enabled != wakeup->is_enabled);
    wakeup->is_enabled = is_enabled;
    if (!is_enabled) {
        wakeup->was_signalled_while_disabled = wakeup->timer.is_running;
        event_loop_stop_timer(&wakeup->timer);
    } else if (wakeup->was_signalled_while_disabled) {
        trigger_wakeup(wakeup);
    }
}

static void destroy_wakeup(struct wakeup *wakeup)
{
    event_loop_stop_timer(&wakeup->timer);
    free(wakeup);
}

void event_loop_signal_wakeup(struct loop *loop)
{
    if (loop->wakeup->is_enabled)
        trigger_wakeup(loop->wakeup);
    else
        loop->wakeup->was_signalled_while_disabled = true;
}

static void complete_first_job(struct worker *worker)
{
    struct model_job *job = worker->queued_jobs;
    DL_DELETE(worker->queued_jobs, job);
    DL_APPEND(worker->completed_jobs, job);
    worker->is_job_complete = false;
}

static void run_first_job(void *context)
{
    struct worker *worker = context;
    if (worker->is_job_complete) {
        complete_first_job(worker);
        start_timer_if_stopped(&worker->finish_timer);
        if (worker->queued_jobs)
            start_timer_with_jitter(&worker->run_timer, 0);
        return;
    }
    worker->repeat_delay_us = worker->duration_us = 0;
    worker->queued_jobs->run(worker->queued_jobs->argument);
    worker->is_job_complete = worker->repeat_delay_us == 0;
    start_timer_with_jitter(&worker->run_timer, worker->is_job_complete ? worker->duration_us
                                                                        : worker->repeat_delay_us);
}

static void finish_completed_jobs(void *context)
{
    struct worker *worker = context;
    for (struct model_job *job; (job = worker->completed_jobs);) {
        DL_DELETE(worker->completed_jobs, job);
        job->finish(job->argument);
        free(job);
    }
}

static struct worker *create_worker(void *argument)
{
    struct loop *loop = argument;
    struct worker *worker = loop->worker = memory_new(1, sizeof(*worker));
    event_loop_init_timer(&worker->run_timer, loop, run_first_job, worker);
    event_loop_init_timer(&worker->finish_timer, loop, finish_completed_jobs, worker);
    return worker;
}

static void submit_job(struct worker *worker, void (*run)(void *argument),
                       void (*finish)(void *argument), void *argument)
{
    struct model_job *job = memory_new(1, sizeof(*job));
    *job = (struct model_job){.run = run, .finish = finish, .argument = argument};
    DL_APPEND(worker->queued_jobs, job);
    start_timer_if_stopped(&worker->run_timer);
}

static bool is_worker_busy(const struct worker *worker)
{
    return worker->queued_jobs || worker->completed_jobs;
}

static void destroy_worker(struct worker *worker)
{
    assert(!is_worker_busy(worker));
    event_loop_stop_timer(&worker->run_timer);
    event_loop_stop_timer(&worker->finish_timer);
    free(worker);
}

void event_loop_repeat_job(struct loop *loop, int64_t delay_us)
{
    assert(delay_us > 0);
    loop->worker->repeat_delay_us = delay_us;
}

void event_loop_prolong_job(struct loop *loop, int64_t delay_us)
{
    loop->worker->duration_us += delay_us;
}

void event_loop_complete_jobs(struct loop *loop)
{
    struct worker *worker = loop->worker;
    while (is_worker_busy(worker)) {
        finish_completed_jobs(worker);
        if (worker->queued_jobs)
            run_first_job(worker);
    }
}

void event_loop_fill_environment(struct delivery_environment *environment)
{
    environment->timer = (struct timer_operations){.create = create_timer,
                                                   .start = start_timer_with_jitter,
                                                   .stop = event_loop_stop_timer,
                                                   .destroy = destroy_timer};
    environment->wakeup = (struct wakeup_operations){.create = create_wakeup,
                                                     .get_fd = get_wakeup_fd,
                                                     .trigger = trigger_wakeup,
                                                     .set_enabled = set_wakeup_enabled,
                                                     .destroy = destroy_wakeup};
    environment->worker = (struct worker_operations){.create = create_worker,
                                                     .submit = submit_job,
                                                     .is_busy = is_worker_busy,
                                                     .destroy = destroy_worker};
}
