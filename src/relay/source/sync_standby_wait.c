#include "walpost/relay/source/sync_standby_wait.h"

#include "walpost/observability/log.h"
#include "walpost/protocol/snapshot.h"
#include "walpost/system/backoff.h"
#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"

static constexpr int64_t SNAPSHOT_MAX_AGE_US = 60 * SECOND_US; /* far less than xids take to wrap */
static constexpr int64_t WARNING_DELAY_US = 5 * SECOND_US;

/* The interval grows slowly, since it adds to the latency of every event. */
static constexpr unsigned IMMEDIATE_POLL_COUNT = 4;
static constexpr unsigned POLLS_PER_DOUBLING = 4;
static constexpr int64_t MIN_POLL_INTERVAL_US = 100;
static constexpr int64_t MAX_POLL_INTERVAL_US = 100 * MILLISECOND_US;

static const char WAIT_REASON[] = "waiting for a synchronous standby to confirm a transaction";

struct sync_standby_wait {
    struct query_queue *query_queue;
    void (*on_resume)(void *context);
    void *context;
    struct snapshot snapshot; /* one usually covers every transaction in the socket's buffer */
    int64_t snapshot_time_us;
    struct event *poll_timer;
    unsigned poll_count;
    int64_t start_us;
    bool is_reported;
};

static void on_snapshot(void *context, const PGresult *result)
{
    struct sync_standby_wait *wait = context;
    snapshot_parse(&wait->snapshot, PQgetvalue(result, 0, 0));
    wait->snapshot_time_us = clock_get_monotonic_us();
    wait->on_resume(wait->context);
}

static void on_poll_timer(evutil_socket_t, short, void *context)
{
    struct sync_standby_wait *wait = context;
    query_queue_submit(wait->query_queue, "SELECT pg_catalog.pg_current_snapshot()", false,
                       on_snapshot, wait);
}

static int64_t get_poll_delay_us(unsigned poll_count)
{
    if (poll_count <= IMMEDIATE_POLL_COUNT)
        return 0;
    return backoff_compute(MIN_POLL_INTERVAL_US, MAX_POLL_INTERVAL_US,
                           (poll_count - IMMEDIATE_POLL_COUNT) / POLLS_PER_DOUBLING);
}

bool sync_standby_wait_poll_xid(struct sync_standby_wait *wait, uint32_t xid)
{
    int64_t now_us = clock_get_monotonic_us();
    if (now_us - wait->snapshot_time_us < SNAPSHOT_MAX_AGE_US &&
        snapshot_is_xid_visible(&wait->snapshot, xid)) {
        if (wait->is_reported)
            log_info("the transaction is replicated: resuming delivery");
        wait->poll_count = 0;
        wait->is_reported = false;
        return true;
    }
    if (wait->poll_count++ == 0)
        wait->start_us = now_us;
    if (now_us - wait->start_us > WARNING_DELAY_US && !wait->is_reported) {
        wait->is_reported = true;
        log_warning("%s, so that a failover cannot erase an event that Kafka has", WAIT_REASON);
    }
    event_loop_schedule_timer(wait->poll_timer, get_poll_delay_us(wait->poll_count));
    return false;
}

const char *sync_standby_wait_get_not_ready_reason(const struct sync_standby_wait *wait)
{
    return wait->is_reported ? WAIT_REASON : nullptr;
}

struct sync_standby_wait *sync_standby_wait_new(struct event_base *base,
                                                struct query_queue *query_queue,
                                                void (*on_resume)(void *context), void *context)
{
    struct sync_standby_wait *wait = memory_new(1, sizeof(*wait));
    *wait = (struct sync_standby_wait){
        .query_queue = query_queue, .on_resume = on_resume, .context = context};
    wait->poll_timer = evtimer_new(base, on_poll_timer, wait);
    return wait;
}

void sync_standby_wait_free(struct sync_standby_wait *wait)
{
    if (!wait)
        return;
    query_queue_cancel_callbacks(wait->query_queue, wait);
    snapshot_deinit(&wait->snapshot);
    event_free(wait->poll_timer);
    free(wait);
}
