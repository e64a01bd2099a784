/* The settings of a Kafka Connect connector or worker. */
#pragma once

#include "walpost/util/bytes.h"
#include "walpost/util/error.h"
#include "walpost/util/string.h"

/* All zeros is empty. */
struct connect_config {
    struct string_list keys;
    struct string_list values; /* trimmed, as Connect trims them */
};

/*
 * Reads REST JSON, flat or wrapped in "config", or Java properties. ERROR_USAGE if it is neither;
 * the message holds none of the text.
 */
[[nodiscard]] bool connect_config_parse(struct connect_config *config, struct bytes text,
                                        struct error *err);

/* The last value of `prefix` and `key` joined, or `default_value`. */
const char *connect_config_get_value(const struct connect_config *config, const char *prefix,
                                     const char *key, const char *default_value);

/* Whether `key` is set to `expected`, case-insensitively. */
bool connect_config_has_value(const struct connect_config *config, const char *key,
                              const char *expected);

/* Splits `list` at `separator` and appends the trimmed items. An empty `list` has no items. */
void connect_config_split_list(const char *list, char separator, struct string_list *items);

void connect_config_deinit(struct connect_config *config);
static inline void auto_connect_config(struct connect_config *config)
{
    connect_config_deinit(config);
}
