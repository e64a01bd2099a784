#include "walpost/cli/flags/values.h"

#include <string.h>

struct unit {
    const char *suffixes;
    int64_t factor;
};

static const struct unit size_units[] = {
    {"b", 1}, {"k|kb|ki|kib", 1 << 10}, {"m|mb|mi|mib", 1 << 20}, {"g|gb|gi|gib", 1 << 30}, {}};
static const struct unit time_units[] = {
    {"ms", 1}, {"s|sec", 1000}, {"m|min", 60 * 1000}, {"h", 3600 * 1000}, {}};

static void *get_field(const struct flag *flag, struct invocation *invocation)
{
    return (char *)invocation + flag->offset;
}

static bool parse_quantity(const struct flag *flag, const char *text, int64_t *out)
{
    size_t size = strspn(text, flag->type == FLAG_INTEGER ? "-0123456789" : "0123456789.");
    char *end;
    double quantity = strtod(text, &end);
    if (size == 0 || end != text + size)
        return false;
    const char *suffix = end + strspn(end, " ");

    /* A nonzero duration requires a unit: a bare number could mean seconds or milliseconds. */
    int64_t factor = !*suffix && (flag->type != FLAG_DURATION || quantity == 0);
    if (flag->type != FLAG_INTEGER)
        for (const struct unit *unit = flag->type == FLAG_SIZE ? size_units : time_units;
             unit->factor; unit++)
            if (choices_find_index(unit->suffixes, suffix) >= 0)
                factor = unit->factor;
    quantity *= (double)factor;
    bool in_range = quantity >= (double)flag->min && quantity <= (double)flag->max;
    if (factor == 0 ||
        !(in_range || (flag->default_value && strcmp(text, flag->default_value) == 0)))
        return false;
    *out = (int64_t)quantity;
    return true;
}

/* Describes the valid values of `flag`. The caller frees it. */
static char *describe_expected_value(const struct flag *flag)
{
    switch (flag->type) {
    case FLAG_BOOLEAN:
        return string_copy("true or false");
    case FLAG_INTEGER:
        return string_format("an integer from %lld to %lld", (long long)flag->min,
                             (long long)flag->max);
    case FLAG_SIZE:
        return string_format("a size such as 32MB, from %lldkB to %lldGB",
                             (long long)flag->min >> 10, (long long)flag->max >> 30);
    case FLAG_DURATION:
        return string_format("a duration with a unit, such as 500ms or 25s, up to %lldh",
                             (long long)flag->max / 3600000);
    default:
        return string_copy(flag_get_metavar(flag));
    }
}

static bool store_item(const struct flag *flag, const char *item, struct string_list *list)
{
    if (!*item || (flag->type == FLAG_PAIRS && (*item == '=' || !strchr(item, '='))))
        return false;
    string_list_add(list, item);
    return true;
}

static bool store_items(const struct flag *flag, const char *text, struct string_list *list)
{
    if (!(flag->attributes & FLAG_COMMA_SEPARATED))
        return store_item(flag, text, list);
    AUTO(string) char *copy = string_copy(text);
    for (char *item = copy, *end; *item; item = end) {
        end = flag_find_unquoted(item, ",");
        if (*end)
            *end++ = '\0';
        if (!store_item(flag, flag_trim_whitespace(item), list))
            return false;
    }
    return true;
}

static bool store_value(const struct flag *flag, const char *text, void *field)
{
    int index;
    switch (flag->type) {
    case FLAG_BOOLEAN:
        index = choices_find_index("false|true|off|on|no|yes|0|1", text);
        *(bool *)field = index % 2 == 1;
        return index >= 0;
    case FLAG_STRING:
        free(*(char **)field);
        bool is_off = (flag->attributes & FLAG_ALLOWS_OFF) && choices_find_index("off", text) == 0;
        *(char **)field = is_off || !*text ? nullptr : string_copy(text);
        return true;
    case FLAG_CHOICE:
        index = choices_find_index(flag->metavar, text);
        if (index >= 0)
            *(unsigned *)field = (unsigned)index;
        return index >= 0;
    case FLAG_LIST:
    case FLAG_PAIRS:
        return store_items(flag, text, field);
    default:
        return parse_quantity(flag, text, field);
    }
}

