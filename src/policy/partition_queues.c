#include "walpost/policy/partition_queues.h"

#include "walpost/policy/record_queue.h"
#include "walpost/util/memory.h"
#include "walpost/util/string.h"

#include <assert.h>
#include <uthash.h>
#include <utlist.h>

/* Brokers expire the state of an idle producer, so an idle partition needs a first ack again. */
static constexpr int64_t PRODUCER_STATE_LIFETIME_US = 60'000'000;

/* Records with no key go to one partition for this many bytes, so that they form batches. */
static constexpr uint64_t STICKY_PARTITION_BYTES = 16384;

/* A larger batch saves little more, and no longer fits in the CPU cache. */
static constexpr size_t MAX_BATCH_BYTES = 128 * 1024;

/* A value of this size justifies a request of its own, which avoids copying it. */
static constexpr size_t LARGE_VALUE_BYTES = MAX_BATCH_BYTES / 4;

/* What librdkafka and malloc need for a record beyond its key, value and headers. */
static constexpr size_t RECORD_OVERHEAD_BYTES = 400;

enum partition_state {
    PARTITION_EMPTY,
    PARTITION_BATCHING,           /* its queue is an open batch */
    PARTITION_AWAITING_FIRST_ACK, /* its queue is blocked by one record, or one limited batch */
};

struct partition_queue {
    struct topic_entry *entry;
    enum partition_state state;
    struct record_queue records;
    int64_t producer_state_expiry_us;
    int64_t last_offset;
    uint64_t last_sent_sequence_number;

    /* For PARTITION_BATCHING. */
    int64_t batch_start_us;
    struct partition_queue *prev, *next;
};

struct topic_entry {
    struct topic topic; /* must be first: see get_topic_entry() */
    bool is_metadata_requested;
    struct record_queue awaiting_metadata;
    struct partition_queue *partitions;
    uint64_t keyless_bytes;
    UT_hash_handle hh;
};

struct partition_queues {
    struct partition_queues_output output;
    struct topic_entry *topics;
    bool is_batching_enabled;
    struct partition_queue *open_batches; /* oldest first */
    size_t partition_count;
    size_t queued_bytes;
    size_t in_flight_bytes;
    size_t blocked_record_count; /* they wait for metadata or a first ack, then all go at once */
};

struct drain_context {
    struct partition_queues *queues;
    struct topic *topic;
    int32_t partition;
    int64_t now_us;
};

static struct topic_entry *get_topic_entry(struct topic *topic)
{
    return (struct topic_entry *)topic;
}

static void enqueue_record(struct partition_queues *queues, struct record_queue *queue,
                           const struct record *record, uint64_t sequence_number)
{
    queues->queued_bytes -= queue->memory_bytes;
    record_queue_add(queue, record, sequence_number);
    queues->queued_bytes += queue->memory_bytes;
}

static void send_record(struct partition_queues *queues, struct topic *topic, int32_t partition,
                        const struct record *record, uint64_t sequence_number)
{
    get_topic_entry(topic)->partitions[partition].last_sent_sequence_number = sequence_number;
    queues->in_flight_bytes += record_get_size(record) + RECORD_OVERHEAD_BYTES;
    queues->output.send_record(queues->output.context, topic, partition, record, sequence_number);
}

static void send_queued_record(void *context, const struct record *record, uint64_t sequence_number)
{
    const struct drain_context *drain = context;
    send_record(drain->queues, drain->topic, drain->partition, record, sequence_number);
}

static void add_queued_record(void *context, const struct record *record, uint64_t sequence_number)
{
    const struct drain_context *drain = context;
    partition_queues_add_record(drain->queues, drain->topic, record, sequence_number,
                                drain->now_us);
}

/* The only function that changes a partition's state. Leaving a state sends the queued records. */
static void set_partition_state(struct partition_queues *queues, struct partition_queue *queue,
                                enum partition_state state)
{
    if (queue->state == state)
        return;
    if (queue->state == PARTITION_BATCHING)
        DL_DELETE(queues->open_batches, queue);
    else
        queues->blocked_record_count -= queue->records.record_count;
    struct drain_context drain = {.queues = queues,
                                  .topic = &queue->entry->topic,
                                  .partition = (int32_t)(queue - queue->entry->partitions)};
    queues->queued_bytes -= queue->records.memory_bytes;
    record_queue_drain(&queue->records, send_queued_record, &drain);

    queue->state = state;
    if (state == PARTITION_BATCHING)
        DL_APPEND(queues->open_batches, queue);
}

