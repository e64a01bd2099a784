/*
 * Errors quote a property's key or value only if it cannot be part of a secret: a misplaced line
 * break makes a password parse as a key.
 */
#include "walpost/kafka/client_config.h"

#include "walpost/kafka/java_config.h"
#include "walpost/system/file.h"
#include "walpost/util/properties.h"
#include "walpost/util/string_syntax.h"

#include <ctype.h>
#include <strings.h>
#include <sys/stat.h>

#define INT32_MAX_STRING "2147483647"
#define LOWER_CASE "abcdefghijklmnopqrstuvwxyz"

/* A user may change these. */
static const char *const common_defaults[][2] = {
    {"client.id", "walpost"},
    {"socket.nagle.disable", "true"},
    {"socket.keepalive.enable", "true"},
    /* A broker responds within request.timeout.ms, so only a dead connection reaches this. */
    {"socket.timeout.ms", "25000"},
    {"socket.connection.setup.timeout.ms", "10000"},
    {"reconnect.backoff.ms", "50"},
    {"reconnect.backoff.max.ms", "1000"},
    {"topic.metadata.refresh.fast.interval.ms", "50"},
    {"log.thread.name", "false"},
};

static const char *const producer_defaults[][2] = {
    {"linger.ms", "0"},
    {"allow.auto.create.topics", "true"}, /* it applies only to auto_creator.c's client */
    {"batch.size", "1000000"},
    /* Longer than a cluster takes to remove a dead replica from the ISR, which avoids a retry. */
    {"request.timeout.ms", "20000"},
    /* A topic that briefly seems missing must not fail its queued records. */
    {"topic.metadata.propagation.max.ms", "300000"},
};

/* These override the user's properties, since a shared file may configure other consumers. */
static const char *const consumer_overrides[][2] = {
    {"group.id", ""},
    {"allow.auto.create.topics", "false"},
    {"enable.auto.commit", "false"},
    {"enable.auto.offset.store", "false"},
    {"enable.partition.eof", "true"},
    {"auto.offset.reset", "error"},
    {"check.crcs", "true"},
    {"fetch.min.bytes", "1"},
    {"fetch.wait.max.ms", "10"},
    {"fetch.error.backoff.ms", "20"},
    /* Several fetches' worth: before 2.2, librdkafka pauses for a second when the queue is full. */
    {"queued.max.messages.kbytes", "16384"},
    {"queued.min.messages", "300000"},
    {"topic.metadata.propagation.max.ms", "30000"},
};

static const struct fixed_property {
    const char *name;
    const char *alias;
    const char *value; /* nullptr: it must not be set at all */
    const char *equivalent_value;
    const char *reason;
} fixed_properties[] = {
    {"acks", "request.required.acks", "all", "-1",
     "an event must be on every in-sync replica before its WAL is released"},
    {"enable.idempotence", nullptr, "true", "1", "retries would duplicate and reorder events"},
    {"enable.gapless.guarantee", nullptr, "true", "1", "a failed batch would be overtaken"},
    {"retries", "message.send.max.retries", INT32_MAX_STRING, nullptr,
     "an event that ran out of retries would be overtaken"},
    {"message.timeout.ms", "delivery.timeout.ms", "0", nullptr,
     "an event that expired would be overtaken"},
    {"delivery.report.only.error", nullptr, "false", "0",
     "the slot advances on successful delivery reports"},
    {"api.version.request", nullptr, "true", "1", "idempotence depends on it"},
    {"queuing.strategy", nullptr, "fifo", nullptr, "events must keep their order"},
    {"message.max.bytes", nullptr, "1000000000", nullptr,
     "an event is sent if it fits its topic; batch.size limits a batch"},
    {"queue.buffering.max.messages", nullptr, INT32_MAX_STRING, "0",
     "--max-buffer bounds the queue"},
    {"queue.buffering.max.kbytes", nullptr, INT32_MAX_STRING, nullptr,
     "--max-buffer bounds the queue"},
    {"partitioner", nullptr, nullptr, nullptr, "walpost chooses partitions, as --partitioner says"},
    {"transactional.id", nullptr, nullptr, nullptr, "--exactly-once derives it from the slot"},
    {"topic.blacklist", nullptr, nullptr, nullptr,
     "events for those topics would wait indefinitely"},
    {"statistics.interval.ms", nullptr, "0", nullptr,
     "walpost does not read librdkafka's statistics; --listen serves metrics"},
    {"enabled_events", nullptr, nullptr, nullptr,
     "walpost depends on the event types that it enables"},
    {"log.queue", nullptr, "false", "0", "librdkafka's log goes to walpost's"},
};

