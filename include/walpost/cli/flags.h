/* Fills `struct config` from the command line, the environment and --flags-file, by precedence. */
#pragma once

#include "walpost/cli/commands.h"
#include "walpost/util/error.h"

/* The text of the structured flags, which flags_parse() parses into `struct config`. */
struct unparsed_flags {
    struct string_list tables;
    struct string_list kafka_properties;
    struct string_list topic_configs;
    char *after_publish;
    char *listen_address;
};

struct invocation {
    const struct command *command; /* NULL if it is missing or unknown */
    struct config config;
    struct unparsed_flags unparsed;
    char *flags_file;
    bool help;
    bool version;
    enum generated_format {
        GENERATE_NONE,
        GENERATE_MARKDOWN,
        GENERATE_MAN,
        GENERATE_BASH,
        GENERATE_ZSH
    } generate;
};

/*
 * Adds every error to `usage_errors`, and overwrites in `argv` the values that may hold a secret.
 * Both arrays end with NULL. The caller releases `invocation` on failure too.
 */
void flags_parse(char **argv, char *const *environment, struct invocation *invocation,
                 struct diagnostics *usage_errors);

void invocation_deinit(struct invocation *invocation);
static inline void auto_invocation(struct invocation *invocation)
{
    invocation_deinit(invocation);
}
