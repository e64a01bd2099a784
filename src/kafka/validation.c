/* Event topics are known only from the --topic template, so those that match it are checked. */
#include "walpost/kafka/validation.h"

#include "walpost/kafka/acl_probe.h"
#include "walpost/kafka/admin.h"
#include "walpost/kafka/checkpoint.h"
#include "walpost/kafka/client_config.h"
#include "walpost/util/buffer.h"

#include <fnmatch.h>

static constexpr int MAX_TOPICS = 100;
static constexpr int REQUEST_TIMEOUT_MS = 10'000;

struct kafka_validation {
    const struct config *config;
    struct diagnostics *diagnostics;
    bool is_full_check;
    rd_kafka_t *client;
    int broker_count;

    /*
     * Existing topics that `run` may write to. It certainly writes to the first
     * `required_topic_count`; the others only match the --topic template.
     */
    struct string_list topics;
    size_t required_topic_count;
    struct {
        int replica_count; /* the minimum over the partitions, as is `in_sync_count` */
        int in_sync_count;
    } replication[MAX_TOPICS];
};

static void add_topic(struct kafka_validation *validation, const rd_kafka_metadata_topic_t *topic)
{
    size_t index = validation->topics.count;
    for (size_t i = 0; i < index; i++)
        if (strcmp(validation->topics.items[i], topic->topic) == 0)
            return;
    if (index == MAX_TOPICS || topic->partition_cnt == 0)
        return;
    string_list_add(&validation->topics, topic->topic);
    for (int i = 0; i < topic->partition_cnt; i++) {
        const rd_kafka_metadata_partition_t *partition = &topic->partitions[i];
        if (i == 0 || partition->replica_cnt < validation->replication[index].replica_count)
            validation->replication[index].replica_count = partition->replica_cnt;
        if (i == 0 || partition->isr_cnt < validation->replication[index].in_sync_count)
            validation->replication[index].in_sync_count = partition->isr_cnt;
    }
}

/* Adds the topic to `validation`, and returns the error code in its metadata. */
static rd_kafka_resp_err_t fetch_topic_metadata(struct kafka_validation *validation,
                                                const char *name)
{
    struct error err;
    AUTO(kafka_topic)
    rd_kafka_topic_t *topic = rd_kafka_topic_new(validation->client, name, nullptr);
    AUTO(kafka_metadata)
    const rd_kafka_metadata_t *metadata =
        topic ? admin_fetch_metadata(validation->client, topic, &err) : nullptr;
    if (!metadata || metadata->topic_cnt != 1)
        return RD_KAFKA_RESP_ERR__TRANSPORT;
    add_topic(validation, &metadata->topics[0]);
    validation->required_topic_count = validation->topics.count;
    return metadata->topics[0].err;
}

static void check_compacted_topic(struct kafka_validation *validation, const char *topic,
                                  const char *flag)
{
    struct error err;
    if (validation->is_full_check &&
        !admin_validate_compacted_topic(validation->client, validation->config, topic, flag, &err))
        diagnostics_add(validation->diagnostics, &err);
    fetch_topic_metadata(validation, topic);
}

/* Returns --topic as a glob pattern, or nullptr if it does not constrain topic names. */
static char *build_topic_pattern(const struct record_options *options)
{
    AUTO(buffer) struct buffer pattern = {};
    for (const char *cursor = options->topic; *cursor; cursor++) {
        const char *closing_brace = *cursor == '{' ? strchr(cursor, '}') : nullptr;
        buffer_append(&pattern, closing_brace ? "*" : cursor, 1);
        cursor = closing_brace ? closing_brace : cursor;
    }
    bool is_selective =
        strspn(buffer_get_string(&pattern), "*._-") < pattern.size && !options->topic_regex;
    return is_selective ? buffer_take_string(&pattern) : nullptr;
}

static size_t add_matching_topics(struct kafka_validation *validation, const char *pattern)
{
    AUTO(kafka_metadata) const rd_kafka_metadata_t *metadata = nullptr;
    rd_kafka_resp_err_t code =
        rd_kafka_metadata(validation->client, 1, nullptr, &metadata, REQUEST_TIMEOUT_MS);
    if (code) {
        struct error err;
        kafka_client_describe_error(validation->client, code, nullptr, &err);
        diagnostics_add(validation->diagnostics, &err);
        return SIZE_MAX;
    }
    size_t count = 0;
    for (int i = 0; i < metadata->topic_cnt; i++) {
        if (fnmatch(pattern, metadata->topics[i].topic, 0) == 0) {
            add_topic(validation, &metadata->topics[i]);
            count++;
        }
    }
    return count;
}

