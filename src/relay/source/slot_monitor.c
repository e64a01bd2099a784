#include "walpost/relay/source/slot_monitor.h"

#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"

#include <sys/param.h>

static constexpr int64_t IDLE_POLL_INTERVAL_US = SECOND_US;
static constexpr int64_t TABLE_SIZE_INTERVAL_US = 10 * SECOND_US;

/* The catalog is validated less often as it grows, so that it takes at most 5% of a core. */
static constexpr int64_t MIN_INTERVAL_PER_DURATION = 20;

struct slot_monitor {
    struct query_queue *query_queue;
    struct slot_monitor_callbacks callbacks;
    struct event *timer;
    char *size_query;
    /* A standby server can switch timelines while the stream is open. */
    bool is_standby_server;
    uint32_t timeline;
    lsn_t timeline_verified_lsn; /* the server is known to be on `timeline` up to here */
    lsn_t validated_lsn;         /* an unchanged catalog was seen after every commit below it */
    bool is_validating;          /* the current poll includes the catalog */
    int64_t validation_us;       /* the server-side duration of the last such poll */
    int64_t validation_due_us;
    bool is_polling;
    struct slot_status slot_status;
    lsn_t confirmable_lsn;
    int64_t poll_start_us;
    int64_t interval_us;
    int64_t size_query_due_us;
};

static void schedule_poll(struct slot_monitor *monitor)
{
    int64_t delay_us = monitor->poll_start_us + monitor->interval_us - clock_get_monotonic_us();
    event_loop_schedule_timer(monitor->timer, delay_us > 0 ? delay_us : 0);
}

static void on_size_result(void *context, const PGresult *result)
{
    const struct slot_monitor *monitor = context;
    if (result && !PQgetisnull(result, 0, 0))
        monitor->callbacks.on_table_size(monitor->callbacks.context,
                                         pg_get_integer(result, 0, "bytes"));
}

static void finish_poll(struct slot_monitor *monitor)
{
    monitor->is_polling = false;
    schedule_poll(monitor);
    monitor->callbacks.on_slot_status(monitor->callbacks.context, &monitor->slot_status,
                                      monitor->is_validating &&
                                              monitor->slot_status.is_catalog_unchanged
                                          ? monitor->confirmable_lsn
                                          : 0);
}

static void on_identity_result(void *context, const PGresult *result)
{
    struct slot_monitor *monitor = context;
    monitor->slot_status.timeline = (uint32_t)pg_get_integer(result, 0, "timeline");
    if (monitor->slot_status.timeline == monitor->timeline)
        monitor->timeline_verified_lsn = monitor->slot_status.wal_end;
    finish_poll(monitor);
}

static void on_status_result(void *context, const PGresult *result)
{
    struct slot_monitor *monitor = context;
    lsn_t previous_wal_end = monitor->slot_status.wal_end;
    monitor->slot_status = slot_status_parse(result);
    if (monitor->is_validating) {
        if (monitor->slot_status.is_catalog_unchanged)
            monitor->validated_lsn = previous_wal_end;
        /* The minimum of two samples ignores a query that was slow because of the server's load. */
        int64_t cost_us = MIN(monitor->validation_us, monitor->slot_status.duration_us);
        monitor->validation_us = monitor->slot_status.duration_us;
        monitor->validation_due_us = monitor->poll_start_us + MIN_INTERVAL_PER_DURATION * cost_us;
    } else {
        monitor->slot_status.time_s = 0;
    }
    if (monitor->is_standby_server)
        query_queue_submit(monitor->query_queue, "IDENTIFY_SYSTEM", false, on_identity_result,
                           monitor);
    else
        finish_poll(monitor);
}

static void on_timer(evutil_socket_t, short, void *context)
{
    struct slot_monitor *monitor = context;
    monitor->is_polling = true;
    monitor->poll_start_us = clock_get_monotonic_us();
    monitor->interval_us = IDLE_POLL_INTERVAL_US;
    monitor->confirmable_lsn = monitor->callbacks.get_confirmable_lsn(monitor->callbacks.context);
    monitor->is_validating = monitor->poll_start_us >= monitor->validation_due_us;
    query_queue_submit(monitor->query_queue,
                       monitor->is_validating ? SLOT_STATUS_QUERY : SLOT_ONLY_STATUS_QUERY, false,
                       on_status_result, monitor);
    if (monitor->size_query && monitor->poll_start_us >= monitor->size_query_due_us) {
        monitor->size_query_due_us = monitor->poll_start_us + TABLE_SIZE_INTERVAL_US;
        query_queue_submit(monitor->query_queue, monitor->size_query, true, on_size_result,
                           monitor);
    }
}

struct slot_monitor *slot_monitor_new(struct event_base *base, const struct session *session,
                                      struct query_queue *query_queue,
                                      const struct slot_monitor_callbacks *callbacks)
{
    struct slot_monitor *monitor = memory_new(1, sizeof(*monitor));
    monitor->query_queue = query_queue;
    monitor->callbacks = *callbacks;
    monitor->is_standby_server = session->inspection.in_recovery;
    monitor->timeline = session->identity.timeline;
    monitor->timer = evtimer_new(base, on_timer, monitor);
    monitor->size_query =
        callbacks->on_table_size ? slot_status_build_size_query(&session->inspection) : nullptr;
    monitor->poll_start_us = clock_get_monotonic_us();
    monitor->interval_us = IDLE_POLL_INTERVAL_US;
    schedule_poll(monitor);
    return monitor;
}

void slot_monitor_free(struct slot_monitor *monitor)
{
    if (!monitor)
        return;
    query_queue_cancel_callbacks(monitor->query_queue, monitor);
    event_free(monitor->timer);
    free(monitor->size_query);
    free(monitor);
}

bool slot_monitor_is_on_timeline(const struct slot_monitor *monitor, lsn_t lsn)
{
    return !monitor->is_standby_server || lsn < monitor->timeline_verified_lsn;
}

bool slot_monitor_has_validated(const struct slot_monitor *monitor, lsn_t lsn)
{
    return lsn < monitor->validated_lsn;
}

void slot_monitor_request_validation(struct slot_monitor *monitor)
{
    monitor->validation_due_us = 0;
}

void slot_monitor_request_poll(struct slot_monitor *monitor, int64_t interval_us)
{
    if (interval_us >= monitor->interval_us)
        return;
    monitor->interval_us = interval_us;
    if (!monitor->is_polling)
        schedule_poll(monitor);
}
