/* Translates the properties of Kafka's Java client to librdkafka's. */
#pragma once

#include "walpost/util/error.h"
#include "walpost/util/string.h"

/*
 * Appends the equivalent librdkafka properties, if any are needed, to `properties` as alternating
 * keys and values. Fails with ERROR_USAGE, and an alternative in the hint, if there is no
 * equivalent.
 */
[[nodiscard]] bool java_config_translate_property(const char *key, const char *value,
                                                  struct string_list *properties,
                                                  struct error *err);
