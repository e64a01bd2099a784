/*
 * Decides when to delay reading the stream's socket.
 *
 * The walsender calls send() for each message. If each is read immediately, it also pays for a
 * packet and a wakeup, which cost about as much as the decoding. While the socket is backed up, the
 * sends coalesce. So reads are delayed while the walsender lags, and never otherwise. A delay that
 * blocks the walsender lowers the throughput, and shows as a gap in its send times.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* All zeros is the initial state. */
struct read_pacer {
    bool is_pacing;
    int64_t read_delay_us;

    int64_t commit_time_us; /* of the newest transaction */
    int64_t last_send_time_us;

    /* The current sample: since the last delay, or over the last few milliseconds. */
    int64_t sample_start_us;
    size_t sample_bytes;
    int64_t max_send_gap_us;
};

/* Both times are by the server's clock. */
void read_pacer_record_message(struct read_pacer *pacer, size_t bytes, int64_t send_time_us,
                               int64_t commit_time_us);

/* Whether the newest message left the server long after its commit. */
bool read_pacer_is_behind(const struct read_pacer *pacer);

/* Call it when the socket is empty. Returns the read delay, or 0 to read as soon as data arrives.
 */
int64_t read_pacer_next_delay_us(struct read_pacer *pacer, int64_t now_us);
