/* Callbacks here run on librdkafka's threads, and touch only the client's own state. */
#include "walpost/kafka/client.h"

#include "walpost/kafka/client_config.h"
#include "walpost/kafka/oauth_token.h"
#include "walpost/observability/log.h"
#include "walpost/system/clock.h"
#include "walpost/system/secret.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>
#include <syslog.h>
#include <unistd.h>

/* The assumed lifetime of a token that has no expiry. */
static constexpr int TOKEN_FILE_LIFETIME_MS = 60'000;
static constexpr int TOKEN_COMMAND_LIFETIME_MS = 300'000;
/* librdkafka repeats an unchanged failure only every 30 s. */
static constexpr int FAILURE_MAX_AGE_MS = 40'000;
static constexpr int AUTH_FAILURE_MAX_AGE_MS = 3000;

struct client_state {
    const struct config *config;
    char *extensions; /* sasl.oauthbearer.extensions */
    char *token;      /* the last one; used on the background thread only */
    int64_t expiry_ms;
    int throttle_ms; /* the longest not yet taken; used only by the reader of the main queue */

    pthread_mutex_t lock;      /* protects the members below */
    struct error last_failure; /* of a connection */
    int64_t failed_at_us;
    struct error token_failure; /* why the client has no valid token */
};

static void record_failure(struct client_state *state, const struct error *failure)
{
    int64_t now_us = clock_get_monotonic_us();
    pthread_mutex_lock(&state->lock);
    /* An authentication or TLS error takes precedence over the disconnections that follow it. */
    if (failure->kind == ERROR_SETUP || state->last_failure.kind != ERROR_SETUP ||
        now_us - state->failed_at_us > AUTH_FAILURE_MAX_AGE_MS * MILLISECOND_US) {
        state->last_failure = *failure;
        state->failed_at_us = now_us;
    }
    pthread_mutex_unlock(&state->lock);
}

static bool get_recent_failure(rd_kafka_t *client, int64_t max_age_ms, struct error *failure)
{
    struct client_state *state = rd_kafka_opaque(client);
    pthread_mutex_lock(&state->lock);
    bool is_recent = state->last_failure.kind != ERROR_NONE &&
                     clock_get_monotonic_us() - state->failed_at_us < max_age_ms * MILLISECOND_US;
    if (is_recent)
        *failure = state->last_failure;
    pthread_mutex_unlock(&state->lock);
    return is_recent;
}

static void set_token_failure(struct client_state *state, const struct error *failure)
{
    pthread_mutex_lock(&state->lock);
    state->token_failure = *failure;
    pthread_mutex_unlock(&state->lock);
}

static bool get_token_failure(rd_kafka_t *client, struct error *failure)
{
    struct client_state *state = rd_kafka_opaque(client);
    pthread_mutex_lock(&state->lock);
    bool has_failure = state->token_failure.kind != ERROR_NONE;
    if (has_failure)
        *failure = state->token_failure;
    pthread_mutex_unlock(&state->lock);
    return has_failure;
}

/* Called while the client's main queue is polled. */
static void on_throttle(rd_kafka_t *, const char *, int32_t, int throttle_ms, void *opaque)
{
    struct client_state *state = opaque;
    if (throttle_ms > state->throttle_ms)
        state->throttle_ms = throttle_ms;
}

int kafka_client_take_throttle_ms(rd_kafka_t *client)
{
    struct client_state *state = rd_kafka_opaque(client);
    int throttle_ms = state->throttle_ms;
    state->throttle_ms = 0;
    return throttle_ms;
}

static bool is_in_list(const char *facility, const char *const *list)
{
    while (*list && strcmp(facility, *list) != 0)
        list++;
    return *list != nullptr;
}

