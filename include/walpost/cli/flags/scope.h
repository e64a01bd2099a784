/*
 * Restricts each flag to the usage forms in its `commands`. A form is a command's name, followed by
 * the subcommand or the flags that this flag depends on: "dead-letters list", "run --init
 * --create-table".
 */
#pragma once

#include "walpost/cli/flags/sources.h"

/*
 * Unsets each flag that the invocation's command does not take, so that one file can serve every
 * command. If the flag is among `from_arguments`, that is a usage error.
 */
void flag_scope_restrict(const struct flag_settings *from_arguments, struct invocation *invocation,
                         struct diagnostics *usage_errors);
