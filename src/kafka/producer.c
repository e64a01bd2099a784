#include "walpost/kafka/producer.h"

#include "walpost/kafka/admin.h"
#include "walpost/kafka/auto_creator.h"
#include "walpost/kafka/checkpoint.h"
#include "walpost/system/clock.h"

#include <stdatomic.h>
#include <stdio.h>
#include <strings.h>

static constexpr int REQUEST_TIMEOUT_MS = 1000; /* for one attempt of a blocking call */
static constexpr size_t MAX_CLIENT_COUNT = 2;
static constexpr unsigned MAX_FENCING_ATTEMPTS = 4; /* before the cause of the delay is reported */

/* From librdkafka 2.4, for the other records of a batch in which the broker names invalid ones. */
static constexpr int ERROR_CODE_INVALID_DIFFERENT_RECORD = -138;

/* A topic that rejects a commit time more recent than this disagrees with a clock. */
static constexpr int64_t MAX_RECENT_COMMIT_AGE_MS = 60'000;

struct topic_handle {
    rd_kafka_topic_t *topics[MAX_CLIENT_COUNT];
    struct topic_handle *next;
};

struct producer {
    const struct config *config;
    char *transactional_id;
    rd_kafka_t *clients[MAX_CLIENT_COUNT];
    rd_kafka_queue_t *queues[MAX_CLIENT_COUNT];
    bool has_uncommitted_records[MAX_CLIENT_COUNT];
    size_t client_count;
    size_t active_index; /* of the client that takes records */
    struct topic_handle *topic_handles;
    atomic_bool is_cancelled;
    size_t fenced_client_count;
    struct auto_creator *auto_creator;
    char cluster_id[CLUSTER_ID_SIZE];

    size_t max_batch_bytes;
    bool is_compressed;
    int64_t transaction_timeout_ms;
};

static void set_property(rd_kafka_conf_t *conf, const char *name, const char *value)
{
    char detail[256];
    if (rd_kafka_conf_set(conf, name, value, detail, sizeof(detail)) != RD_KAFKA_CONF_OK)
        abort();
}

static void get_property(const rd_kafka_conf_t *conf, const char *name, char *value, size_t size)
{
    if (rd_kafka_conf_get(conf, name, value, &size) != RD_KAFKA_CONF_OK)
        value[0] = '\0';
}

static void read_settings(struct producer *producer, const rd_kafka_conf_t *conf)
{
    char batch_size[32], timeout[32], codec[32];
    get_property(conf, "batch.size", batch_size, sizeof(batch_size));
    get_property(conf, "transaction.timeout.ms", timeout, sizeof(timeout));
    get_property(conf, "compression.codec", codec, sizeof(codec));
    producer->max_batch_bytes = strtoull(batch_size, nullptr, 10);
    producer->is_compressed = strcmp(codec, "none") != 0;
    producer->transaction_timeout_ms = strtoll(timeout, nullptr, 10);
}

static bool has_timestamp_column(const struct config *config)
{
    const char *source = config->record.timestamp;
    return source && strcasecmp(source, "send") != 0 && strcasecmp(source, "commit") != 0;
}

static bool add_client(struct producer *producer, const char *transactional_id, struct error *err)
{
    rd_kafka_conf_t *conf = kafka_conf_new(producer->config, RD_KAFKA_PRODUCER, err);
    if (!conf)
        return false;
    read_settings(producer, conf);
    char allows_creation[8];
    get_property(conf, "allow.auto.create.topics", allows_creation, sizeof(allows_creation));
    if (!producer->auto_creator && strcmp(allows_creation, "true") == 0)
        producer->auto_creator = auto_creator_new(producer->config);
    set_property(conf, "allow.auto.create.topics", "false");
    /*
     * Outside a transaction, a broker expires a producer's state by its records' timestamps. With
     * old ones it then accepts a request that has overtaken a failed one, so none may overtake.
     */
    if (transactional_id)
        set_property(conf, "transactional.id", transactional_id);
    else if (has_timestamp_column(producer->config))
        set_property(conf, "max.in.flight", "1");
    rd_kafka_t *client = kafka_client_new(producer->config, RD_KAFKA_PRODUCER, conf, err);
    if (!client)
        return false;
    producer->clients[producer->client_count] = client;
    producer->queues[producer->client_count++] = rd_kafka_queue_get_main(client);
    return true;
}

