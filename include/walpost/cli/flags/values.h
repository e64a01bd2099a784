/* Validates settings against their flags' types, and stores them. */
#pragma once

#include "walpost/cli/flags/sources.h"

/* Stores one source's settings in `invocation`, overriding earlier sources. */
void flag_values_apply(const struct flag_settings *settings, struct invocation *invocation,
                       struct diagnostics *usage_errors);

/* Resets a boolean, string or choice flag that has no default to its zero value. */
void flag_values_unset(const struct flag *flag, struct invocation *invocation);

/* Frees the strings and lists that flag_values_apply() stored. */
void flag_values_deinit(struct invocation *invocation);
