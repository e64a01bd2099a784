/* Creates librdkafka clients from the flags: brokers, -X, --kafka-config, secrets and tokens. */
#pragma once

#include "walpost/kafka/error.h"

/* Adds an ERROR_USAGE for each -X that is unknown or would break a guarantee. */
void kafka_validate_properties(const struct config *config, struct diagnostics *usage_errors);

/* kafka_validate_properties(), and also validates --kafka-config, SASL and --brokers. */
void kafka_validate_flags(const struct config *config, struct diagnostics *usage_errors);

/* Adds an ERROR_SETUP for each password, key or certificate file that cannot be read. */
void kafka_validate_credential_files(const struct config *config, struct diagnostics *usage_errors);

/*
 * Returns a configuration with walpost's defaults, then the user's properties and secrets, which
 * are read on each call. For a producer it is idempotent, gapless, has acks=all and never expires a
 * record. The caller may set more properties before kafka_client_new(). May block.
 */
rd_kafka_conf_t *kafka_conf_new(const struct config *config, rd_kafka_type_t type,
                                struct error *err);

/* Configures a producer of records other than events: no idempotence, and a message timeout. */
void kafka_conf_disable_idempotence(rd_kafka_conf_t *conf, const char *acks);

/*
 * Takes ownership of `conf` and uses its opaque pointer. The client logs and refreshes tokens with
 * no polling by the caller. Its main queue receives only RD_KAFKA_EVENT_ERROR and, for a producer,
 * RD_KAFKA_EVENT_DR. The reader of that queue must log connection failures.
 */
rd_kafka_t *kafka_client_new(const struct config *config, rd_kafka_type_t type,
                             rd_kafka_conf_t *conf, struct error *err);

/* A client for metadata and fetch requests. It never makes a broker create a topic. */
rd_kafka_t *kafka_consumer_new(const struct config *config, const char *isolation_level,
                               struct error *err);

/* Blocks. Accepts nullptr. */
void kafka_client_free(rd_kafka_t *client);
DEFINE_AUTO(kafka_client, rd_kafka_t *, kafka_client_free)

/*
 * Like kafka_describe_error(), but if `code` only means that no broker responded, it reports the
 * client's last connection failure. Always returns false.
 */
bool kafka_client_describe_error(rd_kafka_t *client, rd_kafka_resp_err_t code, const char *detail,
                                 struct error *err);

/* The longest delay that a broker's quota has imposed since the last call, or 0. */
int kafka_client_take_throttle_ms(rd_kafka_t *client);

/* Whether it has no token, or authentication or a TLS handshake failed in the last few seconds. */
bool kafka_client_has_auth_failure(rd_kafka_t *client);
