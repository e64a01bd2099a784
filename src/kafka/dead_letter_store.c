/* Reads the topic twice: first all keys, then the values of the requested dead letters. */
#include "walpost/kafka/dead_letter_store.h"

#include "walpost/kafka/admin.h"
#include "walpost/kafka/topic_reader.h"
#include "walpost/util/buffer.h"

static constexpr int MAX_TOMBSTONES_IN_FLIGHT = 10'000;
static constexpr int REPORT_TIMEOUT_MS = 30'000;

struct dead_letter_store {
    const struct config *config;
    struct topic_reader *reader;
    struct topic_watermarks watermarks;
    struct dead_letter_index *index;
    const struct dead_letter_entry *entries;
    size_t entry_count;

    rd_kafka_t *producer; /* nullptr until the first tombstone */
    rd_kafka_topic_t *topic;
    rd_kafka_queue_t *report_queue;
    size_t in_flight_count;
    struct error failure; /* the first error in producing a tombstone */
};

static bool read_keys(struct dead_letter_store *store, struct error *err)
{
    const char *topic = store->config->delivery.dead_letter_topic;
    store->reader = topic_reader_new(store->config, topic, &store->watermarks, err);
    if (!store->reader)
        return false;
    if (!store->watermarks.exists) {
        error_write(err, ERROR_SETUP, "dead-letter topic \"%s\" does not exist", topic);
        return error_set_hint(err,
                              "Check --dead-letter-topic and --brokers. `walpost run` creates it.");
    }
    struct consumed_record record;
    while (topic_reader_read_next(store->reader, store->watermarks.high_offset, &record, err)) {
        if (record.offset < 0) {
            store->entries = dead_letter_index_finish(store->index, &store->entry_count);
            return true;
        }
        dead_letter_index_add_record(store->index, record.key, record.offset, !record.value.data);
    }
    return false;
}

struct dead_letter_store *dead_letter_store_open(const struct config *config, struct error *err)
{
    struct dead_letter_store *store = memory_new(1, sizeof(*store));
    store->config = config;
    store->index = dead_letter_index_new();
    if (read_keys(store, err))
        return store;
    dead_letter_store_free(store);
    return nullptr;
}

void dead_letter_store_free(struct dead_letter_store *store)
{
    if (!store)
        return;
    if (store->producer) {
        rd_kafka_purge(store->producer, RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_INFLIGHT);
        rd_kafka_queue_destroy(store->report_queue);
        rd_kafka_topic_destroy(store->topic);
        kafka_client_free(store->producer);
    }
    topic_reader_free(store->reader);
    dead_letter_index_free(store->index);
    free(store);
}

const struct dead_letter_entry *dead_letter_store_get_entries(const struct dead_letter_store *store,
                                                              size_t *count)
{
    *count = store->entry_count;
    return store->entries;
}

static bool read_chunk(struct dead_letter_store *store, const struct dead_letter_chunk *chunk,
                       struct buffer *value, struct error *err)
{
    struct consumed_record record;
    topic_reader_seek(store->reader, chunk->offset);
    if (!topic_reader_read_next(store->reader, store->watermarks.high_offset, &record, err))
        return false;
    if (record.offset != chunk->offset) {
        error_write(err, ERROR_BAD_EVENT,
                    "its chunk at offset %" PRId64 " was concurrently overwritten or deleted",
                    chunk->offset);
        return error_set_hint(err, "Try again.");
    }
    buffer_append(value, record.value.data, record.value.size);
    return true;
}

