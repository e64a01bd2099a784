/* Settings from the command line and the environment. No message repeats a value. */
#include "walpost/cli/flags/sources.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

void flag_settings_add(struct flag_settings *settings, const struct flag *flag, const char *value,
                       const char *location)
{
    settings->items =
        memory_resize(settings->items, settings->count + 1, sizeof(struct flag_setting));
    settings->items[settings->count++] =
        (struct flag_setting){flag, string_copy(value), string_copy(location)};
}

const struct flag_setting *flag_settings_find_last(const struct flag_settings *settings,
                                                   const struct flag *flag)
{
    for (size_t i = settings->count; i-- > 0;)
        if (settings->items[i].flag == flag)
            return &settings->items[i];
    return nullptr;
}

void flag_settings_deinit(struct flag_settings *settings)
{
    for (size_t i = 0; i < settings->count; i++) {
        free(settings->items[i].value);
        free(settings->items[i].location);
    }
    free(settings->items);
}

void usage_errors_add_unknown_flag(struct diagnostics *usage_errors, const char *location,
                                   const char *input)
{
    AUTO(string) char *name = flag_normalize_name(input, strlen(input));
    const char *closest = flag_find_closest(name);
    AUTO(string)
    char *suggestion = closest ? string_format("Did you mean --%s?", closest) : nullptr;
    const char *hint = strchr(name, '.') ? "A Kafka property goes after -X, or in --kafka-config."
                       : suggestion      ? suggestion
                                         : "See walpost --help.";
    usage_errors_add(usage_errors, location, hint, "unknown flag %s", input);
}

/* Includes U+00A0, which is common in text copied from a web page. */
static size_t get_whitespace_length(const char *text)
{
    return strncmp(text, "\xC2\xA0", 2) == 0 ? 2 : isspace((unsigned char)*text) != 0;
}

char *flag_trim_whitespace(char *text)
{
    while (get_whitespace_length(text) > 0)
        text += get_whitespace_length(text);
    char *end = text;
    for (char *cursor = text; *cursor;) {
        size_t size = get_whitespace_length(cursor);
        cursor += size ? size : 1;
        end = size ? end : cursor;
    }
    *end = '\0';
    return text;
}

char *flag_find_unquoted(char *text, const char *characters)
{
    for (; *text && !strchr(characters, *text); text++) {
        char *closing = *text == '"' || *text == '\'' ? strchr(text + 1, *text) : nullptr;
        if (closing)
            text = closing;
    }
    return text;
}

static const struct flag *find_short_flag(char short_name)
{
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++)
        if (flag->short_name == short_name)
            return flag;
    return nullptr;
}

static void mask_secret(const struct flag *flag, char *value)
{
    char *equals = flag->type == FLAG_PAIRS ? strchr(value, '=') : nullptr;
    char *secret = equals ? equals + 1 : value;
    size_t size = strlen(secret);
    memset(secret, 0, size);
    memset(secret, '*', size < 3 ? size : 3);
}

static bool is_long_flag(const char *argument)
{
    return argument[0] == '-' && argument[1] == '-' && isalpha((unsigned char)argument[2]);
}

/* Returns the number of arguments consumed. */
static size_t read_flag(char **arguments, struct flag_settings *settings,
                        struct diagnostics *usage_errors)
{
    char *argument = arguments[0], *next = arguments[1];
    bool is_property = argument[1] == 'X';
    size_t size = is_property ? 2 : strcspn(argument, "= ");
    AUTO(string) char *input = string_format("%.*s", (int)size, argument);
    const struct flag *flag = argument[1] == '-' ? flag_find(input + 2)
                              : size == 2        ? find_short_flag(argument[1])
                                                 : nullptr;
    char *value =
        argument[size] ? argument + size + (!is_property || argument[size] == ' ') : nullptr;
    if (!flag) {
        usage_errors_add_unknown_flag(usage_errors, nullptr, input);
        return !value && next && *next != '-' && !command_find(next) ? 2 : 1;
    }
    if (flag->type == FLAG_BOOLEAN) {
        flag_settings_add(settings, flag, value ? value : "true", nullptr);
        return 1;
    }
    if (!value && (!next || is_long_flag(next))) {
        usage_errors_add(usage_errors, nullptr, nullptr, "%s needs a value: %s", input,
                         flag_get_metavar(flag));
        return 1;
    }
    flag_settings_add(settings, flag, value ? value : next, nullptr);
    if (flag->attributes & FLAG_SECRET)
        mask_secret(flag, value ? value : next);
    return value ? 1 : 2;
}

