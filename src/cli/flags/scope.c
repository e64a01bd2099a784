#include "walpost/cli/flags/scope.h"

#include "walpost/cli/flags/values.h"
#include "walpost/util/buffer.h"

#include <string.h>

static bool has_form(const struct flag *flag, const char *base, const char *suffix)
{
    AUTO(string) char *form = string_format("%s%s", base, suffix);
    return choices_find_index(flag->commands, form) >= 0;
}

static bool command_takes_flag(const struct invocation *invocation, const struct flag *flag)
{
    const struct config *config = &invocation->config;
    const char *name = invocation->command->name;
    AUTO(string)
    char *base = string_format("%s%s", name, config->command.run_init ? " --init" : "");
    AUTO(string)
    char *action = string_format(
        " %s", config->command.arguments.count ? config->command.arguments.items[0] : "");
    return has_form(flag, name, "") || has_form(flag, name, action) || has_form(flag, base, "") ||
           (config->command.create_table && has_form(flag, base, " --create-table")) ||
           (config->command.existing_rows == EXISTING_ROWS_SEND &&
            has_form(flag, base, " --existing-rows send"));
}

static void report_misplaced_flag(const struct flag *flag, struct diagnostics *usage_errors)
{
    AUTO(buffer) struct buffer list = {};
    AUTO(string) char *forms = string_copy(flag->commands);
    for (char *rest = forms, *form; (form = strsep(&rest, "|"));) {
        const char *separator = list.size == 0 ? "" : rest ? ", " : " and ";
        buffer_printf(&list, "%s`walpost %s`", separator, form);
    }
    usage_errors_add(usage_errors, nullptr, "Remove the flag, or use a command that takes it.",
                     "--%s applies only to %s", flag->name, buffer_get_string(&list));
}

/* In the table, each flag follows those that it depends on. */
void flag_scope_restrict(const struct flag_settings *from_arguments, struct invocation *invocation,
                         struct diagnostics *usage_errors)
{
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++) {
        if (!flag->commands || command_takes_flag(invocation, flag))
            continue;
        if (flag_settings_find_last(from_arguments, flag))
            report_misplaced_flag(flag, usage_errors);
        flag_values_unset(flag, invocation);
    }
}
