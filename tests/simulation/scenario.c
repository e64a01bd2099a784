#include "scenario.h"

#include "support.h"

#include <stdio.h>
#include <sys/param.h>

static constexpr size_t MAX_PAYLOAD_BYTES = 40'000;
static constexpr size_t PLAIN_KEY_COUNT = KEY_COUNT - MAX_PARTITION_COUNT;

/* Percentages of the events. Most are 0 in any one run, so that each also occurs in isolation. */
struct event_mix {
    unsigned large, keyless, explicit_partition, malformed, invalid;
    bool is_bulk; /* payloads are large enough to fill whole batches */
};

static struct scenario current;
const struct scenario *const scenario = &current;

static unsigned draw_occasional_percent(unsigned enabled_percent, int64_t max_percent)
{
    return draw_chance(enabled_percent) ? (unsigned)draw_between(1, max_percent) : 0;
}

/* Each event's payload starts at another offset of one pattern. */
static const char *get_payload_pattern(void)
{
    static char pattern[MAX_PAYLOAD_BYTES + MAX_EVENT_COUNT + 1];
    if (!pattern[0])
        for (size_t i = 0; i < sizeof(pattern); i++)
            pattern[i] = (char)('a' + (i * i + i / 7) % 26);
    return pattern;
}

static void generate_flags(bool is_bulk)
{
    current.is_exactly_once = draw_chance(50);
    current.has_dead_letter_topic = draw_chance(65);
    current.missing_topic_timeout_ms =
        current.has_dead_letter_topic && draw_chance(30) ? draw_between(100, 5000) : 0;
    current.has_cleanup = draw_chance(40);
    current.has_metrics = draw_chance(20);
    current.is_compressed = draw_chance(15);
    current.relay_count = draw_chance(35) ? 2 : 1;
    current.max_buffer_bytes =
        is_bulk || draw_chance(25) ? 0 : (size_t)draw_log_uniform(1000, 60'000);
    current.max_batch_bytes =
        is_bulk || draw_chance(50) ? 1'000'000 : (size_t)draw_between(600, 3000);
    current.max_event_bytes = !is_bulk && draw_chance(20) ? 2000 : 1'000'000;
    current.max_record_bytes = !is_bulk && draw_chance(20) ? 3500 : 1'000'000;
    current.transaction_timeout_us = draw_chance(50) ? 60 * SECONDS : draw_between(2, 10) * SECONDS;
    current.max_network_latency_us = draw_log_uniform(100, 20 * MS);
    current.max_confirm_delay_us = draw_chance(30) ? 3 * SECONDS : 60 * MS;
    current.row_read_us = draw_chance(10) ? draw_log_uniform(MS, 100 * MS) : draw_between(1, 50);
}

static void generate_topics(bool is_bulk)
{
    static const char *const names[TOPIC_COUNT] = {"a", "b", "c", "dead-letters", "checkpoints"};
    for (size_t i = 0; i < TOPIC_COUNT; i++) {
        struct topic_spec *topic = &current.topics[i];
        *topic = (struct topic_spec){.name = names[i],
                                     .initial_partition_count = 1,
                                     .growth_us = NEVER_US,
                                     .max_message_bytes = 1'000'000,
                                     .is_describable = !draw_chance(20)};
        if (!is_bulk && i != CHECKPOINT_TOPIC && draw_chance(50))
            topic->max_message_bytes = (size_t)draw_between(1000, 3400);
        if (i == DEAD_LETTER_TOPIC) /* a dead letter must be within the client's limit too */
            topic->max_message_bytes = MIN(topic->max_message_bytes, current.max_record_bytes);
        if (i >= EVENT_TOPIC_COUNT)
            continue;
        topic->initial_partition_count = (int32_t)draw_between(1, MAX_PARTITION_COUNT - 1);
        topic->is_compacted = draw_chance(25);
        if (draw_chance(8))
            topic->creation_us = get_time_us() + draw_log_uniform(50 * MS, 12 * SECONDS);
        if (draw_chance(6))
            topic->growth_us = get_time_us() + draw_log_uniform(MS, 3 * SECONDS);
    }
}

static void generate_key(struct event_spec *event, const struct event_mix *mix, int64_t commit_us)
{
    static const char *const keys[KEY_COUNT] = {"k0", "k1", "k2", "k3", "p0", "p1", "p2", "p3"};
    static const char *const numbers[MAX_PARTITION_COUNT] = {"0", "1", "2", "3"};
    event->key_index = draw_index(PLAIN_KEY_COUNT);
    if (draw_chance(mix->explicit_partition)) {
        size_t partition =
            draw_index((size_t)scenario_get_partition_count(event->topic_index, commit_us));
        event->key_index = PLAIN_KEY_COUNT + partition;
        event->is_bad = draw_chance(10);
        event->partition = bytes_from_string(event->is_bad ? "9" : numbers[partition]);
    }
    if (!draw_chance(mix->keyless))
        event->key = bytes_from_string(keys[event->key_index]);
}

static void generate_event(const struct event_mix *mix, size_t topic_count)
{
    size_t index = current.event_count++;
    struct transaction_spec *transaction = &current.transactions[current.transaction_count];
    struct event_spec *event = &current.events[index];
    *event = (struct event_spec){
        .position = {.lsn = transaction->commit_lsn, .ordinal = ++transaction->event_count},
        .transaction_index = current.transaction_count,
        .topic_index = draw_index(topic_count)};
    snprintf(event->id, sizeof(event->id), "%hu", (unsigned short)index);
    event->is_malformed = draw_chance(mix->malformed);
    event->is_invalid = draw_chance(mix->invalid);
    event->is_stored = !draw_chance(10);
    generate_key(event, mix, transaction->commit_us);

    int64_t payload_bytes = mix->is_bulk              ? draw_between(10'000, MAX_PAYLOAD_BYTES)
                            : draw_chance(mix->large) ? draw_between(500, 4000)
                                                      : draw_between(1, 200);
    event->payload =
        (struct bytes){.data = get_payload_pattern() + index, .size = (size_t)payload_bytes};
    event->record_bytes = event->key.size + event->payload.size + strlen("id") + strlen(event->id);

    const struct topic_spec *topic = &current.topics[event->topic_index];
    size_t row_bytes = strlen(event->id) + strlen(topic->name) + event->key.size +
                       event->payload.size + event->partition.size;
    event->is_bad |=
        event->is_malformed || event->is_invalid || row_bytes > current.max_event_bytes ||
        (topic->is_compacted && !event->key.data) ||
        event->record_bytes > current.max_record_bytes ||
        scenario_get_batch_wire_bytes(event->record_bytes, 1) > topic->max_message_bytes;
}

static void generate_transaction(const struct event_mix *mix, size_t topic_count, lsn_t commit_lsn,
                                 int64_t commit_us, size_t event_count)
{
    current.transactions[current.transaction_count] =
        (struct transaction_spec){.commit_lsn = commit_lsn,
                                  .end_lsn = commit_lsn + 16,
                                  .commit_us = commit_us,
                                  .first_event_index = current.event_count};
    for (size_t i = 0; i < event_count; i++)
        generate_event(mix, topic_count);
    current.transaction_count++;
}

static void generate_wal(bool is_bulk)
{
    struct event_mix mix = {.is_bulk = is_bulk};
    mix.large = draw_occasional_percent(35, 15);
    mix.keyless = draw_occasional_percent(30, 15);
    mix.explicit_partition = draw_occasional_percent(20, 30);
    mix.malformed = draw_occasional_percent(20, 8);
    mix.invalid = draw_occasional_percent(20, 8);
    size_t topic_count = is_bulk ? 1 : 1 + draw_index(EVENT_TOPIC_COUNT);
    size_t event_count = (size_t)draw_log_uniform(8, is_bulk ? 40 : MAX_EVENT_COUNT);
    int64_t max_transaction_size = draw_log_uniform(1, 40);
    int64_t max_interval_us = draw_log_uniform(100, 500 * MS);
    bool has_idle_period = draw_chance(3);

    lsn_t lsn = FIRST_LSN;
    int64_t time_us = get_time_us() + (draw_chance(50) ? 0 : 200 * MS);
    current.idle_end_us = NEVER_US;
    while (current.event_count < event_count) {
        /* A commit record may start exactly where the previous one ends. */
        lsn += draw_chance(50) ? 0 : (lsn_t)draw_between(1, 500);
        time_us +=
            draw_chance(3) ? draw_log_uniform(MS, 4 * SECONDS) : draw_between(1, max_interval_us);
        if (has_idle_period && current.event_count >= event_count / 2) {
            current.idle_end_us = time_us += 120 * SECONDS;
            has_idle_period = false;
        }
        size_t size = (size_t)draw_between(1, max_transaction_size);
        generate_transaction(&mix, topic_count, lsn, time_us,
                             MIN(size, event_count - current.event_count));
        lsn = current.transactions[current.transaction_count - 1].end_lsn;
    }
    current.faults_end_us = time_us + draw_log_uniform(10 * MS, 2 * SECONDS);
    current.failover_index = draw_chance(10) ? 1 + draw_index(current.transaction_count) : SIZE_MAX;
    if (current.failover_index == current.transaction_count)
        current.failover_index = SIZE_MAX;

    generate_transaction(&(struct event_mix){}, 1, lsn, time_us, 1);
    current.transaction_count--;
    current.event_count--;
}

void scenario_generate(void)
{
    current.event_count = current.transaction_count = 0;
    bool is_bulk = draw_chance(2);
    generate_flags(is_bulk);
    generate_topics(is_bulk);
    generate_wal(is_bulk);
    for (size_t i = 0; i < REQUEST_FAULT_COUNT; i++)
        current.fault_percents[i] = draw_occasional_percent(30, i == FAULT_FATAL_ERROR ? 8 : 25);
    TRACE("scenario: %s, %zu relays, %zu events in %zu transactions, dead letters %d, cleanup %d, "
          "--max-buffer %zu, transaction timeout %" PRId64 " ms",
          current.is_exactly_once ? "exactly once" : "at least once", current.relay_count,
          current.event_count, current.transaction_count, current.has_dead_letter_topic,
          current.has_cleanup, current.max_buffer_bytes, current.transaction_timeout_us / MS);
}

bool scenario_draw_fault(enum request_fault fault)
{
    return get_time_us() < current.faults_end_us && draw_chance(current.fault_percents[fault]);
}

size_t scenario_get_batch_wire_bytes(size_t record_bytes, size_t record_count)
{
    return 61 + 14 * record_count + (current.is_compressed ? record_bytes / 2 : record_bytes);
}

int32_t scenario_get_partition_count(size_t topic_index, int64_t time_us)
{
    const struct topic_spec *topic = &current.topics[topic_index];
    return topic->initial_partition_count + (time_us >= topic->growth_us);
}