struct producer *producer_new(const struct config *config, const char *transactional_id,
                              struct error *err)
{
    struct producer *producer = memory_new(1, sizeof(*producer));
    producer->config = config;
    producer->transactional_id = string_copy(transactional_id);
    AUTO(string)
    char *second_id = transactional_id ? string_format("%s/2", transactional_id) : nullptr;
    if (add_client(producer, transactional_id, err) &&
        (!second_id || add_client(producer, second_id, err)))
        return producer;
    producer_free(producer);
    return nullptr;
}

void producer_cancel(struct producer *producer)
{
    producer->is_cancelled = true;
    for (size_t i = 0; i < producer->client_count; i++) {
        rd_kafka_queue_io_event_enable(producer->queues[i], -1, nullptr, 0);
        rd_kafka_purge(producer->clients[i], RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_INFLIGHT |
                                                 RD_KAFKA_PURGE_F_NON_BLOCKING);
    }
}

static void free_client(struct producer *producer, size_t index)
{
    rd_kafka_t *client = producer->clients[index];
    rd_kafka_purge(client, RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_INFLIGHT);
    for (rd_kafka_event_t *event; (event = rd_kafka_queue_poll(producer->queues[index], 0));)
        rd_kafka_event_destroy(event);
    /* An open transaction would block consumers until it is fenced or times out. */
    if (producer->client_count > 1 && producer->has_uncommitted_records[index])
        rd_kafka_error_destroy(rd_kafka_abort_transaction(client, REQUEST_TIMEOUT_MS));
    for (struct topic_handle *handle = producer->topic_handles; handle; handle = handle->next)
        rd_kafka_topic_destroy(handle->topics[index]);
    rd_kafka_queue_destroy(producer->queues[index]);
    kafka_client_free(client);
}

void producer_free(struct producer *producer)
{
    if (!producer)
        return;
    for (size_t i = 0; i < producer->client_count; i++)
        free_client(producer, i);
    for (struct topic_handle *handle = producer->topic_handles, *next; handle; handle = next) {
        next = handle->next;
        free(handle);
    }
    auto_creator_free(producer->auto_creator);
    free(producer->transactional_id);
    free(producer);
}

rd_kafka_t *producer_get_client(const struct producer *producer)
{
    return producer->clients[0];
}

struct auto_creator *producer_get_auto_creator(const struct producer *producer)
{
    return producer->auto_creator;
}

/* The id in the latest metadata response, or an empty string. */
static void get_cluster_id(const struct producer *producer, char id[static CLUSTER_ID_SIZE])
{
    char *text = rd_kafka_clusterid(producer->clients[0], 0);
    snprintf(id, CLUSTER_ID_SIZE, "%s", text ? text : "");
    rd_kafka_mem_free(producer->clients[0], text);
}

bool producer_check_cluster_id(const struct producer *producer, struct error *err)
{
    char id[CLUSTER_ID_SIZE];
    get_cluster_id(producer, id);
    return !*id || !*producer->cluster_id || strcmp(id, producer->cluster_id) == 0 ||
           error_set(err, ERROR_UNAVAILABLE, "the brokers belong to another Kafka cluster now");
}

void *producer_create_topic_handle(struct producer *producer, const char *topic_name)
{
    struct topic_handle *handle = memory_new(1, sizeof(*handle));
    for (size_t i = 0; i < producer->client_count; i++) {
        handle->topics[i] = rd_kafka_topic_new(producer->clients[i], topic_name, nullptr);
        if (!handle->topics[i])
            abort(); /* only an illegal name or configuration fails, and both were checked */
    }
    handle->next = producer->topic_handles;
    producer->topic_handles = handle;
    return handle;
}

