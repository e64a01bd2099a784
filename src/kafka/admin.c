/* Each request has its own result queue, so any thread may send one. */
#include "walpost/kafka/admin.h"

#include "walpost/observability/log.h"
#include "walpost/system/backoff.h"
#include "walpost/system/clock.h"

#include <string.h>
#include <unistd.h>

static constexpr int REQUEST_TIMEOUT_MS = 10'000;
static constexpr int POLL_TIMEOUT_MS = 250;
static constexpr int NEW_TOPIC_MAX_ATTEMPTS = 15;

DEFINE_AUTO(options, rd_kafka_AdminOptions_t *, rd_kafka_AdminOptions_destroy)

void admin_sleep_before_retry(unsigned attempt_count)
{
    usleep((useconds_t)backoff_compute(10'000, 640'000, attempt_count));
}

bool admin_set_acl_hint(const char *operation, const char *topic, struct error *err)
{
    return error_set_hint(err, "Grant it: " KAFKA_ACL_COMMAND "%s --topic %s", operation, topic);
}

const rd_kafka_metadata_t *admin_fetch_metadata(rd_kafka_t *client, rd_kafka_topic_t *topic,
                                                struct error *err)
{
    int64_t deadline_us = clock_get_monotonic_us() + REQUEST_TIMEOUT_MS * MILLISECOND_US;
    for (unsigned attempt_count = 0;; attempt_count++) {
        const rd_kafka_metadata_t *metadata = nullptr;
        /*
         * Short at first, to detect an authentication failure early; then enough for high latency.
         */
        int timeout_ms =
            (int)backoff_compute(POLL_TIMEOUT_MS, INT64_C(16) * POLL_TIMEOUT_MS, attempt_count / 2);
        rd_kafka_resp_err_t code = rd_kafka_metadata(client, 0, topic, &metadata, timeout_ms);
        if (!code)
            return metadata;
        if (kafka_client_has_auth_failure(client) || clock_get_monotonic_us() > deadline_us) {
            kafka_client_describe_error(client, code, nullptr, err);
            return nullptr;
        }
        admin_sleep_before_retry(attempt_count / 2);
    }
}

static rd_kafka_AdminOptions_t *options_new(rd_kafka_t *client, rd_kafka_admin_op_t operation)
{
    rd_kafka_AdminOptions_t *options = rd_kafka_AdminOptions_new(client, operation);
    rd_kafka_AdminOptions_set_request_timeout(options, REQUEST_TIMEOUT_MS, nullptr, 0);
    return options;
}

static rd_kafka_event_t *wait_for_result(rd_kafka_t *client, rd_kafka_queue_t *queue,
                                         struct error *err)
{
    rd_kafka_event_t *event;
    while (!(event = rd_kafka_queue_poll(queue, POLL_TIMEOUT_MS))) {
        if (kafka_client_has_auth_failure(client)) {
            kafka_client_describe_error(client, RD_KAFKA_RESP_ERR__TIMED_OUT, nullptr, err);
            return nullptr;
        }
    }
    if (!rd_kafka_event_error(event))
        return event;
    kafka_client_describe_error(client, rd_kafka_event_error(event), nullptr, err);
    rd_kafka_event_destroy(event);
    return nullptr;
}

static const char *get_config_value(const rd_kafka_ConfigResource_t *resource, const char *name)
{
    size_t count;
    const rd_kafka_ConfigEntry_t **entries = rd_kafka_ConfigResource_configs(resource, &count);
    for (size_t i = 0; i < count; i++)
        if (strcmp(rd_kafka_ConfigEntry_name(entries[i]), name) == 0 &&
            rd_kafka_ConfigEntry_value(entries[i]))
            return rd_kafka_ConfigEntry_value(entries[i]);
    return "";
}

static int64_t get_config_integer(const rd_kafka_ConfigResource_t *resource, const char *name)
{
    return strtoll(get_config_value(resource, name), nullptr, 10);
}

static struct topic_config parse_topic_config(const rd_kafka_ConfigResource_t *resource)
{
    if (rd_kafka_ConfigResource_error(resource))
        return (struct topic_config){.error_code = rd_kafka_ConfigResource_error(resource)};
    const char *policy = get_config_value(resource, "cleanup.policy");
    return (struct topic_config){
        .max_message_bytes = (size_t)get_config_integer(resource, "max.message.bytes"),
        .min_insync_replicas = get_config_integer(resource, "min.insync.replicas"),
        .allows_unclean_election =
            strcmp(get_config_value(resource, "unclean.leader.election.enable"), "true") == 0,
        .is_compacted = strstr(policy, "compact") != nullptr,
        .has_retention_limit =
            strstr(policy, "delete") && (get_config_integer(resource, "retention.ms") >= 0 ||
                                         get_config_integer(resource, "retention.bytes") >= 0),
    };
}