/* Validates the creation of an example topic that matches `pattern`. */
static void check_topic_creation(struct kafka_validation *validation, const char *pattern)
{
    AUTO(buffer) struct buffer example = {};
    for (const char *cursor = pattern; *cursor; cursor++)
        buffer_printf(&example, "%.*s", *cursor == '*' ? 7 : 1,
                      *cursor == '*' ? "example" : cursor);
    struct error err;
    char *name = buffer_get_string(&example);
    if (!admin_validate_create_topics(validation->client, validation->config,
                                      &(struct string_list){&name, 1}, &err)) {
        error_write_prefix(&err, "--create-topics");
        diagnostics_add(validation->diagnostics, &err);
    }
}

static void check_event_topics(struct kafka_validation *validation)
{
    AUTO(string) char *pattern = build_topic_pattern(&validation->config->record);
    if (!pattern)
        return;
    struct error err;
    bool is_literal = !strchr(pattern, '*');
    rd_kafka_resp_err_t code =
        is_literal ? fetch_topic_metadata(validation, pattern) : RD_KAFKA_RESP_ERR_NO_ERROR;
    bool is_missing = is_literal ? code == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART
                                 : add_matching_topics(validation, pattern) == 0;
    if (!validation->is_full_check)
        return;
    if (code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED) {
        error_write(&err, ERROR_SETUP, "cannot write to topic \"%s\": the Write ACL is missing",
                    pattern);
        admin_set_acl_hint("Write", pattern, &err);
        diagnostics_add(validation->diagnostics, &err);
    } else if (validation->config->kafka.create_topics && (is_missing || !is_literal)) {
        check_topic_creation(validation, pattern);
    } else if (is_missing) {
        error_write_warning(&err, "no topic \"%s\" exists that walpost may see", pattern);
        error_write_hint(&err,
                         "Unless the brokers create topics on first use, events will wait. "
                         "Pass --create-topics, or: kafka-topics.sh --bootstrap-server BROKER "
                         "--create --topic TOPIC");
        diagnostics_add(validation->diagnostics, &err);
    }
}

enum durability_issue {
    DURABILITY_UNDER_MIN_ISR,
    DURABILITY_MIN_ISR_ABOVE_REPLICAS,
    DURABILITY_SINGLE_REPLICA,
    DURABILITY_MIN_ISR_ONE,
    DURABILITY_UNCLEAN_ELECTION,
    DURABILITY_ISSUE_COUNT,
};

#define ALTER_CONFIG_COMMAND "kafka-configs.sh --bootstrap-server BROKER --alter --add-config "

static const struct {
    enum severity severity;
    const char *description;
    const char *command; /* to be followed by the topic */
} durability_issues[] = {
    [DURABILITY_UNDER_MIN_ISR] = {.severity = SEVERITY_ERROR,
                                  .description =
                                      "has fewer replicas in sync than min.insync.replicas, and so "
                                      "rejects all writes",
                                  .command =
                                      "Start the brokers that are missing from: kafka-topics.sh "
                                      "--bootstrap-server BROKER --describe"},
    [DURABILITY_MIN_ISR_ABOVE_REPLICAS] =
        {.severity = SEVERITY_WARNING,
         .description = "has fewer replicas than min.insync.replicas, so some "
                        "brokers refuse all writes",
         .command = "Add replicas, or: " ALTER_CONFIG_COMMAND "min.insync.replicas=1"},
    [DURABILITY_SINGLE_REPLICA] =
        {.severity = SEVERITY_WARNING,
         .description = "has one replica, so acknowledged events are lost with one disk",
         .command = "Add replicas with kafka-reassign-partitions.sh. To see them: "
                    "kafka-topics.sh --bootstrap-server BROKER --describe"},
    [DURABILITY_MIN_ISR_ONE] = {.severity = SEVERITY_WARNING,
                                .description =
                                    "has min.insync.replicas=1, so an acknowledged event may be "
                                    "on one broker only",
                                .command = "With three replicas: " ALTER_CONFIG_COMMAND
                                           "min.insync.replicas=2"},
    [DURABILITY_UNCLEAN_ELECTION] =
        {.severity = SEVERITY_WARNING,
         .description = "allows unclean leader elections, which can lose acknowledged "
                        "events",
         .command = "Run: " ALTER_CONFIG_COMMAND "unclean.leader.election.enable=false"},
};

