/* Merges the flag sources, parses structured values and validates combinations of flags. */
#include "walpost/cli/flags.h"

#include "walpost/cli/flags/scope.h"
#include "walpost/cli/flags/values.h"
#include "walpost/kafka/client.h"
#include "walpost/postgres/connection.h"
#include "walpost/record/template.h"
#include "walpost/system/file.h"

#include <string.h>

static constexpr int MAX_IDENTIFIER_BYTES = 63;

static void apply_defaults(struct invocation *invocation, struct diagnostics *usage_errors)
{
    AUTO(flag_settings) struct flag_settings defaults = {};
    for (const struct flag *flag = flag_table; flag < flag_table + flag_count; flag++)
        if (flag->default_value)
            flag_settings_add(&defaults, flag, flag->default_value, nullptr);
    flag_values_apply(&defaults, invocation, usage_errors);
}

static void apply_file(const char *path, struct invocation *invocation,
                       struct diagnostics *usage_errors)
{
    struct error err;
    AUTO(string) char *text = file_read_text(path, "--flags-file", ERROR_USAGE, &err);
    if (!text) {
        diagnostics_add(usage_errors, &err);
        return;
    }
    AUTO(flag_settings) struct flag_settings settings = {};
    flag_settings_read_file(text, path, &settings, usage_errors);
    flag_values_apply(&settings, invocation, usage_errors);
}

static void parse_tables(const struct string_list *names, struct postgres_config *postgres,
                         struct diagnostics *usage_errors)
{
    for (size_t i = 0; i < names->count; i++) {
        struct error err;
        if (!table_name_list_add(&postgres->tables, names->items[i], &err)) {
            diagnostics_add(usage_errors, &err);
        } else if (choices_find_index("none", names->items[i]) != 0) {
            continue;
        } else if (names->count > 1) {
            usage_errors_add(usage_errors, nullptr, nullptr,
                             "--table none cannot be combined with another --table");
        } else if (!postgres->message_prefix) {
            usage_errors_add(usage_errors, nullptr, "Add --messages PREFIX, or name a table.",
                             "--table none requires --messages");
        } else {
            table_name_list_deinit(&postgres->tables);
        }
    }
    if (postgres->row_filter && postgres->tables.count == 0)
        usage_errors_add(usage_errors, nullptr, nullptr,
                         "--row-filter cannot be combined with --table none");
}

/* flag_values_apply() has already rejected any entry that is not KEY=VALUE. */
static void parse_pairs(const struct string_list *entries, struct string_pair_list *pairs)
{
    for (size_t i = 0; i < entries->count; i++) {
        AUTO(string) char *entry = string_copy(entries->items[i]);
        char *value = entry;
        const char *key = strsep(&value, "=");
        string_pair_list_add(pairs, key, value);
    }
}

static void validate_postgres_flags(struct config *config, struct diagnostics *usage_errors)
{
    struct error err;
    if (config->postgres.conninfo && !pg_validate_conninfo(config->postgres.conninfo, &err))
        diagnostics_add(usage_errors, &err);
    if (config->postgres.password_file && config->postgres.password_command)
        usage_errors_add(
            usage_errors, nullptr, "Remove one of them.",
            "--postgres-password-file and --postgres-password-command are mutually exclusive");

    size_t size = strspn(config->postgres.slot, "abcdefghijklmnopqrstuvwxyz0123456789_");
    if (config->postgres.slot[size] || size > MAX_IDENTIFIER_BYTES)
        usage_errors_add(
            usage_errors, nullptr, nullptr,
            "--slot takes up to 63 lower-case letters, digits and underscores, not \"%s\"",
            config->postgres.slot);
    if (!config->postgres.publication)
        config->postgres.publication = string_copy(config->postgres.slot);
    else if (strlen(config->postgres.publication) > MAX_IDENTIFIER_BYTES)
        usage_errors_add(usage_errors, nullptr, nullptr,
                         "--publication \"%s\" is longer than 63 bytes",
                         config->postgres.publication);
}

