/* Every flag's value. Parsed and validated once, then read-only, so any thread may read it. */
#pragma once

#include "walpost/model/cleanup_config.h"
#include "walpost/model/listen_address.h"
#include "walpost/model/record_options.h"
#include "walpost/model/table_name.h"
#include "walpost/util/string.h"
#include "walpost/util/string_pair.h"

#include <stdint.h>

enum partitioner {
    PARTITIONER_MURMUR2,
    PARTITIONER_CRC32,
    PARTITIONER_FNV1A
};
enum existing_rows {
    EXISTING_ROWS_UNSET,
    EXISTING_ROWS_SEND,
    EXISTING_ROWS_SKIP
};
enum auto_mode {
    AUTO_MODE_AUTO,
    AUTO_MODE_OFF
};
enum log_format {
    LOG_FORMAT_TEXT,
    LOG_FORMAT_JSON
};
enum log_level {
    LOG_LEVEL_DEBUG,
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARNING,
    LOG_LEVEL_ERROR
};

struct postgres_config {
    char *conninfo;
    char *password_file;
    char *password_command;
    struct table_name_list tables; /* empty with `--table none` */
    char *slot;
    char *publication; /* never NULL */
    char *row_filter;
    char *message_prefix;
};

struct kafka_config {
    char *brokers;
    struct string_pair_list properties; /* -X */
    char *config_file;
    char *password_file;
    char *token_file;
    char *token_command;
    enum partitioner partitioner;
    bool create_topics;
    int64_t partition_count;    /* -1: the broker's default */
    int64_t replication_factor; /* -1: the broker's default */
    struct string_pair_list topic_configs;
};

struct delivery_config {
    char *dead_letter_topic;
    int64_t missing_topic_timeout_ms; /* 0: events wait indefinitely */
    bool exactly_once;
    char *checkpoint_topic;
    int64_t max_buffer_bytes;
    int64_t max_event_bytes;
    int64_t drain_timeout_ms;
    enum auto_mode pacing;
    enum auto_mode catch_up;
    int64_t catch_up_after_bytes;
};

struct observability_config {
    struct listen_address *listen_address; /* NULL with `--listen off` */
    enum log_format log_format;
    enum log_level log_level;
};

/* The flags that only some commands accept. */
struct command_config {
    struct string_list arguments; /* the positional arguments after the command's name */
    bool run_init;
    bool until_caught_up;
    bool retire_checkpoint;
    bool create_table;
    bool partition_by_day;
    bool print_sql;
    bool new_slot;
    bool accept_gap;
    bool force;
    bool json;
    enum existing_rows existing_rows;
    char *where;
    char *order_by;
    char *worker_file;
};

/* In every part, a string is NULL if its flag has no default and was not given. */
struct config {
    struct postgres_config postgres;
    struct kafka_config kafka;
    struct record_options record;
    struct record_template *record_template; /* `record`, parsed */
    struct delivery_config delivery;
    struct cleanup_config cleanup;
    struct observability_config observability;
    struct command_config command;
};

/* Whether `run` or `tail` exits when its task is complete, instead of running until a signal. */
static inline bool config_is_one_shot(const struct config *config)
{
    return config->command.until_caught_up || config->command.retire_checkpoint;
}
