#include "walpost/relay/delivery/system_environment.h"

#include "walpost/observability/log.h"
#include "walpost/relay/cleanup/cleanup_queue.h"
#include "walpost/system/backoff.h"
#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"
#include "walpost/system/worker.h"

#include <sys/eventfd.h>
#include <unistd.h>

struct timer {
    struct event *event;
    struct callback callback;
};

struct wakeup {
    struct event *event;
    struct callback callback;
    int fd;
};

static void run_callback(evutil_socket_t, short, void *argument)
{
    const struct callback *callback = argument;
    callback->function(callback->context);
}

static struct timer *create_timer(void *loop, struct callback callback)
{
    struct timer *timer = memory_new(1, sizeof(*timer));
    timer->callback = callback;
    timer->event = evtimer_new(loop, run_callback, &timer->callback);
    return timer;
}

static void start_timer(struct timer *timer, int64_t delay_us)
{
    event_loop_schedule_timer(timer->event, delay_us);
}

static void stop_timer(struct timer *timer)
{
    event_del(timer->event);
}

static void destroy_timer(struct timer *timer)
{
    event_free(timer->event);
    free(timer);
}

static void set_wakeup_enabled(struct wakeup *wakeup, bool is_enabled)
{
    if ((is_enabled ? event_add(wakeup->event, nullptr) : event_del(wakeup->event)) != 0)
        abort();
}

static struct wakeup *create_wakeup(void *loop, struct callback callback)
{
    struct wakeup *wakeup = memory_new(1, sizeof(*wakeup));
    wakeup->callback = callback;
    wakeup->fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (wakeup->fd < 0)
        abort();
    /* An edge-triggered eventfd never has to be read. */
    wakeup->event =
        event_new(loop, wakeup->fd, EV_READ | EV_PERSIST | EV_ET, run_callback, &wakeup->callback);
    set_wakeup_enabled(wakeup, true);
    return wakeup;
}

static int get_wakeup_fd(const struct wakeup *wakeup)
{
    return wakeup->fd;
}

static void trigger_wakeup(struct wakeup *wakeup)
{
    event_active(wakeup->event, EV_READ, 0);
}

static void destroy_wakeup(struct wakeup *wakeup)
{
    event_free(wakeup->event);
    close(wakeup->fd);
    free(wakeup);
}

static struct worker *create_worker(void *loop)
{
    return worker_new(loop);
}

static struct cleanup_queue *create_cleanup(void *loop, const struct config *config,
                                            struct callback on_progress)
{
    return cleanup_queue_new(loop, config, on_progress.function, on_progress.context);
}

struct delivery_environment system_environment_create(struct event_base *base)
{
    return (struct delivery_environment){
        .loop = base,
        .clock = {.get_monotonic_us = clock_get_monotonic_us,
                  .get_wall_us = clock_get_wall_us,
                  .get_backoff_us = backoff_get_delay_us},
        .timer = {.create = create_timer,
                  .start = start_timer,
                  .stop = stop_timer,
                  .destroy = destroy_timer},
        .wakeup = {.create = create_wakeup,
                   .get_fd = get_wakeup_fd,
                   .trigger = trigger_wakeup,
                   .set_enabled = set_wakeup_enabled,
                   .destroy = destroy_wakeup},
        .worker = {.create = create_worker,
                   .submit = worker_submit,
                   .is_busy = worker_is_busy,
                   .destroy = worker_free},
        .log = {.write = log_write, .write_error = log_diagnostic},
        .producer = {.get_partitioner = partitioner_get_function,
                     .create = producer_new,
                     .initialize = producer_initialize,
                     .set_wakeup_fd = producer_set_wakeup_fd,
                     .create_topic_handle = producer_create_topic_handle,
                     .fetch_partition_counts = metadata_fetch_partition_counts,
                     .fetch_topic_limits = producer_fetch_topic_limits,
                     .send_record = producer_send_record,
                     .poll_reports = producer_poll_reports,
                     .switch_transaction = producer_switch_transaction,
                     .commit_transaction = producer_commit_transaction,
                     .cancel = producer_cancel,
                     .destroy = producer_free},
        .cleanup = {.create = create_cleanup,
                    .add_row = cleanup_queue_add_row,
                    .allow_up_to = cleanup_queue_allow_up_to,
                    .rewind_to = cleanup_queue_rewind_to,
                    .get_completed_position = cleanup_queue_get_completed_position,
                    .get_memory_bytes = cleanup_queue_get_memory_bytes,
                    .get_not_ready_reason = cleanup_queue_get_not_ready_reason,
                    .is_busy = cleanup_queue_is_busy,
                    .destroy = cleanup_queue_free},
    };
}