struct config_builder {
    const struct config *config;
    rd_kafka_conf_t *conf;
    struct diagnostics *usage_errors;
    bool has_protocol;
    bool has_mechanism;
};

char *client_config_get_value(const rd_kafka_conf_t *conf, const char *name)
{
    size_t size = 0;
    if (rd_kafka_conf_get(conf, name, nullptr, &size) != RD_KAFKA_CONF_OK)
        return string_copy("");
    char *value = memory_new(size + 1, 1);
    rd_kafka_conf_get(conf, name, value, &size);
    return value;
}

/* For walpost's own values. A property that this librdkafka version lacks is ignored. */
static void set_property(rd_kafka_conf_t *conf, const char *name, const char *value)
{
    rd_kafka_conf_set(conf, name, value, nullptr, 0);
}

static void set_properties(rd_kafka_conf_t *conf, const char *const pairs[][2], size_t count)
{
    for (size_t i = 0; i < count; i++)
        set_property(conf, pairs[i][0], pairs[i][1]);
}

static bool equals_ignoring_case(const char *text, const char *other)
{
    return other && strcasecmp(text, other) == 0;
}

static const struct fixed_property *find_fixed_property(const char *key)
{
    /* librdkafka accepts topic properties with and without this prefix. */
    static const char prefix[] = "topic.";
    const char *unprefixed_key =
        strncmp(key, prefix, strlen(prefix)) == 0 ? key + strlen(prefix) : key;
    for (size_t i = 0; i < ARRAY_LENGTH(fixed_properties); i++)
        if (equals_ignoring_case(key, fixed_properties[i].name) ||
            equals_ignoring_case(unprefixed_key, fixed_properties[i].name) ||
            equals_ignoring_case(unprefixed_key, fixed_properties[i].alias))
            return &fixed_properties[i];
    return nullptr;
}

static bool is_allowed_value(const struct config *config, const struct fixed_property *property,
                             const char *value)
{
    static const char *const partitioners[] = {[PARTITIONER_MURMUR2] = "murmur2_random",
                                               [PARTITIONER_CRC32] = "consistent_random",
                                               [PARTITIONER_FNV1A] = "fnv1a_random"};
    if (equals_ignoring_case("partitioner", property->name))
        return equals_ignoring_case(value, partitioners[config->kafka.partitioner]);
    return equals_ignoring_case(value, property->value) ||
           equals_ignoring_case(value, property->equivalent_value);
}

static bool has_only_characters(const char *text, const char *characters)
{
    return text[strspn(text, characters)] == '\0';
}

static bool set_user_property(struct config_builder *builder, const char *key, const char *value,
                              struct error *err)
{
    const struct fixed_property *property = find_fixed_property(key);
    if (property && is_allowed_value(builder->config, property, value))
        return true;
    if (property) {
        error_write(err, ERROR_USAGE, "it cannot be changed: %s", property->reason);
        return error_set_hint(err, "Remove it.");
    }
    if (strncmp(key, "test.", strlen("test.")) == 0) {
        error_write(err, ERROR_USAGE,
                    "it is for librdkafka's tests, and would send events to a mock cluster");
        return error_set_hint(err, "Remove it.");
    }
    builder->has_protocol |= equals_ignoring_case(key, "security.protocol");
    builder->has_mechanism |= equals_ignoring_case(key, "sasl.mechanism");

    char reason[512];
    rd_kafka_conf_res_t result =
        rd_kafka_conf_set(builder->conf, key, value, reason, sizeof(reason));
    if (result == RD_KAFKA_CONF_OK)
        return true;
    if (result == RD_KAFKA_CONF_UNKNOWN &&
        (equals_ignoring_case(key, "username") || equals_ignoring_case(key, "password"))) {
        error_write(err, ERROR_USAGE, "it is not a property, but part of sasl.jaas.config");
        return error_set_hint(err, "End each line of that but the last with a backslash.");
    }
    if (result == RD_KAFKA_CONF_UNKNOWN) {
        error_write(err, ERROR_USAGE, "librdkafka %s has no such property", rd_kafka_version_str());
        return error_set_hint(err, "Check its spelling in librdkafka's CONFIGURATION.md.");
    }
    if (strstr(reason, "not supported in this build")) {
        error_write(err, ERROR_USAGE, "this build of librdkafka does not support it");
        return error_set_hint(err, "%s",
                              strstr(key, "oauthbearer")
                                  ? "Fetch the token with --kafka-token-command instead."
                                  : "Install a build that does.");
    }
    if (strpbrk(value, "= \t\n"))
        return error_set(err, ERROR_USAGE, "its value is not valid: it contains whitespace or '='");
    return error_set(err, ERROR_USAGE, "%s", reason);
}