const rd_kafka_metadata_t *producer_fetch_metadata(struct producer *producer,
                                                   const void *topic_handle, struct error *err)
{
    const struct topic_handle *handle = topic_handle;
    const rd_kafka_metadata_t *metadata = nullptr;
    for (size_t i = 0; i < producer->client_count; i++) {
        if (metadata)
            rd_kafka_metadata_destroy(metadata);
        rd_kafka_resp_err_t code =
            rd_kafka_metadata(producer->clients[i], 0, handle ? handle->topics[i] : nullptr,
                              &metadata, 3 * REQUEST_TIMEOUT_MS);
        if (code) {
            kafka_client_describe_error(producer->clients[i], code, nullptr, err);
            return nullptr;
        }
    }
    return metadata;
}

struct topic_limits producer_fetch_topic_limits(struct producer *producer, const char *topic_name)
{
    AUTO(string) char *name = string_copy(topic_name);
    struct topic_config topic_config;
    struct error ignored;
    if (!admin_describe_topics(producer->clients[0], &(struct string_list){&name, 1}, &topic_config,
                               &ignored))
        return (struct topic_limits){};
    return (struct topic_limits){.max_message_bytes = topic_config.max_message_bytes,
                                 .is_compacted = topic_config.is_compacted};
}

/* Whether a rejected timestamp was read from a clock just now, rather than being part of the event.
 */
static bool is_clock_skew(const struct config *config, int64_t timestamp_ms)
{
    const char *source = config->record.timestamp;
    return !source || strcasecmp(source, "send") == 0 ||
           (strcasecmp(source, "commit") == 0 &&
            timestamp_ms > clock_get_wall_us() / 1000 - MAX_RECENT_COMMIT_AGE_MS);
}

static enum produce_error classify_produce_error(const struct producer *producer,
                                                 rd_kafka_resp_err_t code, const char *topic,
                                                 int64_t timestamp_ms, struct error *err)
{
    error_write(err, ERROR_UNAVAILABLE, "Kafka refused a write to topic \"%s\": %s", topic,
                rd_kafka_err2str(code));
    switch (code) {
    case RD_KAFKA_RESP_ERR_NO_ERROR:
        error_write(
            err, ERROR_UNAVAILABLE,
            "Kafka returned no offset for a write to topic \"%s\", so the write may be lost",
            topic);
        return PRODUCE_ERROR_OTHER;
    case RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE:
    case RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE:
        error_write(err, ERROR_UNAVAILABLE,
                    "the record batch is too large for topic \"%s\": it exceeds max.message.bytes",
                    topic);
        return PRODUCE_ERROR_TOO_LARGE;
    case RD_KAFKA_RESP_ERR_INVALID_RECORD:
        error_write(err, ERROR_UNAVAILABLE,
                    "topic \"%s\" rejected a record as invalid (a compacted topic needs a key)",
                    topic);
        return PRODUCE_ERROR_INVALID_RECORD;
    case RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP:
        error_write(err, ERROR_UNAVAILABLE,
                    "a record's timestamp is outside the range that topic \"%s\" accepts", topic);
        if (!is_clock_skew(producer->config, timestamp_ms))
            return PRODUCE_ERROR_INVALID_RECORD;
        error_write_hint(err,
                         "Synchronize the clocks of walpost, Postgres and the brokers, or raise "
                         "the topic's message.timestamp limits. walpost keeps retrying.");
        return PRODUCE_ERROR_OTHER;
    case RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED:
        admin_set_acl_hint("Write", topic, err);
        return PRODUCE_ERROR_OTHER;
    case RD_KAFKA_RESP_ERR_UNSUPPORTED_COMPRESSION_TYPE:
    case RD_KAFKA_RESP_ERR_UNSUPPORTED_FOR_MESSAGE_FORMAT:
        if (producer->is_compressed)
            error_write_hint(
                err, "Set -X compression.type to a codec that the broker accepts, or none.");
        return PRODUCE_ERROR_OTHER;
    default:
        return PRODUCE_ERROR_OTHER;
    }
}

