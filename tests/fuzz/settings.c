/*
 * Fuzzes user input: flags from each source, properties, connectors, names and tokens.
 * Nothing here opens a file, runs a command or looks up a host that an input names.
 */
#include "fuzz.h"
#include "walpost/cli/flags/values.h"
#include "walpost/debezium/import.h"
#include "walpost/kafka/java_config.h"
#include "walpost/kafka/oauth_token.h"
#include "walpost/model/cleanup_config.h"
#include "walpost/model/table_name.h"
#include "walpost/util/properties.h"

static void apply_settings(const struct flag_settings *settings, struct invocation *invocation,
                           struct diagnostics *usage_errors)
{
    flag_values_apply(settings, invocation, usage_errors);
    for (size_t i = 0; i < usage_errors->count; i++)
        expect_error(&usage_errors->items[i], ERROR_USAGE);
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++) {
        if (flag->type != FLAG_INTEGER && flag->type != FLAG_SIZE && flag->type != FLAG_DURATION)
            continue;
        int64_t amount;
        memcpy(&amount, (const char *)invocation + flag->offset, sizeof(amount));
        assert(amount == 0 || amount == -1 || (amount >= flag->min && amount <= flag->max));
    }
}

/* Converts line ends to CRLF. The caller frees it. */
static char *convert_to_crlf(const char *text)
{
    struct buffer out = {};
    for (const char *cursor = text; *cursor; cursor++) {
        if (*cursor == '\n' && (cursor == text || cursor[-1] != '\r'))
            buffer_append_string(&out, "\r");
        buffer_append(&out, cursor, 1);
    }
    return buffer_take_string(&out);
}

static void fuzz_flags_file(const struct input *input)
{
    AUTO(string) char *crlf = convert_to_crlf(input->strings[0]);
    AUTO(flag_settings) struct flag_settings settings = {};
    AUTO(flag_settings) struct flag_settings from_crlf = {};
    AUTO(diagnostics) struct diagnostics usage_errors = {};
    flag_settings_read_file(input->strings[0], "file", &settings, &usage_errors);
    flag_settings_read_file(crlf, "file", &from_crlf, &usage_errors);
    assert(from_crlf.count == settings.count);
    for (size_t i = 0; i < from_crlf.count; i++)
        assert(from_crlf.items[i].flag == settings.items[i].flag &&
               strcmp(from_crlf.items[i].value, settings.items[i].value) == 0 &&
               strcmp(from_crlf.items[i].location, settings.items[i].location) == 0);
    AUTO(invocation) struct invocation invocation = {};
    apply_settings(&settings, &invocation, &usage_errors);
    assert(!invocation.config.command.force && !invocation.config.command.new_slot);
}

static void fuzz_arguments(const struct input *input)
{
    static char program[] = "walpost";
    char **argv = memory_new(input->count + 2, sizeof(char *));
    argv[0] = program;
    memcpy(argv + 1, input->strings, input->count * sizeof(char *));
    AUTO(invocation) struct invocation invocation = {};
    AUTO(diagnostics) struct diagnostics usage_errors = {};
    AUTO(flag_settings) struct flag_settings variables = {};
    AUTO(flag_settings) struct flag_settings parsed = {};
    flag_settings_read_environment(argv, &variables, &usage_errors);
    apply_settings(&variables, &invocation, &usage_errors);
    assert(!invocation.config.command.force && !invocation.config.command.new_slot);
    flag_settings_read_arguments(argv, &invocation, &parsed, &usage_errors);
    apply_settings(&parsed, &invocation, &usage_errors);
    free(argv);
}

static void check_translation(const char *key, const char *value)
{
    if (strstr(key, "store.location"))
        return;
    struct string_list pairs = {};
    struct error err;
    if (java_config_translate_property(key, value, &pairs, &err))
        assert(pairs.count % 2 == 0);
    else
        expect_error(&err, ERROR_USAGE);
    string_list_deinit(&pairs);
}

static bool are_buffers_equal(const struct buffer *a, const struct buffer *b)
{
    return a->size == b->size && (a->size == 0 || memcmp(a->data, b->data, a->size) == 0);
}

static void fuzz_properties(const struct input *input)
{
    AUTO(string) char *crlf = convert_to_crlf(input->strings[0]);
    bool is_comparable = strlen(input->strings[0]) == input->fields[0].size;
    AUTO(properties) struct properties entry = {.remaining = input->fields[0]};
    AUTO(properties) struct properties from_crlf = {.remaining = bytes_from_string(crlf)};
    struct error err;
    while (properties_read_next(&entry)) {
        assert(entry.key.size + entry.value.size <= input->fields[0].size);
        if (is_comparable)
            assert(properties_read_next(&from_crlf) && from_crlf.line_number == entry.line_number &&
                   are_buffers_equal(&from_crlf.key, &entry.key) &&
                   are_buffers_equal(&from_crlf.value, &entry.value));
        check_translation(buffer_get_string(&entry.key), buffer_get_string(&entry.value));
    }
    if (!properties_check_end(&entry, &err))
        expect_error(&err, ERROR_USAGE);
    assert(!is_comparable || !properties_read_next(&from_crlf));
}