static bool has_durability_issue(const struct kafka_validation *validation, size_t topic,
                                 const struct topic_config *settings, enum durability_issue issue)
{
    int replica_count = validation->replication[topic].replica_count;
    int64_t min_insync_replicas = settings->min_insync_replicas;
    switch (issue) {
    case DURABILITY_UNDER_MIN_ISR:
        return min_insync_replicas <= replica_count &&
               validation->replication[topic].in_sync_count < min_insync_replicas;
    case DURABILITY_MIN_ISR_ABOVE_REPLICAS:
        return min_insync_replicas > replica_count;
    case DURABILITY_SINGLE_REPLICA:
        return replica_count == 1 && validation->broker_count > 1;
    case DURABILITY_MIN_ISR_ONE:
        return replica_count > 1 && min_insync_replicas == 1;
    default:
        return replica_count > 1 && settings->allows_unclean_election;
    }
}

static char *format_topic_names(const char *first, size_t count)
{
    return count == 1 ? string_format("topic \"%s\"", first)
                      : string_format("topic \"%s\" (and %zu more)", first, count - 1);
}

static void check_durability(struct kafka_validation *validation)
{
    struct topic_config settings[MAX_TOPICS];
    struct error err;
    if (!admin_describe_topics(validation->client, &validation->topics, settings, &err)) {
        err.severity = SEVERITY_WARNING;
        error_write_prefix(&err, "could not read the topics' settings");
        diagnostics_add(validation->diagnostics, &err);
        return;
    }
    for (enum durability_issue issue = 0; issue < DURABILITY_ISSUE_COUNT; issue++) {
        size_t count = 0;
        const char *first = nullptr;
        for (size_t i = 0; i < validation->topics.count; i++)
            if (has_durability_issue(validation, i, &settings[i], issue) && count++ == 0)
                first = validation->topics.items[i];
        if (count == 0)
            continue;
        AUTO(string) char *subject = format_topic_names(first, count);
        error_write(&err, ERROR_UNAVAILABLE, "%s %s", subject,
                    durability_issues[issue].description);
        err.severity = durability_issues[issue].severity;
        error_write_hint(&err, "%s --topic %s", durability_issues[issue].command, first);
        diagnostics_add(validation->diagnostics, &err);
    }
}

static void check_write_acls(struct kafka_validation *validation)
{
    bool denied[MAX_TOPICS] = {};
    struct error err;
    if (!acl_probe_topic_writes(validation->config, &validation->topics, denied, &err)) {
        error_write_prefix(&err, "could not test the Write ACL");
        diagnostics_add(validation->diagnostics, &err);
        return;
    }
    /* A pattern can also match the topics of other applications. */
    bool has_writable_match = false;
    for (size_t i = validation->required_topic_count; i < validation->topics.count; i++)
        has_writable_match |= !denied[i];
    for (size_t i = 0; i < validation->topics.count; i++) {
        if (!denied[i])
            continue;
        const char *name = validation->topics.items[i];
        error_write(&err, ERROR_SETUP, "cannot write to topic \"%s\": the Write ACL is missing",
                    name);
        if (i >= validation->required_topic_count && has_writable_match)
            err.severity = SEVERITY_WARNING;
        admin_set_acl_hint("Write", name, &err);
        diagnostics_add(validation->diagnostics, &err);
    }
}

static void check_acls(struct kafka_validation *validation)
{
    const struct config *config = validation->config;
    struct error err;
    if (!config->delivery.exactly_once && !acl_probe_idempotence(config, &err))
        diagnostics_add(validation->diagnostics, &err);
    if (!acl_probe_is_supported(validation->client)) {
        error_write_warning(&err,
                            "the Write ACLs were not tested, since this may not be Apache Kafka");
        error_write_hint(&err,
                         "`walpost run` reports a missing ACL, and retries until it is granted.");
        diagnostics_add(validation->diagnostics, &err);
        return;
    }
    if (validation->topics.count > 0)
        check_write_acls(validation);
    if (config->delivery.exactly_once && !acl_probe_transactions(config, &err))
        diagnostics_add(validation->diagnostics, &err);
}

