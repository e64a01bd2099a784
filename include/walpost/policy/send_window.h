/*
 * Limits a Kafka transaction's unacknowledged bytes to what Kafka has recently acknowledged in an
 * eighth of transaction.timeout.ms. So the transaction can be flushed before its timeout, even if
 * a quota or a slow link limits the rate. On a fast link the limit doubles with each round trip.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

static constexpr size_t SEND_WINDOW_MIN_BYTES = 128 * 1024;

struct send_window {
    size_t pending_bytes;
    size_t acknowledged_bytes[2]; /* in the current period and the previous one */
    int64_t period_end_us;
    int64_t period_us;
};

static inline struct send_window send_window_create(int64_t transaction_timeout_us)
{
    return (struct send_window){.period_us = transaction_timeout_us / 16};
}

static inline void send_window_add_record(struct send_window *window, size_t size_bytes)
{
    window->pending_bytes += size_bytes;
}

static inline void send_window_advance_period(struct send_window *window, int64_t now_us)
{
    if (now_us < window->period_end_us)
        return;
    bool is_adjacent = now_us < window->period_end_us + window->period_us;
    window->acknowledged_bytes[1] = is_adjacent ? window->acknowledged_bytes[0] : 0;
    window->acknowledged_bytes[0] = 0;
    window->period_end_us = (is_adjacent ? window->period_end_us : now_us) + window->period_us;
}

static inline void send_window_handle_ack(struct send_window *window, size_t size_bytes,
                                          int64_t now_us)
{
    send_window_advance_period(window, now_us);
    window->pending_bytes -= size_bytes;
    window->acknowledged_bytes[0] += size_bytes;
}

/* Whether another record may be sent. */
static inline bool send_window_has_capacity(struct send_window *window, int64_t now_us)
{
    send_window_advance_period(window, now_us);
    return window->pending_bytes <
           SEND_WINDOW_MIN_BYTES + window->acknowledged_bytes[0] + window->acknowledged_bytes[1];
}
