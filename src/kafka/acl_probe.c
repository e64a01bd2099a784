/* Each probe has its own producer, and sends nothing that a broker would store. */
#include "walpost/kafka/acl_probe.h"

#include "walpost/kafka/admin.h"
#include "walpost/system/clock.h"

#include <string.h>

static constexpr int REQUEST_TIMEOUT_MS = 15'000;
static constexpr int CLUSTER_ID_LENGTH = 22;

/* Apache Kafka's cluster id is a UUID in base64. Other brokers have names of their own. */
bool acl_probe_is_supported(rd_kafka_t *client)
{
    char *id = rd_kafka_clusterid(client, REQUEST_TIMEOUT_MS);
    bool is_apache_kafka = id && strlen(id) == CLUSTER_ID_LENGTH && !strpbrk(id, ".:/ ") &&
                           strchr("AQgw", id[CLUSTER_ID_LENGTH - 1]);
    if (id)
        rd_kafka_mem_free(client, id);
    return is_apache_kafka;
}

static bool send_invalid_record(rd_kafka_t *client, const char *name, bool *denied,
                                struct error *err)
{
    AUTO(kafka_topic) rd_kafka_topic_t *topic = rd_kafka_topic_new(client, name, nullptr);
    AUTO(kafka_metadata)
    const rd_kafka_metadata_t *metadata = admin_fetch_metadata(client, topic, err);
    if (!metadata)
        return false;
    return rd_kafka_produce(topic, 0, 0, nullptr, 0, nullptr, 0, denied) == 0 ||
           kafka_client_describe_error(client, rd_kafka_last_error(), nullptr, err);
}

static bool wait_for_rejections(rd_kafka_t *client, size_t count, struct error *err)
{
    AUTO(kafka_queue) rd_kafka_queue_t *queue = rd_kafka_queue_get_main(client);
    while (count > 0) {
        /* message.timeout.ms guarantees a delivery report for each record. */
        AUTO(kafka_event) rd_kafka_event_t *event = rd_kafka_queue_poll(queue, -1);
        const rd_kafka_message_t *report;
        while (rd_kafka_event_type(event) == RD_KAFKA_EVENT_DR &&
               (report = rd_kafka_event_message_next(event))) {
            bool *denied = report->_private;
            *denied = report->err == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
            if (!*denied && report->err != RD_KAFKA_RESP_ERR_INVALID_REQUIRED_ACKS)
                return kafka_client_describe_error(client, report->err, nullptr, err);
            count--;
        }
    }
    return true;
}

bool acl_probe_topic_writes(const struct config *config, const struct string_list *topics,
                            bool *denied, struct error *err)
{
    rd_kafka_conf_t *conf = kafka_conf_new(config, RD_KAFKA_PRODUCER, err);
    if (!conf)
        return false;
    /* The protocol allows only -1, 0 and 1. */
    kafka_conf_disable_idempotence(conf, "2");
    AUTO(kafka_client) rd_kafka_t *client = kafka_client_new(config, RD_KAFKA_PRODUCER, conf, err);
    if (!client)
        return false;
    size_t sent_count = 0;
    while (sent_count < topics->count &&
           send_invalid_record(client, topics->items[sent_count], &denied[sent_count], err))
        sent_count++;
    return sent_count == topics->count && wait_for_rejections(client, sent_count, err);
}

bool acl_probe_transactions(const struct config *config, struct error *err)
{
    rd_kafka_conf_t *conf = kafka_conf_new(config, RD_KAFKA_PRODUCER, err);
    if (!conf)
        return false;
    /* No relay has this id, and a broker allows no transaction of 23 days. */
    rd_kafka_conf_set(conf, "transactional.id", KAFKA_TRANSACTIONAL_PREFIX "-check", nullptr, 0);
    rd_kafka_conf_set(conf, "transaction.timeout.ms", "2000000000", nullptr, 0);
    AUTO(kafka_client) rd_kafka_t *client = kafka_client_new(config, RD_KAFKA_PRODUCER, conf, err);
    if (!client)
        return false;
    rd_kafka_error_t *failure = rd_kafka_init_transactions(client, REQUEST_TIMEOUT_MS);
    if (!failure)
        return true;
    rd_kafka_resp_err_t code = rd_kafka_error_code(failure);
    rd_kafka_error_destroy(failure);
    if (code == RD_KAFKA_RESP_ERR_INVALID_TRANSACTION_TIMEOUT)
        return true;
    kafka_client_describe_error(client, code, nullptr, err);
    if (err->kind == ERROR_SETUP)
        return false;
    error_write(err, ERROR_UNAVAILABLE, "Kafka's transaction coordinator did not respond: %s",
                rd_kafka_err2str(code));
    return error_set_hint(err, "With fewer than three brokers, lower their "
                               "transaction.state.log.replication.factor and "
                               "transaction.state.log.min.isr.");
}

bool acl_probe_idempotence(const struct config *config, struct error *err)
{
    rd_kafka_conf_t *conf = kafka_conf_new(config, RD_KAFKA_PRODUCER, err);
    if (!conf)
        return false;
    /* Only the statistics show that a producer id was assigned. */
    rd_kafka_conf_set(conf, "statistics.interval.ms", "20", nullptr, 0);
    AUTO(kafka_client) rd_kafka_t *client = kafka_client_new(config, RD_KAFKA_PRODUCER, conf, err);
    if (!client)
        return false;
    AUTO(kafka_queue) rd_kafka_queue_t *queue = rd_kafka_queue_get_main(client);
    int64_t deadline_us = clock_get_monotonic_us() + REQUEST_TIMEOUT_MS * MILLISECOND_US;
    while (clock_get_monotonic_us() < deadline_us) {
        AUTO(kafka_event) rd_kafka_event_t *event = rd_kafka_queue_poll(queue, REQUEST_TIMEOUT_MS);
        char reason[512];
        rd_kafka_resp_err_t code = rd_kafka_fatal_error(client, reason, sizeof(reason));
        if (code)
            return kafka_describe_error(config, code, reason, err);
        if (rd_kafka_event_type(event) == RD_KAFKA_EVENT_STATS &&
            strstr(rd_kafka_event_stats(event), "\"Assigned\""))
            return true;
    }
    error_write(err, ERROR_UNAVAILABLE, "Kafka assigned no producer id within %d ms",
                REQUEST_TIMEOUT_MS);
    return error_set_hint(err, "Check that the cluster's controller is running. An idempotent "
                               "producer cannot send without an id.");
}
