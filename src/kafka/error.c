/*
 * librdkafka's error codes are coarse: a disconnection during a handshake has the same code as a
 * wrong password. So the message text determines whether an error is ERROR_SETUP or retriable.
 */
#include "walpost/kafka/error.h"

#include <string.h>

static bool contains_any(const char *text, const char *const *phrases)
{
    while (*phrases && !strcasestr(text, *phrases))
        phrases++;
    return *phrases != nullptr;
}

#define CONTAINS_ANY(text, ...) contains_any(text, (const char *const[]){__VA_ARGS__, nullptr})

static bool describe_auth_error(const char *detail, struct error *err)
{
    error_write(err, ERROR_SETUP, "Kafka refused the credentials: %s", detail);
    if (CONTAINS_ANY(detail, "supported mechanisms"))
        return error_set_hint(err,
                              "Set sasl.mechanism to one that this listener supports; if it has "
                              "none, leave SASL out of security.protocol.");
    if (CONTAINS_ANY(detail, "SCRAM") && rd_kafka_version() < KAFKA_MIN_SCRAM_VERSION)
        return error_set_hint(
            err,
            "Check sasl.username and the password. If they are correct, librdkafka %s "
            "is too old for SCRAM with Kafka 4: use 2.6.1 or newer.",
            rd_kafka_version_str());
    return error_set_hint(err,
                          "Check sasl.mechanism, and the user name and password or the token.");
}

static bool describe_tls_error(const char *detail, struct error *err)
{
    error_write(err, ERROR_SETUP, "cannot set up TLS with Kafka: %s", detail);
    if (CONTAINS_ANY(detail, "verify"))
        return error_set_hint(err,
                              "Set ssl.ca.location to the PEM file of the authority that signed "
                              "the broker's certificate, or install ca-certificates. The "
                              "certificate must name the host that the broker advertises.");
    if (CONTAINS_ANY(detail, "certificate", "unknown ca"))
        return error_set_hint(err, "The broker requires a client certificate that it trusts: set "
                                   "ssl.certificate.location and ssl.key.location.");
    return error_set_hint(err, "Check that security.protocol is that of the broker's listener.");
}

static bool describe_acl_error(rd_kafka_resp_err_t code, const char *detail, struct error *err)
{
    const char *acl_arguments = "Write --topic TOPIC";
    error_write(err, ERROR_SETUP, "Kafka refused access to a topic: %s", detail);
    if (code == RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED) {
        error_write(err, ERROR_SETUP, "Kafka does not allow an idempotent producer: %s", detail);
        return error_set_hint(err,
                              "Kafka allows one to whoever may write to some topic. Grant that, "
                              "or: " KAFKA_ACL_COMMAND "IdempotentWrite --cluster");
    }
    if (code == RD_KAFKA_RESP_ERR_TRANSACTIONAL_ID_AUTHORIZATION_FAILED) {
        error_write(err, ERROR_SETUP, "Kafka does not allow transactions: %s", detail);
        acl_arguments = "Write --transactional-id " KAFKA_TRANSACTIONAL_PREFIX
                        " --resource-pattern-type prefixed";
    }
    return error_set_hint(err, "Grant it: " KAFKA_ACL_COMMAND "%s", acl_arguments);
}

static bool describe_connection_error(const struct config *config, const char *detail,
                                      struct error *err)
{
    bool is_disconnect = CONTAINS_ANY(detail, "Disconnected", "Local: ", "reset by peer",
                                      "Broken pipe", "unexpected eof", "timed out");
    if (CONTAINS_ANY(detail, "Failed to acquire SASL OAUTHBEARER token")) {
        error_write(err, ERROR_SETUP, "could not get a token for Kafka: %s", detail);
        return error_set_hint(err, "Check the source of tokens. walpost retries every 10 s.");
    }
    if (CONTAINS_ANY(detail, "SASL authentication error", "SASL authentication failure",
                     "initialize SASL", "mechanism handshake failed") &&
        !is_disconnect)
        return describe_auth_error(detail, err);
    if (CONTAINS_ANY(detail, "SSL handshake failed", "SSL routines", "broker certificate") &&
        !is_disconnect && !CONTAINS_ANY(detail, "bad record mac", "shutdown while in init"))
        return describe_tls_error(detail, err);

    if (config->kafka.brokers)
        error_write(err, ERROR_UNAVAILABLE, "could not reach Kafka at %s: %s",
                    config->kafka.brokers, detail);
    else
        error_write(err, ERROR_UNAVAILABLE, "could not reach Kafka: %s", detail);
    return error_set_hint(err,
                          "Check that the brokers are up, that the addresses they advertise can "
                          "be reached from here, and that security.protocol is their listener's.");
}

bool kafka_describe_error(const struct config *config, rd_kafka_resp_err_t code, const char *detail,
                          struct error *err)
{
    /* `detail` may point into `err`. */
    AUTO(string) char *text = string_copy(detail && *detail ? detail : rd_kafka_err2str(code));
    switch (code) {
    case RD_KAFKA_RESP_ERR_SASL_AUTHENTICATION_FAILED:
    case RD_KAFKA_RESP_ERR_UNSUPPORTED_SASL_MECHANISM:
        return describe_auth_error(text, err);
    case RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED:
    case RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED:
    case RD_KAFKA_RESP_ERR_TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
        return describe_acl_error(code, text, err);
    case RD_KAFKA_RESP_ERR_UNSUPPORTED_COMPRESSION_TYPE:
    case RD_KAFKA_RESP_ERR_UNSUPPORTED_FOR_MESSAGE_FORMAT:
        error_write(err, ERROR_SETUP, "Kafka does not accept the batches' codec or format: %s",
                    text);
        return error_set_hint(err,
                              "Set -X compression.type=none, or a codec that the broker supports.");
    case RD_KAFKA_RESP_ERR__UNSUPPORTED_FEATURE:
    case RD_KAFKA_RESP_ERR_UNSUPPORTED_VERSION:
        error_write(err, ERROR_SETUP, "the broker lacks a feature that walpost needs: %s", text);
        return error_set_hint(err, "It must support idempotent producers and, for --exactly-once, "
                                   "transactions.");
    case RD_KAFKA_RESP_ERR_INVALID_TRANSACTION_TIMEOUT:
        error_write(err, ERROR_SETUP, "Kafka refused the transaction timeout: %s", text);
        return error_set_hint(err, "Set -X transaction.timeout.ms to at most the broker's "
                                   "transaction.max.timeout.ms.");
    case RD_KAFKA_RESP_ERR__AUTHENTICATION:
    case RD_KAFKA_RESP_ERR__SSL:
    case RD_KAFKA_RESP_ERR__TRANSPORT:
    case RD_KAFKA_RESP_ERR__RESOLVE:
    case RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN:
    case RD_KAFKA_RESP_ERR__TIMED_OUT:
        return describe_connection_error(config, text, err);
    default:
        return error_set(err, ERROR_UNAVAILABLE, "a request to Kafka failed: %s", text);
    }
}