static void read_command(const char *argument, struct invocation *invocation,
                         struct diagnostics *usage_errors)
{
    const struct command *command = command_find(argument);
    if (command) {
        invocation->command = command;
    } else if (strcmp(argument, "help") == 0) {
        invocation->help = true;
    } else if (strcmp(argument, "version") == 0) {
        invocation->version = true;
    } else {
        const char *closest = command_find_closest(argument);
        AUTO(string)
        char *suggestion = closest ? string_format("Did you mean %s?", closest) : nullptr;
        usage_errors_add(usage_errors, nullptr, suggestion ? suggestion : "See walpost --help.",
                         "unknown command \"%.*s\"", (int)strcspn(argument, "=:"), argument);
    }
}

void flag_settings_read_arguments(char **argv, struct invocation *invocation,
                                  struct flag_settings *settings, struct diagnostics *usage_errors)
{
    bool flags_ended = false, has_command = false;
    for (size_t i = 1, consumed_count; argv[0] && argv[i]; i += consumed_count) {
        const char *argument = argv[i];
        consumed_count = 1;
        if (!flags_ended && strcmp(argument, "--") == 0) {
            flags_ended = true;
        } else if (!flags_ended && argument[0] == '-' && argument[1]) {
            consumed_count = read_flag(argv + i, settings, usage_errors);
        } else if (!has_command) {
            has_command = true;
            read_command(argument, invocation, usage_errors);
        } else if (invocation->command && !invocation->command->argument_synopsis) {
            /* The argument is not logged: it may be part of an unquoted connection string. */
            usage_errors_add(usage_errors, nullptr,
                             "Quote a value that contains whitespace. A boolean flag takes its "
                             "value as --name=false.",
                             "unexpected argument at position %zu: %s takes no arguments", i,
                             invocation->command->name);
        } else {
            string_list_add(&invocation->config.command.arguments, argument);
        }
    }
}

/* Kubernetes sets these in every pod, for each service whose name starts with "walpost". */
static bool is_service_link(const char *entry)
{
    static const char *const patterns[] = {"*_SERVICE_HOST=*", "*_SERVICE_PORT*", "*_PORT=*p://*",
                                           "*_PORT_[0-9]*"};
    for (size_t i = 0; i < ARRAY_LENGTH(patterns); i++)
        if (fnmatch(patterns[i], entry, 0) == 0)
            return true;
    return false;
}

/* A repeatable flag's variable may end in a number: WALPOST_HEADER_2. */
static const struct flag *find_flag_for_variable(char *name)
{
    const struct flag *flag = flag_find(name);
    char *last = strrchr(name, '-');
    if (flag || !last || !last[1] || last[1 + strspn(last + 1, "0123456789")])
        return flag;
    AUTO(string) char *base_name = flag_normalize_name(name, (size_t)(last - name));
    flag = flag_find(base_name);
    return flag && flag_is_repeatable(flag) ? flag : nullptr;
}

static void read_variable(char *entry, struct flag_settings *settings,
                          struct diagnostics *usage_errors)
{
    AUTO(string) char *name = flag_normalize_name(entry, strcspn(entry, "="));
    const struct flag *flag = find_flag_for_variable(name);
    if (!flag && is_service_link(entry))
        return;
    char *rest = entry;
    const char *variable = strsep(&rest, "=");
    if (!flag) {
        const char *closest = flag_find_closest(name);
        AUTO(string) char *closest_variable = closest ? flag_to_variable_name(closest) : nullptr;
        AUTO(string)
        char *suggestion = closest ? string_format("Did you mean %s?", closest_variable) : nullptr;
        usage_errors_add(usage_errors, nullptr,
                         suggestion ? suggestion : "See walpost --help, or unset it.",
                         "unknown variable %s", variable);
        return;
    }
    for (char *value; (value = strsep(&rest, flag_is_repeatable(flag) ? "\n" : ""));)
        if (*(value = flag_trim_whitespace(value)))
            flag_settings_add(settings, flag, value, variable);
}

static int compare_variables(const void *a, const void *b)
{
    const char *first = *(char *const *)a, *second = *(char *const *)b;
    return strverscmp(first, second);
}

void flag_settings_read_environment(char *const *environment, struct flag_settings *settings,
                                    struct diagnostics *usage_errors)
{
    AUTO(string_list) struct string_list variables = {};
    for (; *environment; environment++)
        if (strstr(*environment, "WALPOST_") == *environment)
            string_list_add(&variables, *environment);
    if (variables.count > 0)
        qsort(variables.items, variables.count, sizeof(char *), compare_variables);
    for (size_t i = 0; i < variables.count; i++)
        read_variable(variables.items[i], settings, usage_errors);
}
