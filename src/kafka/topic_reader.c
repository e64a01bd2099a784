/*
 * A read_committed consumer sees only the last stable offset, which another producer's open
 * transaction holds back. So the high watermark comes from a second, read_uncommitted client, and
 * the last stable offset is never mistaken for the end of the topic.
 */
#include "walpost/kafka/topic_reader.h"

#include "walpost/kafka/admin.h"
#include "walpost/system/clock.h"

static constexpr int READ_TIMEOUT_MS = 15'000;
static constexpr int STABLE_OFFSET_TIMEOUT_MS = 1500;
static constexpr int POLL_TIMEOUT_MS = 50;
/* Skipping this many records takes about as long as a new fetch. */
static constexpr int MAX_SKIP_RECORDS = 1000;

struct topic_reader {
    const struct config *config;
    char *topic_name;
    rd_kafka_t *client;
    rd_kafka_topic_t *topic; /* nullptr until the first read */
    bool includes_uncommitted;
    bool is_fetching;
    int64_t next_offset; /* the lowest offset not yet returned */
    rd_kafka_message_t *message;
};

static bool report_read_error(rd_kafka_t *client, const char *name, rd_kafka_resp_err_t code,
                              struct error *err)
{
    if (code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED) {
        error_write(err, ERROR_SETUP, "cannot read topic \"%s\": the Read ACL is missing", name);
        return admin_set_acl_hint("Read", name, err);
    }
    kafka_client_describe_error(client, code, nullptr, err);
    return error_add_prefix(err, "could not read topic \"%s\"", name);
}

static bool fetch_watermarks(const struct config *config, const char *name,
                             struct topic_watermarks *watermarks, struct error *err)
{
    *watermarks = (struct topic_watermarks){};
    AUTO(kafka_client) rd_kafka_t *client = kafka_consumer_new(config, "read_uncommitted", err);
    if (!client)
        return false;
    AUTO(kafka_topic) rd_kafka_topic_t *topic = rd_kafka_topic_new(client, name, nullptr);
    if (!topic)
        return error_set(err, ERROR_USAGE, "\"%s\" is not a legal topic name", name);
    AUTO(kafka_metadata)
    const rd_kafka_metadata_t *metadata = admin_fetch_metadata(client, topic, err);
    if (!metadata)
        return false;
    rd_kafka_resp_err_t code =
        metadata->topic_cnt == 1 ? metadata->topics[0].err : RD_KAFKA_RESP_ERR__BAD_MSG;
    if (code == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART)
        return true;
    if (code && code != RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE)
        return report_read_error(client, name, code, err);

    /* A new or reassigned partition appears in metadata before its leader accepts requests. */
    watermarks->exists = true;
    int64_t deadline_us = clock_get_monotonic_us() + READ_TIMEOUT_MS * MILLISECOND_US;
    for (unsigned attempt_count = 0;; attempt_count++) {
        code = rd_kafka_query_watermark_offsets(client, name, 0, &watermarks->low_offset,
                                                &watermarks->high_offset, READ_TIMEOUT_MS);
        if (!code)
            return true;
        if (clock_get_monotonic_us() > deadline_us)
            return report_read_error(client, name, code, err);
        admin_sleep_before_retry(attempt_count);
        AUTO(kafka_metadata)
        const rd_kafka_metadata_t *refreshed_metadata = admin_fetch_metadata(client, topic, err);
        if (!refreshed_metadata)
            return false;
    }
}

struct topic_reader *topic_reader_new(const struct config *config, const char *topic,
                                      struct topic_watermarks *watermarks, struct error *err)
{
    if (!fetch_watermarks(config, topic, watermarks, err))
        return nullptr;
    struct topic_reader *reader = memory_new(1, sizeof(*reader));
    reader->config = config;
    reader->topic_name = string_copy(topic);
    reader->next_offset = watermarks->low_offset;
    return reader;
}

static void release_message(struct topic_reader *reader)
{
    if (reader->message)
        rd_kafka_message_destroy(reader->message);
    reader->message = nullptr;
}

static void stop_fetching(struct topic_reader *reader)
{
    release_message(reader);
    if (reader->is_fetching)
        rd_kafka_consume_stop(reader->topic, 0);
    reader->is_fetching = false;
}

void topic_reader_free(struct topic_reader *reader)
{
    if (!reader)
        return;
    stop_fetching(reader);
    if (reader->topic)
        rd_kafka_topic_destroy(reader->topic);
    kafka_client_free(reader->client);
    free(reader->topic_name);
    free(reader);
}

void topic_reader_include_uncommitted(struct topic_reader *reader)
{
    reader->includes_uncommitted = true;
}

void topic_reader_seek(struct topic_reader *reader, int64_t offset)
{
    if (offset < reader->next_offset || offset > reader->next_offset + MAX_SKIP_RECORDS)
        stop_fetching(reader);
    reader->next_offset = offset;
}