static void apply_setting(const struct flag_setting *setting, void *field,
                          struct diagnostics *usage_errors)
{
    const struct flag *flag = setting->flag;
    const char *value = setting->value, *location = setting->location;
    const char *hint =
        flag->commands
            ? "In a deployment's permanent configuration, it could hide a later loss of events."
            : nullptr;
    if (location && (flag->attributes & FLAG_COMMAND_LINE_ONLY)) {
        usage_errors_add(usage_errors, location, hint, "--%s is allowed only on the command line",
                         flag->name);
    } else if (!*value && !(flag->attributes & FLAG_ALLOWS_EMPTY)) {
        AUTO(string) char *expected = describe_expected_value(flag);
        usage_errors_add(usage_errors, location, nullptr, "--%s needs a value: %s", flag->name,
                         expected);
    } else if (!store_value(flag, value, field)) {
        AUTO(string) char *expected = describe_expected_value(flag);
        if (flag->attributes & FLAG_SECRET)
            usage_errors_add(usage_errors, location, nullptr, "--%s (-%c) takes %s", flag->name,
                             flag->short_name, expected);
        else
            usage_errors_add(usage_errors, location, nullptr, "--%s takes %s, not \"%s\"",
                             flag->name, expected, value);
    }
}

static bool has_key(const struct string_list *pairs, const char *pair)
{
    for (size_t i = 0; i < pairs->count; i++)
        if (strncmp(pairs->items[i], pair, strcspn(pair, "=") + 1) == 0)
            return true;
    return false;
}

/* Pairs merge, so that one -X on the command line does not drop the file's TLS settings. */
static void merge_list(const struct flag *flag, struct string_list *current,
                       const struct string_list *overrides)
{
    struct string_list merged = {};
    for (size_t i = 0; flag->type == FLAG_PAIRS && i < current->count; i++)
        if (!has_key(overrides, current->items[i]))
            string_list_add(&merged, current->items[i]);
    for (size_t i = 0; i < overrides->count; i++)
        string_list_add(&merged, overrides->items[i]);
    string_list_deinit(current);
    *current = merged;
}

/*
 * For a repeated number, choice or boolean, the last value wins. A user may expect two patterns,
 * conditions, columns or files to combine, and ignoring the first would change what is sent.
 */
static void reject_second_value(const struct flag_settings *settings, size_t index,
                                struct diagnostics *usage_errors)
{
    const struct flag_setting *setting = &settings->items[index];
    const struct flag_settings earlier = {settings->items, index};
    const struct flag_setting *previous = setting->flag->type == FLAG_STRING
                                              ? flag_settings_find_last(&earlier, setting->flag)
                                              : nullptr;
    if (previous && strcmp(previous->value, setting->value) != 0)
        usage_errors_add(usage_errors, setting->location,
                         "It takes one value: remove one, or combine them.",
                         "--%s is given twice, with different values", setting->flag->name);
}

void flag_values_apply(const struct flag_settings *settings, struct invocation *invocation,
                       struct diagnostics *usage_errors)
{
    struct string_list *lists = memory_new(flag_count, sizeof(struct string_list));
    for (size_t i = 0; i < settings->count; i++) {
        const struct flag *flag = settings->items[i].flag;
        void *field =
            flag_is_repeatable(flag) ? &lists[flag - flag_table] : get_field(flag, invocation);
        apply_setting(&settings->items[i], field, usage_errors);
        reject_second_value(settings, i, usage_errors);
    }
    for (size_t i = 0; i < flag_count; i++) {
        if (lists[i].count > 0)
            merge_list(&flag_table[i], get_field(&flag_table[i], invocation), &lists[i]);
        string_list_deinit(&lists[i]);
    }
    free(lists);
}

void flag_values_unset(const struct flag *flag, struct invocation *invocation)
{
    void *field = get_field(flag, invocation);
    if (flag->type == FLAG_CHOICE)
        *(unsigned *)field = 0;
    else
        store_value(flag, flag->type == FLAG_BOOLEAN ? "false" : "", field);
}

void flag_values_deinit(struct invocation *invocation)
{
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++) {
        if (flag->type == FLAG_STRING)
            free(*(char **)get_field(flag, invocation));
        else if (flag_is_repeatable(flag))
            string_list_deinit(get_field(flag, invocation));
    }
}
