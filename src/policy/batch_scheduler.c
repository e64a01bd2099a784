#include "walpost/policy/batch_scheduler.h"

#include "walpost/policy/suspension.h"
#include "walpost/util/memory.h"

#include <sys/param.h>

/* An open batch delays the confirmed LSN, and so adds to the duplicates after a crash. */
static constexpr int64_t DELAY_PER_PARTITION_US = 1000;
static constexpr int64_t MAX_DELAY_US = 1'000'000;

/* A timer that fires this long after its start shows that the process was suspended. */
static constexpr int64_t SUSPENSION_THRESHOLD_US = 1'000'000;

/* Without --max-buffer, the buffer has capacity for one batch for each partition. */
static constexpr size_t BUFFER_BYTES_PER_PARTITION = 64 << 10;
static constexpr size_t MIN_BUFFER_BYTES = 16 << 20;
static constexpr size_t MAX_BUFFER_BYTES = 64 << 20;

/* The buffer limit divided by this may always be in flight. */
static constexpr size_t IN_FLIGHT_DIVISOR = 16;

enum flush_timer_state {
    FLUSH_TIMER_STOPPED,
    FLUSH_TIMER_RUNNING,
    FLUSH_TIMER_RESTARTED, /* after a suspension */
};

struct batch_scheduler {
    struct partition_queues *queues;
    size_t max_buffer_bytes;
    enum batch_mode mode;
    int64_t backlog_start_us;
    int64_t cutoff_us; /* batches that were started by then are due */
    enum flush_timer_state timer_state;
    int64_t timer_start_us;
};

struct batch_scheduler *batch_scheduler_new(struct partition_queues *queues,
                                            size_t max_buffer_bytes)
{
    struct batch_scheduler *scheduler = memory_new(1, sizeof(*scheduler));
    scheduler->queues = queues;
    scheduler->max_buffer_bytes = max_buffer_bytes;
    return scheduler;
}

void batch_scheduler_free(struct batch_scheduler *scheduler)
{
    free(scheduler);
}

size_t batch_scheduler_get_buffer_limit_bytes(const struct batch_scheduler *scheduler)
{
    if (scheduler->max_buffer_bytes)
        return scheduler->max_buffer_bytes;
    size_t limit_bytes =
        partition_queues_get_partition_count(scheduler->queues) * BUFFER_BYTES_PER_PARTITION;
    return MIN(MAX(limit_bytes, MIN_BUFFER_BYTES), MAX_BUFFER_BYTES);
}

int64_t batch_scheduler_get_max_delay_us(const struct batch_scheduler *scheduler)
{
    int64_t delay_us =
        (int64_t)partition_queues_get_partition_count(scheduler->queues) * DELAY_PER_PARTITION_US;
    return MIN(delay_us, MAX_DELAY_US);
}

enum batch_mode batch_scheduler_get_mode(const struct batch_scheduler *scheduler)
{
    return scheduler->mode;
}

void batch_scheduler_expire_batches(struct batch_scheduler *scheduler, int64_t now_us)
{
    if (partition_queues_has_open_batch(scheduler->queues))
        scheduler->cutoff_us = now_us;
}

void batch_scheduler_set_mode(struct batch_scheduler *scheduler, enum batch_mode mode,
                              int64_t now_us)
{
    if (scheduler->mode == BATCH_MODE_DRAINING)
        mode = BATCH_MODE_DRAINING;
    if (mode != BATCH_MODE_BACKLOG)
        batch_scheduler_expire_batches(scheduler, now_us);
    else if (scheduler->mode != BATCH_MODE_BACKLOG)
        scheduler->backlog_start_us = now_us;
    scheduler->mode = mode;
    partition_queues_set_batching(scheduler->queues, mode == BATCH_MODE_BACKLOG);
}

static void set_timer_state(struct batch_scheduler *scheduler, enum flush_timer_state state,
                            int64_t now_us)
{
    scheduler->timer_state = state;
    scheduler->timer_start_us = now_us;
}

bool batch_scheduler_send_due_batches(struct batch_scheduler *scheduler, size_t other_bytes,
                                      int64_t now_us)
{
    struct partition_queues *queues = scheduler->queues;
    if (!partition_queues_has_open_batch(queues))
        return false;
    size_t limit_bytes = batch_scheduler_get_buffer_limit_bytes(scheduler);
    size_t in_flight_quota_bytes = limit_bytes / IN_FLIGHT_DIVISOR;

    /* Many batches then go at once, or the producer's thread would wake for each. */
    bool is_nearly_full = other_bytes + partition_queues_get_memory_bytes(queues) >
                          limit_bytes - 2 * in_flight_quota_bytes;
    int64_t cutoff_us;
    do {
        /* A record takes more memory in the producer, so a full buffer sends only the quota. */
        bool is_within_quota =
            partition_queues_get_in_flight_bytes(queues) <= in_flight_quota_bytes;
        if (!is_within_quota &&
            other_bytes + partition_queues_get_memory_bytes(queues) >= limit_bytes)
            break;
        cutoff_us = is_within_quota && is_nearly_full ? INT64_MAX : scheduler->cutoff_us;
    } while (partition_queues_send_oldest_batch(queues, cutoff_us));

    if (scheduler->timer_state != FLUSH_TIMER_STOPPED)
        return false;
    set_timer_state(scheduler, FLUSH_TIMER_RUNNING, now_us);
    return true;
}

bool batch_scheduler_handle_timer(struct batch_scheduler *scheduler, int64_t now_us)
{
    /* After a suspension, the source must first detect whether another relay has taken over. */
    if (scheduler->timer_state == FLUSH_TIMER_RUNNING &&
        suspension_has_occurred(scheduler->timer_start_us, now_us, SUSPENSION_THRESHOLD_US)) {
        set_timer_state(scheduler, FLUSH_TIMER_RESTARTED, now_us);
        return true;
    }
    set_timer_state(scheduler, FLUSH_TIMER_STOPPED, now_us);
    /* The second bound keeps the delay of a short burst proportional to its duration. */
    int64_t delay_us = MIN(batch_scheduler_get_max_delay_us(scheduler),
                           (now_us - scheduler->backlog_start_us) / 2);
    scheduler->cutoff_us = MAX(scheduler->cutoff_us, now_us - delay_us);
    return false;
}