struct partition_queues *partition_queues_new(const struct partition_queues_output *output)
{
    struct partition_queues *queues = memory_new(1, sizeof(*queues));
    queues->output = *output;
    return queues;
}

void partition_queues_reset(struct partition_queues *queues)
{
    for (struct topic_entry *entry = queues->topics; entry; entry = entry->hh.next) {
        record_queue_drain(&entry->awaiting_metadata, nullptr, nullptr);
        for (int32_t i = 0; i < entry->topic.partition_count; i++)
            record_queue_drain(&entry->partitions[i].records, nullptr, nullptr);
        free(entry->partitions);
        entry->partitions = nullptr;
        entry->is_metadata_requested = false;
        buffer_deinit(&entry->topic.deferred_acks);
        entry->topic = (struct topic){.name = entry->topic.name,
                                      .history = entry->topic.history,
                                      .max_batch_bytes = entry->topic.max_batch_bytes,
                                      .metrics = entry->topic.metrics};
    }
    *queues = (struct partition_queues){.output = queues->output,
                                        .topics = queues->topics,
                                        .is_batching_enabled = queues->is_batching_enabled};
}

void partition_queues_free(struct partition_queues *queues)
{
    if (!queues)
        return;
    partition_queues_reset(queues);
    struct topic_entry *entry = queues->topics;
    HASH_CLEAR(hh, queues->topics);
    for (struct topic_entry *next; entry; entry = next) {
        next = entry->hh.next;
        free(entry->topic.name);
        free(entry);
    }
    free(queues);
}

struct topic *partition_queues_resolve_topic(struct partition_queues *queues, struct bytes name)
{
    struct topic_entry *entry;
    HASH_FIND(hh, queues->topics, name.data, (unsigned)name.size, entry);
    if (!entry) {
        entry = memory_new(1, sizeof(*entry));
        entry->topic.name = string_format("%.*s", (int)name.size, name.data);
        HASH_ADD_KEYPTR(hh, queues->topics, entry->topic.name, (unsigned)name.size, entry);
    }
    if (!entry->is_metadata_requested) {
        entry->is_metadata_requested = true;
        queues->output.request_metadata(queues->output.context, &entry->topic);
    }
    return &entry->topic;
}

void partition_queues_set_partition_count(struct partition_queues *queues, struct topic *topic,
                                          int32_t partition_count, int64_t now_us)
{
    struct topic_entry *entry = get_topic_entry(topic);
    if (partition_count <= topic->partition_count)
        return;
    /* The array is about to be reallocated, so `open_batches` must not point into it. */
    for (int32_t i = 0; i < topic->partition_count; i++)
        if (entry->partitions[i].state == PARTITION_BATCHING)
            set_partition_state(queues, &entry->partitions[i], PARTITION_EMPTY);
    entry->partitions =
        memory_resize(entry->partitions, (size_t)partition_count, sizeof(struct partition_queue));
    for (int32_t i = topic->partition_count; i < partition_count; i++)
        entry->partitions[i] = (struct partition_queue){.entry = entry, .last_offset = -1};
    queues->partition_count += (size_t)(partition_count - topic->partition_count);
    topic->partition_count = partition_count;

    queues->queued_bytes -= entry->awaiting_metadata.memory_bytes;
    queues->blocked_record_count -= entry->awaiting_metadata.record_count;
    struct drain_context drain = {.queues = queues, .topic = topic, .now_us = now_us};
    record_queue_drain(&entry->awaiting_metadata, add_queued_record, &drain);
}

static int32_t choose_partition(const struct partition_queues *queues, struct topic_entry *entry,
                                const struct record *record)
{
    if (record->partition >= 0)
        return record->partition;
    int32_t partition_count = entry->topic.partition_count;
    int32_t partition = queues->output.partition_key(record->key, partition_count);
    if (partition >= 0)
        return partition;
    entry->keyless_bytes += record_get_size(record) + 1;
    return (int32_t)(entry->keyless_bytes / STICKY_PARTITION_BYTES % (uint64_t)partition_count);
}

/* The state of a partition that is not awaiting its first ack, after it has taken `record`. */
static enum partition_state choose_next_state(const struct partition_queues *queues,
                                              const struct partition_queue *queue,
                                              const struct record *record, int64_t now_us)
{
    if (queue->state == PARTITION_EMPTY &&
        (now_us >= queue->producer_state_expiry_us || queue->entry->topic.max_batch_bytes != 0))
        return PARTITION_AWAITING_FIRST_ACK;
    if (!queues->is_batching_enabled || queue->records.memory_bytes >= MAX_BATCH_BYTES ||
        record->value.size >= LARGE_VALUE_BYTES)
        return PARTITION_EMPTY;
    return PARTITION_BATCHING;
}