/* librdkafka copies the key and value, but does not declare them const. */
static void *cast_away_const(const char *data)
{
    union {
        const char *in;
        void *out;
    } pointer = {data};
    return pointer.out;
}

bool producer_send_record(struct producer *producer, const void *topic_handle, int32_t partition,
                          const struct record *record, uint64_t sequence_number,
                          enum produce_error *error_code, struct error *err)
{
    rd_kafka_topic_t *topic =
        ((const struct topic_handle *)topic_handle)->topics[producer->active_index];
    /* Passed one by one, headers are freed twice on failure before librdkafka 2.12. */
    rd_kafka_headers_t *headers =
        record->header_count ? rd_kafka_headers_new(record->header_count) : nullptr;
    for (size_t i = 0; i < record->header_count; i++) {
        const struct header *header = &record->headers[i];
        rd_kafka_header_add(headers, header->name.data, (ssize_t)header->name.size,
                            header->value.data, (ssize_t)header->value.size);
    }
    const rd_kafka_vu_t arguments[] = {
        {RD_KAFKA_VTYPE_RKT, .u.rkt = topic},
        {RD_KAFKA_VTYPE_PARTITION, .u.i32 = partition},
        {RD_KAFKA_VTYPE_MSGFLAGS, .u.i = RD_KAFKA_MSG_F_COPY},
        {RD_KAFKA_VTYPE_KEY, .u.mem = {cast_away_const(record->key.data), record->key.size}},
        {RD_KAFKA_VTYPE_VALUE, .u.mem = {cast_away_const(record->value.data), record->value.size}},
        {RD_KAFKA_VTYPE_TIMESTAMP, .u.i64 = record->timestamp_ms},
        {RD_KAFKA_VTYPE_OPAQUE,
         .u.ptr = (void *)(uintptr_t)sequence_number}, // NOLINT(performance-no-int-to-ptr)
        {RD_KAFKA_VTYPE_HEADERS, .u.headers = headers},
    };
    producer->has_uncommitted_records[producer->active_index] = true;
    rd_kafka_error_t *error = rd_kafka_produceva(producer->clients[producer->active_index],
                                                 arguments, ARRAY_LENGTH(arguments));
    if (!error)
        return true;
    if (headers)
        rd_kafka_headers_destroy(headers);
    *error_code = classify_produce_error(producer, rd_kafka_error_code(error),
                                         rd_kafka_topic_name(topic), record->timestamp_ms, err);
    rd_kafka_error_destroy(error);
    return false;
}

static void report_batch_failure(const struct producer *producer, rd_kafka_event_t *event,
                                 const rd_kafka_message_t *first,
                                 const struct producer_report_handlers *handlers)
{
    struct error err;
    const char *topic_name = rd_kafka_topic_name(first->rkt);
    /* The cause of a purge has its own report, but a transaction's failure is only logged. */
    if (first->err == RD_KAFKA_RESP_ERR__PURGE_QUEUE ||
        first->err == RD_KAFKA_RESP_ERR__PURGE_INFLIGHT) {
        error_write(&err, ERROR_UNAVAILABLE,
                    "Kafka refused a transaction that writes to topic \"%s\"", topic_name);
        error_write_hint(&err, "An earlier log line has the cause. Check the Write ACL of each "
                               "topic in the transaction.");
        handlers->on_client_error(handlers->context, &err, true);
        return;
    }
    const rd_kafka_message_t *cause = first;
    while (cause && (int)cause->err == ERROR_CODE_INVALID_DIFFERENT_RECORD)
        cause = rd_kafka_event_message_next(event);
    cause = cause ? cause : first;
    struct batch_failure failure = {
        .first_sequence_number = (uintptr_t)cause->_private,
        .error_code = classify_produce_error(producer, cause->err, topic_name,
                                             rd_kafka_message_timestamp(cause, nullptr), &err),
    };
    bool is_cause_named = cause != first;
    for (const rd_kafka_message_t *next = cause; next; next = rd_kafka_event_message_next(event)) {
        failure.batch_bytes += next->len + next->key_len;
        failure.last_sequence_number = (uintptr_t)next->_private;
        is_cause_named |= (int)next->err == ERROR_CODE_INVALID_DIFFERENT_RECORD;
    }
    if (is_cause_named)
        failure.last_sequence_number = failure.first_sequence_number;
    handlers->on_batch_failure(handlers->context, &failure, &err);
}