bool admin_describe_topics(rd_kafka_t *client, const struct string_list *topic_names,
                           struct topic_config *topic_config, struct error *err)
{
    rd_kafka_ConfigResource_t **resources = memory_new(topic_names->count, sizeof(void *));
    for (size_t i = 0; i < topic_names->count; i++) {
        resources[i] = rd_kafka_ConfigResource_new(RD_KAFKA_RESOURCE_TOPIC, topic_names->items[i]);
        topic_config[i] = (struct topic_config){.error_code = RD_KAFKA_RESP_ERR__BAD_MSG};
    }
    AUTO(kafka_queue) rd_kafka_queue_t *queue = rd_kafka_queue_new(client);
    AUTO(options)
    rd_kafka_AdminOptions_t *options = options_new(client, RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS);
    rd_kafka_DescribeConfigs(client, resources, topic_names->count, options, queue);
    rd_kafka_ConfigResource_destroy_array(resources, topic_names->count);
    free(resources);

    AUTO(kafka_event) rd_kafka_event_t *event = wait_for_result(client, queue, err);
    if (!event)
        return false;
    size_t count;
    const rd_kafka_ConfigResource_t **results = rd_kafka_DescribeConfigs_result_resources(
        rd_kafka_event_DescribeConfigs_result(event), &count);
    /* librdkafka keeps the order of the request. */
    for (size_t i = 0; i < count && i < topic_names->count; i++)
        if (strcmp(rd_kafka_ConfigResource_name(results[i]), topic_names->items[i]) == 0)
            topic_config[i] = parse_topic_config(results[i]);
    return true;
}

static bool describe_topic(rd_kafka_t *client, const char *topic, struct topic_config *topic_config,
                           struct error *err)
{
    AUTO(string) char *name = string_copy(topic);
    return admin_describe_topics(client, &(struct string_list){&name, 1}, topic_config, err);
}

struct create_request {
    const struct string_list *names;
    int64_t partition_count;
    int64_t replication_factor;
    const struct string_pair_list *configs;
    bool validate_only;             /* the broker creates nothing */
    rd_kafka_resp_err_t error_code; /* output: the broker's first error */
};

static rd_kafka_NewTopic_t *build_new_topic(const struct create_request *request, const char *name,
                                            struct error *err)
{
    char reason[256];
    rd_kafka_NewTopic_t *topic =
        rd_kafka_NewTopic_new(name, (int)request->partition_count, (int)request->replication_factor,
                              reason, sizeof(reason));
    if (!topic) {
        error_write(err, ERROR_USAGE, "cannot create topic \"%s\": %s", name, reason);
        return nullptr;
    }
    for (size_t i = 0; i < request->configs->count; i++)
        rd_kafka_NewTopic_set_config(topic, request->configs->items[i].key,
                                     request->configs->items[i].value);
    return topic;
}

static bool report_create_error(const rd_kafka_topic_result_t *result, struct error *err)
{
    const char *name = rd_kafka_topic_result_name(result);
    rd_kafka_resp_err_t code = rd_kafka_topic_result_error(result);
    const char *reason = rd_kafka_topic_result_error_string(result);
    error_write(err, ERROR_SETUP, "cannot create topic \"%s\": %s", name,
                reason && *reason ? reason : rd_kafka_err2str(code));
    switch (code) {
    case RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED:
    case RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED:
        error_write(err, ERROR_SETUP, "cannot create topic \"%s\": the Create ACL is missing",
                    name);
        return admin_set_acl_hint("Create", name, err);
    case RD_KAFKA_RESP_ERR_INVALID_PARTITIONS:
    case RD_KAFKA_RESP_ERR_INVALID_REPLICATION_FACTOR:
    case RD_KAFKA_RESP_ERR_INVALID_CONFIG:
    case RD_KAFKA_RESP_ERR_INVALID_REQUEST:
    case RD_KAFKA_RESP_ERR_POLICY_VIOLATION:
        return error_set_hint(err,
                              "Check --partitions, --replication-factor and --topic-config "
                              "against what the cluster allows, or create the topic yourself.");
    case RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION:
        return error_set_hint(err, "Choose another name. In topic names, '.' and '_' collide.");
    default:
        err->kind = ERROR_UNAVAILABLE;
        return false;
    }
}