static void on_log(const rd_kafka_t *client, int level, const char *facility, const char *text)
{
    /* Reported through events and results, with more context; or caused by walpost itself. */
    static const char *const reported_elsewhere[] = {"FAIL",   "FATAL",    "ERROR",     "CONFWARN",
                                                     "OFFSET", "REQTMOUT", "TERMINATE", "BGQUEUE",
                                                     "TXNERR", nullptr};
    /* With debug=conf. Not every release hides every secret there. */
    if (strcmp(facility, "CONF") == 0 && (strstr(text, " sasl.") || strstr(text, " ssl.")))
        return;
    if (strcmp(facility, "FAIL") == 0 && level < LOG_DEBUG) {
        struct client_state *state = rd_kafka_opaque(client);
        struct error failure;
        kafka_describe_error(state->config, RD_KAFKA_RESP_ERR__TRANSPORT, text, &failure);
        record_failure(state, &failure);
    }
    enum log_level log_level = LOG_LEVEL_DEBUG;
    /* librdkafka logs at LOG_DEBUG only with -X debug, so the user has requested these lines. */
    if (level == LOG_DEBUG)
        log_level = LOG_LEVEL_INFO;
    else if (level <= LOG_WARNING && !is_in_list(facility, reported_elsewhere))
        log_level = LOG_LEVEL_WARNING;
    log_write(log_level, "librdkafka: %s: %s", facility, text);
}

/*
 * The system's keep-alive starts after two hours. Load balancers drop a connection that is idle for
 * a few minutes, silently, and the next event would wait for socket.timeout.ms.
 */
static int open_socket(int domain, int type, int protocol, void *)
{
    int fd = socket(domain, type | SOCK_CLOEXEC, protocol);
    if (fd >= 0) {
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){15}, sizeof(int));
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){5}, sizeof(int));
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){3}, sizeof(int));
    }
    return fd;
}

static bool set_client_token(rd_kafka_t *client, const struct client_state *state,
                             struct error *err)
{
    AUTO(string) char *list = string_copy(state->extensions);
    const char **pairs = memory_new(2 * strlen(list) + 1, sizeof(char *));
    size_t count = 0;
    char *rest = nullptr;
    for (char *key = strtok_r(list, ", ", &rest); key; key = strtok_r(nullptr, ", ", &rest)) {
        char *value = strchrnul(key, '=');
        if (*value)
            *value++ = '\0';
        pairs[count++] = key;
        pairs[count++] = value;
    }
    char reason[8]; /* It may quote the token. */
    rd_kafka_resp_err_t code = rd_kafka_oauthbearer_set_token(
        client, state->token, state->expiry_ms, "walpost", pairs, count, reason, sizeof(reason));
    free(pairs);
    return !code || error_set(err, ERROR_SETUP,
                              "the token has expired, or sasl.oauthbearer.extensions is malformed");
}

static bool refresh_token(rd_kafka_t *client, struct client_state *state, struct error *err)
{
    const char *file = state->config->kafka.token_file;
    const char *flag = file ? "--kafka-token-file" : "--kafka-token-command";
    AUTO(secret)
    char *text = file ? secret_read_file(file, flag, err)
                      : secret_run_command(state->config->kafka.token_command, flag,
                                           SECRET_COMMAND_TIMEOUT_MS, err);
    if (!text)
        return false;
    int64_t now_ms = clock_get_wall_us() / MILLISECOND_US;
    int64_t expiry_ms;
    char *token = oauth_token_parse(text, now_ms, &expiry_ms, err);
    if (!token)
        return error_add_prefix(err, "%s", flag);
    if (expiry_ms == 0)
        expiry_ms = now_ms + (file ? TOKEN_FILE_LIFETIME_MS : TOKEN_COMMAND_LIFETIME_MS);
    log_debug("loaded a Kafka token that expires in %" PRId64 " s", (expiry_ms - now_ms) / 1000);
    secret_free(state->token);
    state->token = token;
    state->expiry_ms = expiry_ms;
    return set_client_token(client, state, err);
}

/* librdkafka calls this at 80% of a token's lifetime, and 10 s after a failure. */
static void on_token_refresh(rd_kafka_t *client, const char *, void *opaque)
{
    struct error err;
    if (refresh_token(client, opaque, &err)) {
        set_token_failure(opaque, &(struct error){});
        return;
    }
    /* Keep the previous token until it expires. librdkafka requests another refresh before then. */
    const struct client_state *state = opaque;
    struct error expired;
    if (state->token && set_client_token(client, state, &expired)) {
        error_write_prefix(&err, "could not renew the Kafka token");
        log_diagnostic(LOG_LEVEL_WARNING, &err);
        return;
    }
    /* The source of tokens may recover. Only a broker's refusal of a token is a setup error. */
    err.kind = ERROR_UNAVAILABLE;
    error_write_prefix(&err, "could not get a token for Kafka");
    set_token_failure(opaque, &err);
    rd_kafka_oauthbearer_set_token_failure(client, err.message);
}

