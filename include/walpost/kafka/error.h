/* Translates librdkafka's errors to messages with hints. */
#pragma once

#include "walpost/model/config.h"
#include "walpost/util/error.h"

#include <librdkafka/rdkafka.h>

/* Every transactional id starts with this, so that one prefixed ACL covers them. */
#define KAFKA_TRANSACTIONAL_PREFIX "walpost"

/* Earlier releases of librdkafka send SCRAM's nonce twice, which Kafka 4 refuses. */
static constexpr int KAFKA_MIN_SCRAM_VERSION = 0x02060100;

/* For hints: the start of the command that grants an operation. */
#define KAFKA_ACL_COMMAND                                                                          \
    "kafka-acls.sh --bootstrap-server BROKER --add --allow-principal User:NAME --operation "

/*
 * Describes a client-level error, with a hint. The kind is ERROR_SETUP for authentication, TLS and
 * ACL errors, else ERROR_UNAVAILABLE. `detail` is librdkafka's message, or nullptr. Always returns
 * false.
 */
bool kafka_describe_error(const struct config *config, rd_kafka_resp_err_t code, const char *detail,
                          struct error *err);