static void report_batch(const struct producer *producer, rd_kafka_event_t *event,
                         const struct producer_report_handlers *handlers)
{
    size_t remaining_count = rd_kafka_event_message_count(event);
    for (const rd_kafka_message_t *message; (message = rd_kafka_event_message_next(event));) {
        /* librdkafka infers a success with no offset, and can be wrong: see partition_queues.h. */
        if (message->err || message->offset < 0) {
            report_batch_failure(producer, event, message, handlers);
            return;
        }
        const struct record_ack ack = {.sequence_number = (uintptr_t)message->_private,
                                       .partition = message->partition,
                                       .is_last_in_batch = --remaining_count == 0,
                                       .offset = message->offset};
        handlers->on_ack(handlers->context, &ack);
    }
}

static void report_client_error(const struct producer *producer, rd_kafka_t *client,
                                rd_kafka_event_t *event,
                                const struct producer_report_handlers *handlers)
{
    struct error err;
    char detail[512];
    rd_kafka_resp_err_t fatal_code = rd_kafka_fatal_error(client, detail, sizeof(detail));
    if (fatal_code)
        kafka_describe_error(producer->config, fatal_code, detail, &err);
    else
        kafka_client_describe_error(client, rd_kafka_event_error(event),
                                    rd_kafka_event_error_string(event), &err);
    /* A setup error is fatal too, since only a new producer reads the credentials again. */
    handlers->on_client_error(handlers->context, &err, fatal_code || err.kind == ERROR_SETUP);
}

void producer_set_wakeup_fd(struct producer *producer, int event_fd)
{
    const uint64_t one = 1;
    for (size_t i = 0; i < producer->client_count; i++)
        rd_kafka_queue_io_event_enable(producer->queues[i], event_fd, &one, sizeof(one));
}

void producer_poll_reports(struct producer *producer,
                           const struct producer_report_handlers *handlers)
{
    for (size_t i = 0; i < producer->client_count; i++) {
        for (rd_kafka_event_t *event; (event = rd_kafka_queue_poll(producer->queues[i], 0));) {
            if (rd_kafka_event_type(event) == RD_KAFKA_EVENT_DR)
                report_batch(producer, event, handlers);
            else if (rd_kafka_event_type(event) == RD_KAFKA_EVENT_ERROR)
                report_client_error(producer, producer->clients[i], event, handlers);
            rd_kafka_event_destroy(event);
        }
        int throttle_ms = kafka_client_take_throttle_ms(producer->clients[i]);
        if (throttle_ms > 0)
            handlers->on_throttle(handlers->context, throttle_ms);
    }
}

/* Returns true if `error` is nullptr. Otherwise converts it into `err`, and destroys it. */
static bool check_result(const struct producer *producer, rd_kafka_error_t *error,
                         const char *operation, struct error *err)
{
    if (!error)
        return true;
    kafka_describe_error(producer->config, rd_kafka_error_code(error), rd_kafka_error_string(error),
                         err);
    rd_kafka_error_destroy(error);
    return error_add_prefix(err, "could not %s", operation);
}

