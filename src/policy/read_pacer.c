#include "walpost/policy/read_pacer.h"

static constexpr int64_t LAG_THRESHOLD_US = 50'000; /* more than a commit takes to flush */
static constexpr int64_t SAMPLE_INTERVAL_US = 10'000;
static constexpr int MIN_BYTES_PER_MS = 2000;
static constexpr int64_t MIN_READ_DELAY_US = 1000;
static constexpr int64_t INITIAL_READ_DELAY_US = 8000;
static constexpr int64_t MAX_READ_DELAY_US = 40'000;

void read_pacer_record_message(struct read_pacer *pacer, size_t bytes, int64_t send_time_us,
                               int64_t commit_time_us)
{
    int64_t send_gap_us = send_time_us - pacer->last_send_time_us;
    if (send_gap_us > pacer->max_send_gap_us)
        pacer->max_send_gap_us = send_gap_us;
    pacer->last_send_time_us = send_time_us;
    pacer->commit_time_us = commit_time_us;
    pacer->sample_bytes += bytes;
}

bool read_pacer_is_behind(const struct read_pacer *pacer)
{
    return pacer->last_send_time_us - pacer->commit_time_us > LAG_THRESHOLD_US;
}

static int64_t compute_read_delay_us(const struct read_pacer *pacer)
{
    if (!pacer->is_pacing)
        return pacer->read_delay_us ? pacer->read_delay_us : INITIAL_READ_DELAY_US;
    bool was_sender_blocked = pacer->max_send_gap_us > MIN_READ_DELAY_US + pacer->read_delay_us / 4;
    int64_t delay_us =
        was_sender_blocked ? pacer->read_delay_us * 3 / 4 : pacer->read_delay_us * 9 / 8;
    if (delay_us < MIN_READ_DELAY_US)
        return MIN_READ_DELAY_US;
    return delay_us < MAX_READ_DELAY_US ? delay_us : MAX_READ_DELAY_US;
}

int64_t read_pacer_next_delay_us(struct read_pacer *pacer, int64_t now_us)
{
    int64_t elapsed_us = now_us - pacer->sample_start_us;
    if (!pacer->is_pacing && elapsed_us < SAMPLE_INTERVAL_US)
        return 0;
    bool is_busy = (int64_t)pacer->sample_bytes >= elapsed_us / 1000 * MIN_BYTES_PER_MS;
    bool should_pace = is_busy && read_pacer_is_behind(pacer);
    if (should_pace)
        pacer->read_delay_us = compute_read_delay_us(pacer);
    pacer->is_pacing = should_pace;
    pacer->sample_start_us = now_us;
    pacer->sample_bytes = 0;
    pacer->max_send_gap_us = 0;
    return should_pace ? pacer->read_delay_us : 0;
}