DEFINE_AUTO(conf, rd_kafka_conf_t *, rd_kafka_conf_destroy)

void kafka_validate_properties(const struct config *config, struct diagnostics *usage_errors)
{
    AUTO(conf) rd_kafka_conf_t *conf = rd_kafka_conf_new();
    client_config_apply_properties(config, conf, usage_errors);
}

void kafka_validate_flags(const struct config *config, struct diagnostics *usage_errors)
{
    AUTO(conf) rd_kafka_conf_t *conf = rd_kafka_conf_new();
    client_config_apply(config, RD_KAFKA_PRODUCER, conf, usage_errors);
}

static bool read_password(const struct config *config, rd_kafka_conf_t *conf, struct error *err)
{
    if (!config->kafka.password_file)
        return true;
    AUTO(secret)
    char *password = secret_read_file(config->kafka.password_file, "--kafka-password-file", err);
    if (password)
        rd_kafka_conf_set(conf, "sasl.password", password, nullptr, 0);
    return password != nullptr;
}

void kafka_validate_credential_files(const struct config *config, struct diagnostics *usage_errors)
{
    static const char *const properties[] = {"ssl.ca.location", "ssl.certificate.location",
                                             "ssl.key.location", "ssl.keystore.location",
                                             "ssl.crl.location"};
    AUTO(conf) rd_kafka_conf_t *conf = rd_kafka_conf_new();
    AUTO(diagnostics) struct diagnostics flag_errors = {};
    struct error err;
    if (!client_config_apply(config, RD_KAFKA_PRODUCER, conf, &flag_errors))
        return;
    if (!read_password(config, conf, &err))
        diagnostics_add(usage_errors, &err);
    AUTO(string) char *protocol = client_config_get_value(conf, "security.protocol");
    for (size_t i = 0; strstr(protocol, "ssl") && i < ARRAY_LENGTH(properties); i++) {
        AUTO(string) char *path = client_config_get_value(conf, properties[i]);
        /* With "probe", librdkafka searches the usual paths for CA certificates. */
        if (!*path || strcmp(path, "probe") == 0 || access(path, R_OK) == 0)
            continue;
        error_write(&err, ERROR_SETUP, "cannot read the file that Kafka property \"%s\" names: %s",
                    properties[i], strerror(errno));
        error_write_hint(&err, "Correct the path in -X or --kafka-config, or the file's mode.");
        diagnostics_add(usage_errors, &err);
    }
}

rd_kafka_conf_t *kafka_conf_new(const struct config *config, rd_kafka_type_t type,
                                struct error *err)
{
    rd_kafka_conf_t *conf = rd_kafka_conf_new();
    AUTO(diagnostics) struct diagnostics usage_errors = {};
    if (!client_config_apply(config, type, conf, &usage_errors))
        *err = usage_errors.items[0];
    else if (read_password(config, conf, err))
        return conf;
    rd_kafka_conf_destroy(conf);
    return nullptr;
}

void kafka_conf_disable_idempotence(rd_kafka_conf_t *conf, const char *acks)
{
    rd_kafka_conf_set(conf, "enable.gapless.guarantee", "false", nullptr, 0);
    rd_kafka_conf_set(conf, "enable.idempotence", "false", nullptr, 0);
    rd_kafka_conf_set(conf, "allow.auto.create.topics", "false", nullptr, 0);
    rd_kafka_conf_set(conf, "message.timeout.ms", "20000", nullptr, 0);
    rd_kafka_conf_set(conf, "linger.ms", "0", nullptr, 0);
    rd_kafka_conf_set(conf, "acks", acks, nullptr, 0);
}

/* librdkafka refuses a transactional producer whose requests could outlast its transactions. */
static void clamp_socket_timeout(rd_kafka_conf_t *conf)
{
    AUTO(string) char *id = client_config_get_value(conf, "transactional.id");
    AUTO(string) char *transaction_ms = client_config_get_value(conf, "transaction.timeout.ms");
    AUTO(string) char *socket_ms = client_config_get_value(conf, "socket.timeout.ms");
    if (*id && strtol(socket_ms, nullptr, 10) > strtol(transaction_ms, nullptr, 10))
        rd_kafka_conf_set(conf, "socket.timeout.ms", transaction_ms, nullptr, 0);
}