/* Whether the default mode could write its checkpoint. A search tests the Read ACL. */
static bool validate_optional_checkpoint_topic(const struct kafka_validation *validation,
                                               struct error *err)
{
    const struct config *config = validation->config;
    char *name = config->delivery.checkpoint_topic;
    if (!admin_validate_compacted_topic(validation->client, config, name, "--checkpoint-topic",
                                        err))
        return false;
    const struct string_list names = {&name, 1};
    struct topic_config settings;
    if (!admin_describe_topics(validation->client, &names, &settings, err))
        return false;
    if (settings.error_code || !acl_probe_is_supported(validation->client))
        return true;
    bool is_denied = false;
    if (!acl_probe_topic_writes(config, &names, &is_denied, err) || !is_denied)
        return true;
    error_write(err, ERROR_SETUP, "cannot write to topic \"%s\": the Write ACL is missing", name);
    return admin_set_acl_hint("Write", name, err);
}

/* Against Kafka 4 the connection has already failed, with a hint of its own. */
static void check_library_version(struct kafka_validation *validation)
{
    AUTO(string)
    char *mechanism = client_config_get_value(rd_kafka_conf(validation->client), "sasl.mechanism");
    if (!strstr(mechanism, "SCRAM") || rd_kafka_version() >= KAFKA_MIN_SCRAM_VERSION)
        return;
    struct error err;
    error_write_warning(&err, "librdkafka %s is too old for SCRAM with Kafka 4",
                        rd_kafka_version_str());
    error_write_hint(&err, "Install 2.6.1 or newer before the brokers are upgraded.");
    diagnostics_add(validation->diagnostics, &err);
}

/* Returns false if no broker responded. `checkpoint_refusal` is nullptr at startup. */
static bool validate_cluster(const struct config *config, struct error *checkpoint_refusal,
                             struct diagnostics *diagnostics)
{
    bool is_full_check = checkpoint_refusal != nullptr;
    struct error err;
    AUTO(kafka_client) rd_kafka_t *client = kafka_consumer_new(config, "read_uncommitted", &err);
    AUTO(kafka_metadata)
    const rd_kafka_metadata_t *cluster =
        client ? admin_fetch_metadata(client, nullptr, &err) : nullptr;
    if (!cluster) {
        if (is_full_check)
            diagnostics_add(diagnostics, &err);
        return false;
    }
    struct kafka_validation validation = {.config = config,
                                          .diagnostics = diagnostics,
                                          .is_full_check = is_full_check,
                                          .client = client,
                                          .broker_count = cluster->broker_cnt};
    check_library_version(&validation);
    if (config->delivery.dead_letter_topic)
        check_compacted_topic(&validation, config->delivery.dead_letter_topic,
                              "--dead-letter-topic");
    if (config->delivery.exactly_once)
        check_compacted_topic(&validation, config->delivery.checkpoint_topic, "--checkpoint-topic");
    else if (is_full_check && !validate_optional_checkpoint_topic(&validation, &err))
        *checkpoint_refusal = err;
    check_event_topics(&validation);
    if (validation.topics.count > 0)
        check_durability(&validation);
    if (is_full_check)
        check_acls(&validation);
    string_list_deinit(&validation.topics);
    return true;
}

void kafka_validate_cluster(const struct config *config, const struct checkpoint_query *query,
                            struct checkpoint_search_result *result,
                            struct diagnostics *diagnostics)
{
    struct error err = {};
    if (!validate_cluster(config, &err, diagnostics))
        return;
    bool is_exactly_once = config->delivery.exactly_once;
    if (query->relay_id && (!is_exactly_once || query->needs_baseline) && err.kind == ERROR_NONE &&
        checkpoint_search(config, query, result, &err))
        err.kind = ERROR_NONE;
    if (is_exactly_once) {
        if (!checkpoint_read_unfenced(config, query->relay_id, &result->checkpoint, &err))
            diagnostics_add(diagnostics, &err);
    } else if (err.kind != ERROR_NONE) {
        checkpoint_describe_refusal(config, query->needs_baseline, &err);
        diagnostics_add(diagnostics, &err);
    }
}

void kafka_validate_at_startup(const struct config *config, struct diagnostics *diagnostics)
{
    validate_cluster(config, nullptr, diagnostics);
}