/* Like Kafka's Java client, it ignores whitespace around a value. */
static bool apply_entry(struct config_builder *builder, struct bytes raw_key, const char *raw_value,
                        struct error *err)
{
    AUTO(string) char *key = string_copy_trimmed(raw_key.data, raw_key.size);
    AUTO(string) char *value = string_copy_trimmed(raw_value, strlen(raw_value));
    for (char *cursor = key; *cursor; cursor++)
        *cursor = (char)tolower((unsigned char)*cursor);

    struct string_list pairs = {};
    bool is_applied = java_config_translate_property(key, value, &pairs, err);
    for (size_t i = 0; is_applied && i < pairs.count; i += 2)
        is_applied = set_user_property(builder, pairs.items[i], pairs.items[i + 1], err);
    string_list_deinit(&pairs);
    if (is_applied)
        return true;
    if (find_fixed_property(key) || (*value && has_only_characters(key, LOWER_CASE "._")))
        return error_add_prefix(err, "property \"%s\"", key);
    return false;
}

/* Returns false if the file cannot be read. Errors in single entries go to `usage_errors`. */
static bool apply_file(struct config_builder *builder, const char *path, struct error *err)
{
    struct stat status;
    if (stat(path, &status) == 0 && S_ISFIFO(status.st_mode)) {
        error_write(err, ERROR_USAGE, "--kafka-config \"%s\" is a pipe", path);
        return error_set_hint(err,
                              "Name a file: walpost reads it again for each new Kafka client.");
    }
    AUTO(string) char *text = file_read_text(path, "--kafka-config", ERROR_USAGE, err);
    if (!text)
        return false;
    AUTO(properties) struct properties properties = {.remaining = bytes_from_string(text)};
    while (properties_read_next(&properties)) {
        if (apply_entry(builder, bytes_from_string(buffer_get_string(&properties.key)),
                        buffer_get_string(&properties.value), err))
            continue;
        error_write_prefix(err, "--kafka-config \"%s\", line %zu", path, properties.line_number);
        diagnostics_add(builder->usage_errors, err);
    }
    return properties_check_end(&properties, err) ||
           error_add_prefix(err, "--kafka-config \"%s\"", path);
}

static bool apply_flag(struct config_builder *builder, size_t index, struct error *err)
{
    const struct string_pair *property = &builder->config->kafka.properties.items[index];
    return apply_entry(builder, bytes_from_string(property->key), property->value, err) ||
           error_add_prefix(err, "-X");
}

static void apply_flags(struct config_builder *builder)
{
    struct error err;
    for (size_t i = 0; i < builder->config->kafka.properties.count; i++)
        if (!apply_flag(builder, i, &err))
            diagnostics_add(builder->usage_errors, &err);
}

static bool has_property(const rd_kafka_conf_t *conf, const char *name)
{
    AUTO(string) char *value = client_config_get_value(conf, name);
    return *value != '\0';
}

static bool configure_oauth(struct config_builder *builder, const char *mechanism,
                            struct error *err)
{
    const struct config *config = builder->config;
    if (config->kafka.token_file && config->kafka.token_command)
        return error_set(err, ERROR_USAGE,
                         "--kafka-token-file and --kafka-token-command exclude each other");
    AUTO(string) char *method = client_config_get_value(builder->conf, "sasl.oauthbearer.method");
    if ((builder->has_mechanism && !equals_ignoring_case(mechanism, "OAUTHBEARER")) ||
        equals_ignoring_case(method, "oidc")) {
        error_write(err, ERROR_USAGE, "a token flag conflicts with the sasl.* properties");
        return error_set_hint(err,
                              "Remove sasl.mechanism and sasl.oauthbearer.method, or the flag.");
    }
    set_property(builder->conf, "sasl.mechanism", "OAUTHBEARER");
    builder->has_mechanism = true;
    return true;
}