static rd_kafka_event_t *
send_create_request(rd_kafka_t *client, const struct create_request *request, struct error *err)
{
    rd_kafka_NewTopic_t **topics = memory_new(request->names->count, sizeof(void *));
    size_t count = 0;
    while (count < request->names->count &&
           (topics[count] = build_new_topic(request, request->names->items[count], err)))
        count++;
    rd_kafka_event_t *event = nullptr;
    if (count == request->names->count) {
        AUTO(kafka_queue) rd_kafka_queue_t *queue = rd_kafka_queue_new(client);
        AUTO(options)
        rd_kafka_AdminOptions_t *options = options_new(client, RD_KAFKA_ADMIN_OP_CREATETOPICS);
        rd_kafka_AdminOptions_set_operation_timeout(options, REQUEST_TIMEOUT_MS - 1000, nullptr, 0);
        rd_kafka_AdminOptions_set_validate_only(options, request->validate_only, nullptr, 0);
        rd_kafka_CreateTopics(client, topics, count, options, queue);
        event = wait_for_result(client, queue, err);
    }
    rd_kafka_NewTopic_destroy_array(topics, count);
    free(topics);
    return event;
}

static bool create_topics(rd_kafka_t *client, struct create_request *request, struct error *err)
{
    request->error_code = RD_KAFKA_RESP_ERR_NO_ERROR;
    if (request->names->count == 0)
        return true;
    AUTO(kafka_event) rd_kafka_event_t *event = send_create_request(client, request, err);
    if (!event)
        return false;
    size_t count;
    const rd_kafka_topic_result_t **results =
        rd_kafka_CreateTopics_result_topics(rd_kafka_event_CreateTopics_result(event), &count);
    for (size_t i = 0; i < count; i++) {
        rd_kafka_resp_err_t code = rd_kafka_topic_result_error(results[i]);
        if (!code && !request->validate_only)
            log_info("created topic \"%s\"", rd_kafka_topic_result_name(results[i]));
        if (code && code != RD_KAFKA_RESP_ERR_TOPIC_ALREADY_EXISTS && !request->error_code) {
            request->error_code = code;
            report_create_error(results[i], err);
        }
    }
    return !request->error_code;
}

static struct create_request build_event_topics_request(const struct config *config,
                                                        const struct string_list *topic_names)
{
    return (struct create_request){.names = topic_names,
                                   .partition_count = config->kafka.partition_count,
                                   .replication_factor = config->kafka.replication_factor,
                                   .configs = &config->kafka.topic_configs};
}

bool admin_create_topics(rd_kafka_t *client, const struct config *config,
                         const struct string_list *topic_names, struct error *err)
{
    struct create_request request = build_event_topics_request(config, topic_names);
    return create_topics(client, &request, err);
}

bool admin_validate_create_topics(rd_kafka_t *client, const struct config *config,
                                  const struct string_list *topic_names, struct error *err)
{
    struct create_request request = build_event_topics_request(config, topic_names);
    request.validate_only = true;
    return create_topics(client, &request, err);
}

/*
 * Without --replication-factor, tries 3 replicas, 2, and the broker's default. The live brokers are
 * not counted, since a broker that is down can still be assigned a replica.
 */
static bool create_replicated_topic(rd_kafka_t *client, const struct config *config,
                                    struct create_request *request, struct error *err)
{
    request->replication_factor = config->kafka.replication_factor;
    if (request->replication_factor > 0)
        return create_topics(client, request, err);
    static constexpr int64_t factors[] = {3, 2, -1};
    for (size_t i = 0; i < ARRAY_LENGTH(factors); i++) {
        request->replication_factor = factors[i];
        if (create_topics(client, request, err))
            return true;
        if (err->kind != ERROR_SETUP)
            break;
    }
    return false;
}

