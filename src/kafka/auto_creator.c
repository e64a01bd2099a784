#include "walpost/kafka/auto_creator.h"

#include "walpost/kafka/admin.h"
#include "walpost/system/clock.h"

#include <string.h>

static constexpr int REQUEST_TIMEOUT_MS = 3000;
static constexpr int64_t IDLE_TIMEOUT_US = 5 * SECOND_US;

/* librdkafka never forgets a topic, and searches them linearly, so a full client is replaced. */
static constexpr size_t MAX_HANDLE_COUNT = 5 * AUTO_CREATOR_MAX_TOPICS;

struct auto_creator {
    const struct config *config;
    rd_kafka_t *client;
    rd_kafka_topic_t *handles[MAX_HANDLE_COUNT];
    size_t handle_count;
    int64_t last_request_us;
};

struct auto_creator *auto_creator_new(const struct config *config)
{
    struct auto_creator *creator = memory_new(1, sizeof(*creator));
    creator->config = config;
    return creator;
}

static void close_client(struct auto_creator *creator)
{
    while (creator->handle_count > 0)
        rd_kafka_topic_destroy(creator->handles[--creator->handle_count]);
    kafka_client_free(creator->client);
    creator->client = nullptr;
}

void auto_creator_free(struct auto_creator *creator)
{
    if (creator)
        close_client(creator);
    free(creator);
}

static bool open_client(struct auto_creator *creator)
{
    /* The producer has the same configuration, and reports any error in it. */
    struct error ignored;
    rd_kafka_conf_t *conf = kafka_conf_new(creator->config, RD_KAFKA_PRODUCER, &ignored);
    if (!conf)
        return false;
    kafka_conf_disable_idempotence(conf, "all");
    rd_kafka_conf_set(conf, "allow.auto.create.topics", "true", nullptr, 0);
    creator->client = kafka_client_new(creator->config, RD_KAFKA_PRODUCER, conf, &ignored);
    return creator->client != nullptr;
}

static void add_handle(struct auto_creator *creator, const char *name)
{
    for (size_t i = 0; i < creator->handle_count; i++)
        if (strcmp(rd_kafka_topic_name(creator->handles[i]), name) == 0)
            return;
    rd_kafka_topic_t *handle = rd_kafka_topic_new(creator->client, name, nullptr);
    if (handle)
        creator->handles[creator->handle_count++] = handle;
}

static void discard_error_events(rd_kafka_t *client)
{
    AUTO(kafka_queue) rd_kafka_queue_t *queue = rd_kafka_queue_get_main(client);
    for (rd_kafka_event_t *event; (event = rd_kafka_queue_poll(queue, 0));)
        rd_kafka_event_destroy(event);
}

const rd_kafka_metadata_t *auto_creator_request_topics(struct auto_creator *creator,
                                                       const struct string_list *topic_names)
{
    if (clock_get_monotonic_us() - creator->last_request_us > IDLE_TIMEOUT_US ||
        creator->handle_count + topic_names->count > MAX_HANDLE_COUNT)
        close_client(creator);
    if (topic_names->count == 0 || (!creator->client && !open_client(creator)))
        return nullptr;
    for (size_t i = 0; i < topic_names->count; i++)
        add_handle(creator, topic_names->items[i]);
    const rd_kafka_metadata_t *metadata = nullptr;
    rd_kafka_resp_err_t code =
        rd_kafka_metadata(creator->client, 0, nullptr, &metadata, REQUEST_TIMEOUT_MS);
    discard_error_events(creator->client);
    creator->last_request_us = clock_get_monotonic_us();
    return code ? nullptr : metadata;
}
