#include "walpost/kafka/checkpoint_writer.h"

#include "walpost/kafka/admin.h"
#include "walpost/kafka/checkpoint.h"
#include "walpost/system/clock.h"

static constexpr int64_t WRITE_TIMEOUT_US = 5 * SECOND_US;
static constexpr int POLL_TIMEOUT_MS = 100;

struct checkpoint_writer {
    const struct config *config;
    rd_kafka_t *client;
    rd_kafka_queue_t *queue;
    rd_kafka_topic_t *topic; /* nullptr until the first write */
};

struct checkpoint_writer *checkpoint_writer_new(const struct config *config, struct error *err)
{
    rd_kafka_conf_t *conf = kafka_conf_new(config, RD_KAFKA_PRODUCER, err);
    if (!conf)
        return nullptr;
    rd_kafka_conf_set(conf, "allow.auto.create.topics", "false", nullptr, 0);
    rd_kafka_conf_set(conf, "compression.codec", "none", nullptr, 0);
    rd_kafka_conf_set(conf, "linger.ms", "0", nullptr, 0);
    rd_kafka_t *client = kafka_client_new(config, RD_KAFKA_PRODUCER, conf, err);
    AUTO(kafka_metadata)
    const rd_kafka_metadata_t *metadata =
        client ? admin_fetch_metadata(client, nullptr, err) : nullptr;
    if (!metadata) {
        kafka_client_free(client);
        return nullptr;
    }
    struct checkpoint_writer *writer = memory_new(1, sizeof(*writer));
    *writer = (struct checkpoint_writer){
        .config = config, .client = client, .queue = rd_kafka_queue_get_main(client)};
    return writer;
}

void checkpoint_writer_free(struct checkpoint_writer *writer)
{
    if (!writer)
        return;
    rd_kafka_purge(writer->client, RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_INFLIGHT);
    for (rd_kafka_event_t *event; (event = rd_kafka_queue_poll(writer->queue, 0));)
        rd_kafka_event_destroy(event);
    if (writer->topic)
        rd_kafka_topic_destroy(writer->topic);
    rd_kafka_queue_destroy(writer->queue);
    kafka_client_free(writer->client);
    free(writer);
}

bool checkpoint_writer_ensure_topic(struct checkpoint_writer *writer, struct error *err)
{
    return admin_ensure_compacted_topic(writer->client, writer->config,
                                        writer->config->delivery.checkpoint_topic,
                                        "--checkpoint-topic", nullptr, err);
}

/* librdkafka retries what is retriable, so a broker's error code, which is positive, is final. */
static bool report_write_error(const struct checkpoint_writer *writer, rd_kafka_resp_err_t code,
                               struct error *err)
{
    const char *topic = writer->config->delivery.checkpoint_topic;
    error_write(err, code > 0 ? ERROR_SETUP : ERROR_UNAVAILABLE,
                "could not write to topic \"%s\": %s", topic,
                code ? rd_kafka_err2str(code) : "Kafka returned no offset");
    if (code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED)
        return admin_set_acl_hint("Write", topic, err);
    return error_set_hint(err, "Check the topic's leader, in-sync replicas and settings.");
}

static bool send_record(struct checkpoint_writer *writer, const char *key, struct bytes value,
                        struct error *err)
{
    if (!writer->topic) {
        writer->topic =
            rd_kafka_topic_new(writer->client, writer->config->delivery.checkpoint_topic, nullptr);
        /* Without this request, librdkafka may take a second to look up the leader. */
        AUTO(kafka_metadata)
        const rd_kafka_metadata_t *metadata =
            admin_fetch_metadata(writer->client, writer->topic, err);
        if (!metadata)
            return false;
    }
    char *copy = value.data ? memcpy(memory_new(value.size, 1), value.data, value.size) : nullptr;
    if (rd_kafka_produce(writer->topic, 0, RD_KAFKA_MSG_F_FREE, copy, value.size, key, strlen(key),
                         nullptr) == 0)
        return true;
    free(copy);
    return report_write_error(writer, rd_kafka_last_error(), err);
}

static bool wait_for_acks(struct checkpoint_writer *writer, size_t record_count, struct error *err)
{
    int64_t deadline_us = clock_get_monotonic_us() + WRITE_TIMEOUT_US;
    while (record_count > 0) {
        AUTO(kafka_event)
        rd_kafka_event_t *event = rd_kafka_queue_poll(writer->queue, POLL_TIMEOUT_MS);
        if (rd_kafka_event_type(event) != RD_KAFKA_EVENT_DR) {
            if (clock_get_monotonic_us() > deadline_us)
                return report_write_error(writer, RD_KAFKA_RESP_ERR__TIMED_OUT, err);
            continue;
        }
        for (const rd_kafka_message_t *message; (message = rd_kafka_event_message_next(event));
             record_count--)
            if (message->err || message->offset < 0)
                return report_write_error(writer, message->err, err);
    }
    return true;
}

bool checkpoint_writer_write_record(struct checkpoint_writer *writer, const char *key,
                                    struct bytes value, struct error *err)
{
    return send_record(writer, key, value, err) && wait_for_acks(writer, 1, err);
}

bool checkpoint_writer_delete_keys(struct checkpoint_writer *writer, const struct string_list *keys,
                                   struct error *err)
{
    for (size_t i = 0; i < keys->count; i++)
        if (!send_record(writer, keys->items[i], (struct bytes){}, err))
            return false;
    return wait_for_acks(writer, keys->count, err);
}

bool checkpoint_writer_retire(const struct config *config, const char *relay_id,
                              bool *has_transactional_checkpoint, struct error *err)
{
    AUTO(checkpoint_search_result) struct checkpoint_search_result result = {};
    const struct checkpoint_query query = {.relay_id = relay_id, .generation = GENERATION_NONE};
    if (!checkpoint_search(config, &query, &result, err))
        return false;
    AUTO(string_list) struct string_list keys = {};
    for (size_t i = 0; i < result.keys.count; i++)
        if (strcmp(result.keys.items[i], relay_id) != 0)
            string_list_add(&keys, result.keys.items[i]);
    *has_transactional_checkpoint = keys.count < result.keys.count;
    if (keys.count == 0)
        return true;
    AUTO(checkpoint_writer) struct checkpoint_writer *writer = checkpoint_writer_new(config, err);
    return writer && checkpoint_writer_delete_keys(writer, &keys, err);
}