static struct client_state *client_state_new(const struct config *config,
                                             const rd_kafka_conf_t *conf)
{
    struct client_state *state = memory_new(1, sizeof(*state));
    state->config = config;
    state->extensions = client_config_get_value(conf, "sasl.oauthbearer.extensions");
    pthread_mutex_init(&state->lock, nullptr);
    return state;
}

static void client_state_free(struct client_state *state)
{
    pthread_mutex_destroy(&state->lock);
    free(state->extensions);
    secret_free(state->token);
    free(state);
}

rd_kafka_t *kafka_client_new(const struct config *config, rd_kafka_type_t type,
                             rd_kafka_conf_t *conf, struct error *err)
{
    struct client_state *state = client_state_new(config, conf);
    bool uses_tokens = config->kafka.token_file || config->kafka.token_command;
    clamp_socket_timeout(conf);
    rd_kafka_conf_set_opaque(conf, state);
    rd_kafka_conf_set_log_cb(conf, on_log);
    rd_kafka_conf_set_throttle_cb(conf, on_throttle);
    rd_kafka_conf_set_socket_cb(conf, open_socket);
    rd_kafka_conf_set_events(conf, RD_KAFKA_EVENT_ERROR |
                                       (type == RD_KAFKA_PRODUCER ? RD_KAFKA_EVENT_DR : 0));
    if (uses_tokens) {
        rd_kafka_conf_set_oauthbearer_token_refresh_cb(conf, on_token_refresh);
        rd_kafka_conf_enable_sasl_queue(conf, 1);
    }

    char reason[512];
    rd_kafka_t *client = rd_kafka_new(type, conf, reason, sizeof(reason));
    if (!client) {
        rd_kafka_conf_destroy(conf);
        client_state_free(state);
        error_write(err, ERROR_SETUP, "cannot create a Kafka client: %s", reason);
        error_write_hint(err, "Check the properties in -X and --kafka-config, and the files that "
                              "they name.");
        return nullptr;
    }
    rd_kafka_error_t *failure =
        uses_tokens ? rd_kafka_sasl_background_callbacks_enable(client) : nullptr;
    if (failure) {
        error_write(err, ERROR_UNAVAILABLE, "could not start fetching Kafka tokens: %s",
                    rd_kafka_error_string(failure));
        rd_kafka_error_destroy(failure);
        kafka_client_free(client);
        return nullptr;
    }
    return client;
}

rd_kafka_t *kafka_consumer_new(const struct config *config, const char *isolation_level,
                               struct error *err)
{
    rd_kafka_conf_t *conf = kafka_conf_new(config, RD_KAFKA_CONSUMER, err);
    if (!conf)
        return nullptr;
    rd_kafka_conf_set(conf, "isolation.level", isolation_level, nullptr, 0);
    return kafka_client_new(config, RD_KAFKA_CONSUMER, conf, err);
}

void kafka_client_free(rd_kafka_t *client)
{
    if (!client)
        return;
    struct client_state *state = rd_kafka_opaque(client);
    rd_kafka_destroy(client);
    client_state_free(state);
}

bool kafka_client_describe_error(rd_kafka_t *client, rd_kafka_resp_err_t code, const char *detail,
                                 struct error *err)
{
    const struct client_state *state = rd_kafka_opaque(client);
    if (get_token_failure(client, err))
        return false;
    bool is_generic_error =
        code == RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN ||
        (!detail && (code == RD_KAFKA_RESP_ERR__TRANSPORT || code == RD_KAFKA_RESP_ERR__TIMED_OUT));
    if (is_generic_error && get_recent_failure(client, FAILURE_MAX_AGE_MS, err))
        return false;
    return kafka_describe_error(state->config, code, detail, err);
}

bool kafka_client_has_auth_failure(rd_kafka_t *client)
{
    struct error failure;
    return get_token_failure(client, &failure) ||
           (get_recent_failure(client, AUTH_FAILURE_MAX_AGE_MS, &failure) &&
            failure.kind == ERROR_SETUP);
}
