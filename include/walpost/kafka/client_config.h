/* librdkafka's properties: walpost's own, then those of --kafka-config, then those of -X. */
#pragma once

#include "walpost/model/config.h"
#include "walpost/util/error.h"

#include <librdkafka/rdkafka.h>

/*
 * Reads --kafka-config on each call, but no secret file or token command. Returns false if it has
 * added to `usage_errors`.
 */
bool client_config_apply(const struct config *config, rd_kafka_type_t type, rd_kafka_conf_t *conf,
                         struct diagnostics *usage_errors);

/* Applies only -X. */
void client_config_apply_properties(const struct config *config, rd_kafka_conf_t *conf,
                                    struct diagnostics *usage_errors);

/* A property's value, which the caller frees; empty if it has none. */
char *client_config_get_value(const rd_kafka_conf_t *conf, const char *name);
