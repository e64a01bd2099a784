/* The parsed value of --after-publish. */
#pragma once

#include "walpost/util/error.h"

enum cleanup_action {
    CLEANUP_KEEP,
    CLEANUP_DELETE,
    CLEANUP_MARK
};

struct cleanup_assignment {
    char *column;
    bool uses_current_time; /* no value was given: the column is set to the current time */
    char *value;            /* used unless `uses_current_time`; NULL is SQL's NULL */
};

struct cleanup_config {
    enum cleanup_action action;
    struct cleanup_assignment *assignments;
    size_t assignment_count;
};

/*
 * Reads `keep`, `delete` or `mark:COLUMN[=VALUE],...`. A column may be in double quotes and a value
 * in single quotes, as in SQL. Fails with ERROR_USAGE. The caller releases `cleanup_config` on
 * failure too.
 */
[[nodiscard]] bool cleanup_config_parse(const char *text, struct cleanup_config *cleanup_config,
                                        struct error *err);

void cleanup_config_deinit(struct cleanup_config *cleanup_config);
static inline void auto_cleanup_config(struct cleanup_config *cleanup_config)
{
    cleanup_config_deinit(cleanup_config);
}