void partition_queues_add_record(struct partition_queues *queues, struct topic *topic,
                                 const struct record *record, uint64_t sequence_number,
                                 int64_t now_us)
{
    struct topic_entry *entry = get_topic_entry(topic);
    if (topic->partition_count == 0) {
        if (record->partition >= topic->min_partition_count)
            topic->min_partition_count = record->partition + 1;
        queues->blocked_record_count++;
        enqueue_record(queues, &entry->awaiting_metadata, record, sequence_number);
        return;
    }
    int32_t partition = choose_partition(queues, entry, record);
    assert(partition < topic->partition_count);
    struct partition_queue *queue = &entry->partitions[partition];
    if (queue->state == PARTITION_AWAITING_FIRST_ACK) {
        queues->blocked_record_count++;
        enqueue_record(queues, &queue->records, record, sequence_number);
        return;
    }
    if (queue->state == PARTITION_EMPTY)
        queue->batch_start_us = now_us;
    set_partition_state(queues, queue, choose_next_state(queues, queue, record, now_us));
    if (queue->state == PARTITION_BATCHING)
        enqueue_record(queues, &queue->records, record, sequence_number);
    else
        send_record(queues, topic, partition, record, sequence_number);
}

void partition_queues_handle_record_ack(struct partition_queues *queues, size_t size_bytes)
{
    queues->in_flight_bytes -= size_bytes + RECORD_OVERHEAD_BYTES;
}

bool partition_queues_is_offset_reused(struct topic *topic, int32_t partition, int64_t offset)
{
    return offset <= get_topic_entry(topic)->partitions[partition].last_offset;
}

bool partition_queues_handle_batch_ack(struct partition_queues *queues, struct topic *topic,
                                       int32_t partition, int64_t offset, int64_t now_us)
{
    assert(partition >= 0 && partition < topic->partition_count);
    struct partition_queue *queue = &get_topic_entry(topic)->partitions[partition];
    bool has_advanced = offset > queue->last_offset;
    queue->last_offset = offset;
    queue->producer_state_expiry_us = now_us + PRODUCER_STATE_LIFETIME_US;
    if (queue->state == PARTITION_AWAITING_FIRST_ACK && topic->max_batch_bytes == 0)
        set_partition_state(queues, queue, PARTITION_EMPTY);
    return has_advanced;
}

void partition_queues_handle_limited_ack(struct partition_queues *queues, struct topic *topic,
                                         int32_t partition, uint64_t sequence_number)
{
    struct partition_queue *queue = &get_topic_entry(topic)->partitions[partition];
    struct record_queue *records = &queue->records;
    if (sequence_number != queue->last_sent_sequence_number)
        return;
    if (records->record_count == 0) {
        set_partition_state(queues, queue, PARTITION_EMPTY);
        return;
    }
    struct drain_context drain = {.queues = queues, .topic = topic, .partition = partition};
    const struct record_queue previous = *records;
    record_queue_take_batch(records, topic->max_batch_bytes, send_queued_record, &drain);
    queues->queued_bytes -= previous.memory_bytes - records->memory_bytes;
    queues->blocked_record_count -= previous.record_count - records->record_count;
}

void partition_queues_set_batching(struct partition_queues *queues, bool is_enabled)
{
    queues->is_batching_enabled = is_enabled;
}

bool partition_queues_has_open_batch(const struct partition_queues *queues)
{
    return queues->open_batches != nullptr;
}

bool partition_queues_send_oldest_batch(struct partition_queues *queues, int64_t cutoff_us)
{
    if (!queues->open_batches || queues->open_batches->batch_start_us > cutoff_us)
        return false;
    set_partition_state(queues, queues->open_batches, PARTITION_EMPTY);
    return true;
}

size_t partition_queues_get_in_flight_bytes(const struct partition_queues *queues)
{
    return queues->in_flight_bytes;
}

size_t partition_queues_get_memory_bytes(const struct partition_queues *queues)
{
    return queues->queued_bytes + queues->blocked_record_count * RECORD_OVERHEAD_BYTES +
           queues->in_flight_bytes;
}

size_t partition_queues_get_partition_count(const struct partition_queues *queues)
{
    return queues->partition_count;
}