/* librdkafka would ignore credentials that it has no protocol for, or try Kerberos with them. */
static bool configure_sasl(struct config_builder *builder, struct error *err)
{
    const struct config *config = builder->config;
    rd_kafka_conf_t *conf = builder->conf;
    AUTO(string) char *mechanism = client_config_get_value(conf, "sasl.mechanism");
    AUTO(string) char *method = client_config_get_value(conf, "sasl.oauthbearer.method");
    AUTO(string)
    char *unsecured = client_config_get_value(conf, "enable.sasl.oauthbearer.unsecure.jwt");
    bool has_token = config->kafka.token_file || config->kafka.token_command;
    bool has_password = config->kafka.password_file || has_property(conf, "sasl.password");
    if (has_token && !configure_oauth(builder, mechanism, err))
        return false;
    if (!builder->has_protocol && (has_password || builder->has_mechanism))
        set_property(conf, "security.protocol", "sasl_ssl");

    AUTO(string) char *protocol = client_config_get_value(conf, "security.protocol");
    if (!strstr(protocol, "sasl")) {
        if (!has_token && !config->kafka.password_file)
            return true;
        error_write(err, ERROR_USAGE, "security.protocol=%s does not use a password or token",
                    protocol);
        return error_set_hint(err, "Set security.protocol=SASL_SSL, or remove the flag.");
    }
    if (has_password && !builder->has_mechanism) {
        error_write(err, ERROR_USAGE, "a Kafka password is given, but no sasl.mechanism");
        return error_set_hint(err, "Set sasl.mechanism to PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.");
    }
    if ((equals_ignoring_case(mechanism, "PLAIN") || strstr(mechanism, "SCRAM")) &&
        !(has_password && has_property(conf, "sasl.username"))) {
        error_write(err, ERROR_USAGE, "PLAIN and SCRAM need a user name and a password");
        return error_set_hint(err, "Set sasl.username, and pass --kafka-password-file.");
    }
    if (equals_ignoring_case(mechanism, "OAUTHBEARER") && !has_token &&
        !equals_ignoring_case(method, "oidc") && !equals_ignoring_case(unsecured, "true")) {
        error_write(err, ERROR_USAGE, "sasl.mechanism=OAUTHBEARER needs a source of tokens");
        return error_set_hint(err, "Pass --kafka-token-file or --kafka-token-command, or set "
                                   "sasl.oauthbearer.method=oidc.");
    }
    return true;
}

static void set_fixed_properties(rd_kafka_conf_t *conf)
{
    for (size_t i = 0; i < ARRAY_LENGTH(fixed_properties); i++)
        if (fixed_properties[i].value)
            set_property(conf, fixed_properties[i].name, fixed_properties[i].value);
}

void client_config_apply_properties(const struct config *config, rd_kafka_conf_t *conf,
                                    struct diagnostics *usage_errors)
{
    apply_flags(
        &(struct config_builder){.config = config, .conf = conf, .usage_errors = usage_errors});
}

bool client_config_apply(const struct config *config, rd_kafka_type_t type, rd_kafka_conf_t *conf,
                         struct diagnostics *usage_errors)
{
    set_properties(conf, common_defaults, ARRAY_LENGTH(common_defaults));
    set_property(conf, "enable.metrics.push", "false");
    if (type == RD_KAFKA_PRODUCER)
        set_properties(conf, producer_defaults, ARRAY_LENGTH(producer_defaults));

    struct config_builder builder = {.config = config, .conf = conf, .usage_errors = usage_errors};
    size_t initial_error_count = usage_errors->count;
    struct error err;
    bool is_readable =
        !config->kafka.config_file || apply_file(&builder, config->kafka.config_file, &err);
    if (!is_readable)
        diagnostics_add(usage_errors, &err);
    apply_flags(&builder);
    /* After a rejected property, the SASL settings would seem incomplete. */
    if (usage_errors->count == initial_error_count && !configure_sasl(&builder, &err))
        diagnostics_add(usage_errors, &err);
    if (config->kafka.brokers)
        set_property(conf, "bootstrap.servers", config->kafka.brokers);
    if (is_readable && !has_property(conf, "bootstrap.servers")) {
        error_write(&err, ERROR_USAGE, "no Kafka brokers are given");
        error_write_hint(&err, "Pass --brokers HOST:PORT, or set WALPOST_BROKERS.");
        diagnostics_add(usage_errors, &err);
    }
    if (type == RD_KAFKA_PRODUCER) {
        set_fixed_properties(conf);
    } else {
        set_properties(conf, consumer_overrides, ARRAY_LENGTH(consumer_overrides));
        set_property(conf, "fetch.queue.backoff.ms", "5");
    }
    return usage_errors->count == initial_error_count;
}
