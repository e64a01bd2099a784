/* Reads the settings of a connector, and writes the lines of a flags file or errors. */
#pragma once

#include "walpost/debezium/connect_config.h"
#include "walpost/util/buffer.h"

struct import_context {
    const struct connect_config *connector;
    const struct connect_config *worker; /* may be empty */
    struct buffer *out;                  /* invalid if `errors` is not empty */
    struct diagnostics *errors;
};

/* Each appends to `out` or to `errors`. */
void import_write_flag(const struct import_context *import, const char *name, const char *format,
                       ...) PRINTF(3, 4);
void import_write_comment(const struct import_context *import, const char *format, ...)
    PRINTF(2, 3);
void import_add_error(const struct import_context *import, const char *hint, const char *format,
                      ...) PRINTF(3, 4);

/* A setting of the connector. Adds an error if the value refers to a config provider. */
const char *import_get_string(const struct import_context *import, const char *prefix,
                              const char *key, const char *default_value);

/* A boolean setting of `config`. Adds an error if the value is neither true nor false. */
bool import_get_boolean(const struct import_context *import, const struct connect_config *config,
                        const char *prefix, const char *key, bool default_value);
