/*
 * Decides the buffer limit, and when the partition queues send their open batches.
 *
 * librdkafka sends one request for each partition, and a request costs as much as a hundred
 * records. So records are batched while the source has a backlog, when latency does not matter.
 * Unless the buffer is full, no batch waits for an acknowledgement, so an unavailable partition
 * delays no other.
 */
#pragma once

#include "walpost/policy/partition_queues.h"

/* The delay of the flush timer, which the caller runs. */
static constexpr int64_t BATCH_FLUSH_INTERVAL_US = 10'000;

enum batch_mode {
    BATCH_MODE_LIVE,     /* the source has no backlog: records are sent at once */
    BATCH_MODE_BACKLOG,  /* records are batched */
    BATCH_MODE_DRAINING, /* as BATCH_MODE_LIVE, but final */
};

struct batch_scheduler;

/* With a `max_buffer_bytes` of 0, the limit depends on the partition count. */
struct batch_scheduler *batch_scheduler_new(struct partition_queues *queues,
                                            size_t max_buffer_bytes);
void batch_scheduler_free(struct batch_scheduler *scheduler);

size_t batch_scheduler_get_buffer_limit_bytes(const struct batch_scheduler *scheduler);

/* The longest time for which a batch stays open. */
int64_t batch_scheduler_get_max_delay_us(const struct batch_scheduler *scheduler);

enum batch_mode batch_scheduler_get_mode(const struct batch_scheduler *scheduler);

/* Any mode but BATCH_MODE_BACKLOG makes every open batch due. */
void batch_scheduler_set_mode(struct batch_scheduler *scheduler, enum batch_mode mode,
                              int64_t now_us);

/* Makes every open batch due. */
void batch_scheduler_expire_batches(struct batch_scheduler *scheduler, int64_t now_us);

/*
 * Sends the due batches that the buffer limit allows. `other_bytes` is the part of the buffer that
 * is outside the partition queues. Returns true if the caller must start the flush timer.
 */
[[nodiscard]] bool batch_scheduler_send_due_batches(struct batch_scheduler *scheduler,
                                                    size_t other_bytes, int64_t now_us);

/* Makes old batches due. Returns true if it did not, and the caller must restart the timer. */
[[nodiscard]] bool batch_scheduler_handle_timer(struct batch_scheduler *scheduler, int64_t now_us);