static void parse_delivery_flags(struct invocation *invocation, struct diagnostics *usage_errors)
{
    struct config *config = &invocation->config;
    struct error err;
    if (!cleanup_config_parse(invocation->unparsed.after_publish, &config->cleanup, &err))
        diagnostics_add(usage_errors, &err);
    if (config->delivery.dead_letter_topic &&
        !topic_validate_name("--dead-letter-topic", config->delivery.dead_letter_topic, &err))
        diagnostics_add(usage_errors, &err);
    if (config->delivery.missing_topic_timeout_ms > 0 && !config->delivery.dead_letter_topic)
        usage_errors_add(usage_errors, nullptr, "Pass --dead-letter-topic, or remove the flag.",
                         "--missing-topic-timeout requires --dead-letter-topic");
    if (!topic_validate_name("--checkpoint-topic", config->delivery.checkpoint_topic, &err))
        diagnostics_add(usage_errors, &err);
}

/* Opens no file and resolves no name: a command that does not use them may run on another host. */
static void parse_config(struct invocation *invocation, struct diagnostics *usage_errors)
{
    struct config *config = &invocation->config;
    struct error err;
    const struct unparsed_flags *unparsed = &invocation->unparsed;
    validate_postgres_flags(config, usage_errors);
    parse_tables(&unparsed->tables, &config->postgres, usage_errors);
    parse_pairs(&unparsed->kafka_properties, &config->kafka.properties);
    parse_pairs(&unparsed->topic_configs, &config->kafka.topic_configs);
    kafka_validate_properties(config, usage_errors);
    config->record_template = record_template_new(&config->record, usage_errors);
    parse_delivery_flags(invocation, usage_errors);
    if (unparsed->listen_address) {
        config->observability.listen_address = listen_address_parse(unparsed->listen_address, &err);
        if (!config->observability.listen_address)
            diagnostics_add(usage_errors, &err);
    }
}

/* A command may validate a flag again, so duplicate messages are skipped. */
static void validate_for_command(const struct invocation *invocation,
                                 struct diagnostics *usage_errors)
{
    AUTO(diagnostics) struct diagnostics command_errors = {};
    invocation->command->validate(&invocation->config, &command_errors);
    for (size_t i = 0; i < command_errors.count; i++) {
        bool is_duplicate = false;
        for (size_t j = 0; j < usage_errors->count; j++)
            is_duplicate |=
                strcmp(usage_errors->items[j].message, command_errors.items[i].message) == 0;
        if (!is_duplicate)
            diagnostics_add(usage_errors, &command_errors.items[i]);
    }
}

void flags_parse(char **argv, char *const *environment, struct invocation *invocation,
                 struct diagnostics *usage_errors)
{
    *invocation = (struct invocation){};
    AUTO(flag_settings) struct flag_settings from_arguments = {};
    AUTO(flag_settings) struct flag_settings from_environment = {};
    flag_settings_read_arguments(argv, invocation, &from_arguments, usage_errors);
    flag_settings_read_environment(environment, &from_environment, usage_errors);

    apply_defaults(invocation, usage_errors);
    const struct flag_setting *file =
        flag_settings_find_last(&from_arguments, flag_find("flags-file"));
    file = file ? file : flag_settings_find_last(&from_environment, flag_find("flags-file"));
    if (file && *file->value)
        apply_file(file->value, invocation, usage_errors);
    flag_values_apply(&from_environment, invocation, usage_errors);
    flag_values_apply(&from_arguments, invocation, usage_errors);

    if (invocation->command)
        flag_scope_restrict(&from_arguments, invocation, usage_errors);
    parse_config(invocation, usage_errors);
    if (invocation->command && invocation->command->validate)
        validate_for_command(invocation, usage_errors);
}

void invocation_deinit(struct invocation *invocation)
{
    record_template_free(invocation->config.record_template);
    cleanup_config_deinit(&invocation->config.cleanup);
    table_name_list_deinit(&invocation->config.postgres.tables);
    string_pair_list_deinit(&invocation->config.kafka.properties);
    string_pair_list_deinit(&invocation->config.kafka.topic_configs);
    listen_address_free(invocation->config.observability.listen_address);
    flag_values_deinit(invocation);
    string_list_deinit(&invocation->config.command.arguments);
}