/* A connector and a worker. No value may inject another line in the flags file. */
static void fuzz_import(const struct input *input)
{
    AUTO(connect_config) struct connect_config connector = {};
    AUTO(connect_config) struct connect_config worker = {};
    struct error err;
    if (!connect_config_parse(&connector, bytes_from_string(input->strings[0]), &err) ||
        !connect_config_parse(&worker, bytes_from_string(input_get_string(input, 1)), &err)) {
        expect_error(&err, ERROR_USAGE);
        return;
    }
    AUTO(buffer) struct buffer out = {};
    AUTO(diagnostics) struct diagnostics errors = {};
    const struct import_context import = {&connector, &worker, &out, &errors};
    import_translate(&import);
    import_write_flag(&import, "topic", "%s", input->strings[0]);
    if (errors.count > 0)
        return;
    AUTO(flag_settings) struct flag_settings settings = {};
    flag_settings_read_file(buffer_get_string(&out), "file", &settings, &errors);
    assert(errors.count == 0);
    assert(strcmp(settings.items[settings.count - 1].value, input->strings[0]) == 0);
    for (size_t i = 0; i < settings.count; i++)
        assert(!strstr(settings.items[i].flag->name, "command"));
}

static void append_quoted(struct buffer *out, const char *text, char quote)
{
    buffer_append(out, &quote, 1);
    for (; *text; text++)
        buffer_printf(out, *text == quote ? "%1$c%1$c" : "%c", *text);
    buffer_append(out, &quote, 1);
}

/* Any nonempty text must round-trip when quoted. */
static void fuzz_table_name(const struct input *input)
{
    const char *schema = input_get_string(input, 0), *name = input_get_string(input, 1);
    struct error err;
    AUTO(table_name) struct table_name parsed = {};
    if (table_name_parse(schema, &parsed, &err))
        assert(*parsed.name && (!parsed.schema || *parsed.schema));
    else
        expect_error(&err, ERROR_USAGE);

    AUTO(buffer) struct buffer sql = {};
    append_quoted(&sql, schema, '"');
    buffer_append_string(&sql, ".");
    append_quoted(&sql, name, '"');
    AUTO(table_name) struct table_name quoted = {};
    if (table_name_parse(buffer_get_string(&sql), &quoted, &err))
        assert(strcmp(quoted.schema, schema) == 0 && strcmp(quoted.name, name) == 0);
    else
        assert(!*schema || !*name);
}

static void fuzz_cleanup_config(const struct input *input)
{
    const char *column = input_get_string(input, 0), *value = input_get_string(input, 1);
    struct error err;
    AUTO(cleanup_config) struct cleanup_config parsed = {};
    if (cleanup_config_parse(column, &parsed, &err))
        assert((parsed.action == CLEANUP_MARK) == (parsed.assignment_count > 0));
    else
        expect_error(&err, ERROR_USAGE);

    AUTO(buffer) struct buffer text = {};
    buffer_append_string(&text, "mark:");
    append_quoted(&text, column, '"');
    buffer_append_string(&text, "=");
    append_quoted(&text, value, '\'');
    AUTO(cleanup_config) struct cleanup_config quoted = {};
    if (cleanup_config_parse(buffer_get_string(&text), &quoted, &err))
        assert(quoted.assignment_count == 1 && strcmp(quoted.assignments[0].column, column) == 0 &&
               strcmp(quoted.assignments[0].value, value) == 0);
    else
        assert(!*column);
}

static void fuzz_oauth_token(const struct input *input)
{
    const int64_t now_ms = 1700000000000;
    int64_t expiry_ms;
    struct error err;
    AUTO(string) char *token = oauth_token_parse(input->strings[0], now_ms, &expiry_ms, &err);
    if (!token) {
        expect_error(&err, ERROR_SETUP);
        return;
    }
    assert(*token && (expiry_ms == 0 || expiry_ms > now_ms));
    for (const char *cursor = token; *cursor; cursor++)
        assert(*cursor > ' ' && *cursor < 0x7F);
}

const struct parser parsers[] = {
    {'f', fuzz_flags_file}, {'a', fuzz_arguments},      {'p', fuzz_properties},
    {'n', fuzz_table_name}, {'m', fuzz_cleanup_config}, {'t', fuzz_oauth_token},
    {'i', fuzz_import},
};
const size_t parser_count = ARRAY_LENGTH(parsers);
