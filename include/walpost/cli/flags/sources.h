/* The three sources of flags. Each reader returns its settings in order, without validation. */
#pragma once

#include "walpost/cli/flags/table.h"
#include "walpost/cli/usage_errors.h"

struct flag_setting {
    const struct flag *flag;
    char *value;
    char *location; /* "WALPOST_SLOT" or "a.flags line 3"; NULL on the command line */
};

struct flag_settings {
    struct flag_setting *items;
    size_t count;
};

void flag_settings_add(struct flag_settings *settings, const struct flag *flag, const char *value,
                       const char *location);
/* The last setting of `flag`, or NULL. */
const struct flag_setting *flag_settings_find_last(const struct flag_settings *settings,
                                                   const struct flag *flag);
void flag_settings_deinit(struct flag_settings *settings);
static inline void auto_flag_settings(struct flag_settings *settings)
{
    flag_settings_deinit(settings);
}

/* Also sets the invocation's command and arguments, and wipes secrets from `argv`. */
void flag_settings_read_arguments(char **argv, struct invocation *invocation,
                                  struct flag_settings *settings, struct diagnostics *usage_errors);
void flag_settings_read_environment(char *const *environment, struct flag_settings *settings,
                                    struct diagnostics *usage_errors);
/* `text` is the contents of the flags file at `path`. */
void flag_settings_read_file(const char *text, const char *path, struct flag_settings *settings,
                             struct diagnostics *usage_errors);

/* For a flag that does not exist. `input` holds its name only. */
void usage_errors_add_unknown_flag(struct diagnostics *usage_errors, const char *location,
                                   const char *input);

/* Trims whitespace from both ends, in place. */
char *flag_trim_whitespace(char *text);

/* The first of `characters` that is outside SQL's single and double quotes, or the end of `text`.
 */
char *flag_find_unquoted(char *text, const char *characters);