static bool create_compacted_topic(rd_kafka_t *client, const struct config *config,
                                   const char *topic, bool validate_only, struct error *err)
{
    struct string_pair_list configs = {};
    string_pair_list_add(&configs, "cleanup.policy", "compact");
    for (size_t i = 0; i < config->kafka.topic_configs.count; i++)
        if (strcmp(config->kafka.topic_configs.items[i].key, "min.insync.replicas") == 0)
            string_pair_list_add(&configs, "min.insync.replicas",
                                 config->kafka.topic_configs.items[i].value);
    struct string_pair_list required_configs = {.count = configs.count};
    /* Kafka never compacts the newest segment, which by default is a week or a gigabyte long. */
    string_pair_list_add(&configs, "segment.bytes", "16777216");
    string_pair_list_add(&configs, "segment.ms", "3600000");
    required_configs.items = configs.items;

    AUTO(string) char *name = string_copy(topic);
    struct create_request request = {.names = &(struct string_list){&name, 1},
                                     .partition_count = 1,
                                     .configs = &configs,
                                     .validate_only = validate_only};
    bool is_created = create_replicated_topic(client, config, &request, err);
    /* Managed services enforce a minimum segment.bytes and segment.ms. */
    if (request.error_code == RD_KAFKA_RESP_ERR_POLICY_VIOLATION ||
        request.error_code == RD_KAFKA_RESP_ERR_INVALID_CONFIG) {
        request.configs = &required_configs;
        is_created = create_replicated_topic(client, config, &request, err);
    }
    string_pair_list_deinit(&configs);
    if (is_created || err->kind != ERROR_SETUP)
        return is_created;
    return error_set_hint(err,
                          "Create it: kafka-topics.sh --bootstrap-server BROKER --create --topic "
                          "%s --partitions 1 --config cleanup.policy=compact --config "
                          "segment.bytes=16777216",
                          topic);
}

static bool validate_compaction(const char *topic, const char *flag,
                                const struct topic_config *topic_config, struct error *err)
{
    if (topic_config->error_code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED) {
        error_write(err, ERROR_SETUP,
                    "cannot read cleanup.policy of topic \"%s\" (%s): the DescribeConfigs "
                    "ACL is missing",
                    topic, flag);
        return admin_set_acl_hint("DescribeConfigs", topic, err);
    }
    if (topic_config->error_code)
        return error_set(err, ERROR_UNAVAILABLE, "could not read the settings of topic \"%s\": %s",
                         topic, rd_kafka_err2str(topic_config->error_code));
    if (topic_config->is_compacted && !topic_config->has_retention_limit)
        return true;
    error_write(err, ERROR_SETUP, "topic \"%s\" (%s) must be compacted and never expire, but %s",
                topic, flag,
                topic_config->is_compacted ? "it expires records" : "it is not compacted");
    return error_set_hint(
        err,
        "Name a topic that does not exist, and walpost creates it. Or, if nothing "
        "else uses this one: kafka-configs.sh --bootstrap-server BROKER --alter "
        "--topic %s --add-config cleanup.policy=compact",
        topic);
}

bool admin_check_compaction(rd_kafka_t *client, const char *topic, const char *flag,
                            struct error *err)
{
    struct topic_config topic_config;
    return describe_topic(client, topic, &topic_config, err) &&
           validate_compaction(topic, flag, &topic_config, err);
}

static bool is_topic_missing(const struct topic_config *topic_config)
{
    return topic_config->error_code == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
}

static bool ensure_compacted_topic(rd_kafka_t *client, const struct config *config,
                                   const char *topic, const char *flag, size_t *max_message_bytes,
                                   struct error *err)
{
    bool validate_only = !max_message_bytes;
    struct topic_config topic_config;
    if (!describe_topic(client, topic, &topic_config, err))
        return false;
    if (is_topic_missing(&topic_config)) {
        if (!create_compacted_topic(client, config, topic, validate_only, err))
            return error_add_prefix(err, "%s", flag);
        if (validate_only)
            return true;
    }
    for (unsigned attempt_count = 0;
         is_topic_missing(&topic_config) && attempt_count < NEW_TOPIC_MAX_ATTEMPTS;
         attempt_count++) {
        admin_sleep_before_retry(attempt_count);
        if (!describe_topic(client, topic, &topic_config, err))
            return false;
    }
    /* If the broker reports no limit, assume approximately Kafka's default. */
    if (!validate_only)
        *max_message_bytes =
            topic_config.max_message_bytes ? topic_config.max_message_bytes : 1000000;
    return validate_compaction(topic, flag, &topic_config, err);
}

bool admin_ensure_compacted_topic(rd_kafka_t *client, const struct config *config,
                                  const char *topic, const char *flag, size_t *max_message_bytes,
                                  struct error *err)
{
    size_t ignored_max_bytes;
    return ensure_compacted_topic(client, config, topic, flag,
                                  max_message_bytes ? max_message_bytes : &ignored_max_bytes, err);
}

bool admin_validate_compacted_topic(rd_kafka_t *client, const struct config *config,
                                    const char *topic, const char *flag, struct error *err)
{
    return ensure_compacted_topic(client, config, topic, flag, nullptr, err);
}