static bool ensure_client(struct topic_reader *reader, struct error *err)
{
    if (reader->topic)
        return true;
    reader->client = kafka_consumer_new(
        reader->config, reader->includes_uncommitted ? "read_uncommitted" : "read_committed", err);
    if (!reader->client)
        return false;
    reader->topic = rd_kafka_topic_new(reader->client, reader->topic_name, nullptr);
    /* Without this request, librdkafka may take a second to look up the leader. */
    AUTO(kafka_metadata)
    const rd_kafka_metadata_t *metadata = admin_fetch_metadata(reader->client, reader->topic, err);
    return metadata != nullptr;
}

static bool start_fetching(struct topic_reader *reader, struct error *err)
{
    if (!ensure_client(reader, err))
        return false;
    if (rd_kafka_consume_start(reader->topic, 0, reader->next_offset) != 0)
        return report_read_error(reader->client, reader->topic_name, rd_kafka_last_error(), err);
    reader->is_fetching = true;
    return true;
}

static bool fetch_last_stable_offset(struct topic_reader *reader, int64_t *stable_offset,
                                     struct error *err)
{
    if (!ensure_client(reader, err))
        return false;
    int64_t low_offset;
    rd_kafka_resp_err_t code = rd_kafka_query_watermark_offsets(
        reader->client, reader->topic_name, 0, &low_offset, stable_offset, READ_TIMEOUT_MS);
    return !code || report_read_error(reader->client, reader->topic_name, code, err);
}

static bool report_open_transaction(const struct topic_reader *reader, enum severity severity,
                                    int64_t stable_offset, struct error *err)
{
    error_write(err, ERROR_UNAVAILABLE,
                "could not read topic \"%s\" to its end: a transaction is open at offset %" PRId64,
                reader->topic_name, stable_offset);
    err->severity = severity;
    return error_set_hint(err,
                          "Another relay writes to this topic. Kafka ends its transaction when "
                          "that relay restarts, or after its transaction.timeout.ms.");
}

bool topic_reader_wait_until_stable(struct topic_reader *reader, int64_t end_offset,
                                    struct error *err)
{
    int64_t deadline_us = clock_get_monotonic_us() + STABLE_OFFSET_TIMEOUT_MS * MILLISECOND_US;
    int64_t stable_offset;
    for (unsigned attempt_count = 0; fetch_last_stable_offset(reader, &stable_offset, err);
         attempt_count++) {
        if (stable_offset >= end_offset)
            return true;
        if (clock_get_monotonic_us() > deadline_us)
            return report_open_transaction(reader, SEVERITY_WARNING, stable_offset, err);
        admin_sleep_before_retry(attempt_count);
    }
    return false;
}

/*
 * A poll returns nothing both behind an open transaction and when the broker is down; the last
 * stable offset distinguishes the two. The request also wakes librdkafka before 2.2, which sleeps
 * for a second whenever its queue has been full.
 */
static bool handle_empty_poll(struct topic_reader *reader, int64_t end_offset, int64_t deadline_us,
                              struct error *err)
{
    int64_t stable_offset;
    bool has_response = fetch_last_stable_offset(reader, &stable_offset, err);
    if (clock_get_monotonic_us() < deadline_us)
        return true;
    if (!has_response)
        return false;
    if (stable_offset < end_offset)
        return report_open_transaction(reader, SEVERITY_ERROR, stable_offset, err);
    return report_read_error(reader->client, reader->topic_name, RD_KAFKA_RESP_ERR__TIMED_OUT, err);
}

bool topic_reader_read_next(struct topic_reader *reader, int64_t end_offset,
                            struct consumed_record *record, struct error *err)
{
    *record = (struct consumed_record){.offset = -1};
    int64_t deadline_us = clock_get_monotonic_us() + READ_TIMEOUT_MS * MILLISECOND_US;
    while (reader->next_offset < end_offset) {
        if (!reader->is_fetching && !start_fetching(reader, err))
            return false;
        release_message(reader);
        const rd_kafka_message_t *message = reader->message =
            rd_kafka_consume(reader->topic, 0, POLL_TIMEOUT_MS);
        if (!message) {
            if (!handle_empty_poll(reader, end_offset, deadline_us, err))
                return false;
        } else if (message->err == RD_KAFKA_RESP_ERR__PARTITION_EOF) {
            if (message->offset > reader->next_offset)
                reader->next_offset = message->offset;
        } else if (message->err) {
            return report_read_error(reader->client, reader->topic_name, message->err, err);
        } else if (message->offset >= end_offset) {
            stop_fetching(reader);
            reader->next_offset = end_offset;
        } else if (message->offset >= reader->next_offset) {
            reader->next_offset = message->offset + 1;
            *record = (struct consumed_record){
                .offset = message->offset,
                .key = {message->key, message->key_len},
                .value = {message->payload, message->len},
            };
            break;
        }
    }
    return true;
}