/* Repeats `call` while its error is retriable, at most `max_attempts` times in all. */
static rd_kafka_error_t *call_with_retries(struct producer *producer, size_t index,
                                           rd_kafka_error_t *(*call)(rd_kafka_t *, int),
                                           unsigned max_attempts)
{
    rd_kafka_error_t *error = call(producer->clients[index], REQUEST_TIMEOUT_MS);
    while (error && rd_kafka_error_is_retriable(error) && !producer->is_cancelled &&
           --max_attempts > 0) {
        rd_kafka_error_destroy(error);
        error = call(producer->clients[index], REQUEST_TIMEOUT_MS);
    }
    return error;
}

static bool begin_transaction(struct producer *producer, size_t index, struct error *err)
{
    producer->has_uncommitted_records[index] = false;
    return check_result(producer, rd_kafka_begin_transaction(producer->clients[index]),
                        "begin a Kafka transaction", err);
}

static enum producer_init_status fence_previous_producers(struct producer *producer,
                                                          struct error *err)
{
    /* Every relay fences and commits with the first id first, so only one relay can proceed. */
    for (size_t i = producer->fenced_client_count; i < producer->client_count; i++) {
        rd_kafka_error_t *error =
            call_with_retries(producer, i, rd_kafka_init_transactions, MAX_FENCING_ATTEMPTS);
        if (error && rd_kafka_error_is_retriable(error)) {
            error_write(err, ERROR_UNAVAILABLE,
                        "Kafka's transaction coordinator is not available: %s",
                        rd_kafka_error_string(error));
            error_write_hint(err, "Check that topic __transaction_state exists and has leaders. "
                                  "Creating it takes as many brokers as their setting "
                                  "transaction.state.log.replication.factor says.");
            rd_kafka_error_destroy(error);
            return PRODUCER_INIT_RETRIABLE;
        }
        if (!check_result(producer, error, "initialize Kafka transactions", err) ||
            !begin_transaction(producer, i, err))
            return PRODUCER_INIT_FAILED;
        producer->fenced_client_count++;
    }
    return PRODUCER_INIT_OK;
}

enum producer_init_status producer_initialize(struct producer *producer,
                                              struct producer_init_result *result,
                                              struct error *err)
{
    const struct config *config = producer->config;
    rd_kafka_t *client = producer->clients[0];
    *result = (struct producer_init_result){
        .max_batch_bytes = producer->max_batch_bytes,
        .is_compressed = producer->is_compressed,
        .transaction_timeout_ms = producer->transaction_timeout_ms,
    };
    AUTO(kafka_metadata)
    const rd_kafka_metadata_t *metadata = admin_fetch_metadata(client, nullptr, err);
    if (!metadata ||
        (config->delivery.dead_letter_topic &&
         !admin_ensure_compacted_topic(client, config, config->delivery.dead_letter_topic,
                                       "--dead-letter-topic", &result->max_dead_letter_bytes, err)))
        return err->kind == ERROR_UNAVAILABLE ? PRODUCER_INIT_RETRIABLE : PRODUCER_INIT_FAILED;

    get_cluster_id(producer, producer->cluster_id);
    memcpy(result->cluster_id, producer->cluster_id, CLUSTER_ID_SIZE);
    if (!producer->transactional_id)
        return PRODUCER_INIT_OK;
    if (!admin_ensure_compacted_topic(client, config, config->delivery.checkpoint_topic,
                                      "--checkpoint-topic", nullptr, err))
        return PRODUCER_INIT_FAILED;
    enum producer_init_status status = fence_previous_producers(producer, err);
    if (status == PRODUCER_INIT_OK &&
        !checkpoint_read(config, producer->transactional_id, &result->checkpoint, err))
        return PRODUCER_INIT_FAILED;
    return status;
}

void producer_switch_transaction(struct producer *producer)
{
    producer->active_index = !producer->active_index;
}

bool producer_commit_transaction(struct producer *producer, struct error *err)
{
    size_t index = !producer->active_index;
    rd_kafka_error_t *error =
        call_with_retries(producer, index, rd_kafka_commit_transaction, UINT32_MAX);
    return check_result(producer, error, "commit a Kafka transaction", err) &&
           begin_transaction(producer, index, err);
}