struct dead_letter *dead_letter_store_read(struct dead_letter_store *store,
                                           const struct dead_letter_entry *entry, struct error *err)
{
    size_t count = entry->complete_chunk_count;
    if (count == 0) {
        error_write(err, ERROR_BAD_EVENT, "it is unfinished");
        error_write_hint(err,
                         "Its relay has not confirmed the event, and sends it or a complete dead "
                         "letter when it runs. After that, discard what is still unfinished.");
        return nullptr;
    }
    struct buffer *values = memory_new(count, sizeof(*values));
    struct bytes *chunks = memory_new(count, sizeof(*chunks));
    size_t read_count = 0;
    for (; read_count < count &&
           read_chunk(store, &entry->chunks[read_count], &values[read_count], err);
         read_count++)
        chunks[entry->chunks[read_count].number - 1] =
            (struct bytes){values[read_count].data, values[read_count].size};
    struct dead_letter *dead_letter =
        read_count == count ? dead_letter_decode(chunks, count, err) : nullptr;
    for (size_t i = 0; i < count; i++)
        buffer_deinit(&values[i]);
    free(values);
    free(chunks);
    return dead_letter;
}

static void record_failure(struct dead_letter_store *store, rd_kafka_resp_err_t code)
{
    if (store->failure.kind != ERROR_NONE)
        return;
    kafka_client_describe_error(store->producer, code, nullptr, &store->failure);
    if (code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED)
        admin_set_acl_hint("Write", store->config->delivery.dead_letter_topic, &store->failure);
}

static void wait_for_reports(struct dead_letter_store *store, size_t max_in_flight)
{
    while (store->in_flight_count > max_in_flight && store->failure.kind == ERROR_NONE) {
        rd_kafka_event_t *event = rd_kafka_queue_poll(store->report_queue, REPORT_TIMEOUT_MS);
        if (!event) {
            record_failure(store, RD_KAFKA_RESP_ERR__TIMED_OUT);
            return;
        }
        const rd_kafka_message_t *report;
        while (rd_kafka_event_type(event) == RD_KAFKA_EVENT_DR &&
               (report = rd_kafka_event_message_next(event))) {
            store->in_flight_count--;
            if (report->err)
                record_failure(store, report->err);
        }
        rd_kafka_event_destroy(event);
    }
}

/*
 * A duplicate tombstone is harmless, so idempotence is unnecessary. Without it, a successful report
 * always comes from a broker's acknowledgement, and a message timeout is safe.
 */
static bool start_producer(struct dead_letter_store *store)
{
    rd_kafka_conf_t *conf = kafka_conf_new(store->config, RD_KAFKA_PRODUCER, &store->failure);
    if (!conf)
        return false;
    kafka_conf_disable_idempotence(conf, "all");
    /* Below the max.message.bytes of any topic that accepted the dead letters. */
    rd_kafka_conf_set(conf, "batch.size", "1000", nullptr, 0);
    store->producer = kafka_client_new(store->config, RD_KAFKA_PRODUCER, conf, &store->failure);
    if (!store->producer)
        return false;
    store->failure.kind = ERROR_NONE;
    store->report_queue = rd_kafka_queue_get_main(store->producer);
    store->topic =
        rd_kafka_topic_new(store->producer, store->config->delivery.dead_letter_topic, nullptr);
    AUTO(kafka_metadata)
    const rd_kafka_metadata_t *metadata =
        admin_fetch_metadata(store->producer, store->topic, &store->failure);
    return metadata != nullptr;
}

void dead_letter_store_delete(struct dead_letter_store *store,
                              const struct dead_letter_entry *entry)
{
    if (store->failure.kind != ERROR_NONE || (!store->producer && !start_producer(store)))
        return;
    for (size_t i = 0; i < entry->chunk_count; i++) {
        struct bytes key = entry->chunks[i].key;
        if (rd_kafka_produce(store->topic, 0, 0, nullptr, 0, key.data, key.size, nullptr) == 0)
            store->in_flight_count++;
        else
            record_failure(store, rd_kafka_last_error());
        wait_for_reports(store, MAX_TOMBSTONES_IN_FLIGHT);
    }
}

bool dead_letter_store_flush(struct dead_letter_store *store, struct error *err)
{
    wait_for_reports(store, 0);
    if (store->failure.kind == ERROR_NONE)
        return true;
    *err = store->failure;
    return error_add_prefix(err, "could not delete the dead letters");
}
