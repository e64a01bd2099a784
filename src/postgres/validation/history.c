/* Validates the flags and the catalog against what the publication's comment has recorded. */
#include "walpost/postgres/publication_comment.h"
#include "walpost/postgres/validation/report.h"

static bool is_missing(const struct catalog *catalog, const char *sql_name)
{
    for (size_t i = 0; sql_name && i < catalog->table_count; i++)
        if (!catalog->tables[i].oid && strcmp(catalog->tables[i].sql_name, sql_name) == 0)
            return true;
    return false;
}

/* Another publication may carry anything, but every table in the one from init is an outbox. */
static void validate_unlisted_tables(const struct validation_context *context)
{
    const struct config *config = context->config;
    json_auto_t *unlisted = json_loads(context->catalog->publication.unlisted_tables, 0, nullptr);
    const char *oid;
    json_t *name;
    json_object_foreach(unlisted, oid, name)
    {
        if (is_missing(context->catalog, baseline_get_recorded_name(context->baseline, oid)))
            continue; /* It is reported as renamed. */
        AUTO(string) char *publication = pg_quote_identifier(config->postgres.publication);
        error_write_hint(
            validation_add_error(context, ERROR_SETUP,
                                 "publication \"%s\" also carries table %s, whose events would be "
                                 "skipped",
                                 config->postgres.publication, json_string_value(name)),
            "Name every table with --table, as for init. If this one's events are no "
            "longer needed, run: ALTER PUBLICATION %s DROP TABLE ONLY %s;",
            publication, json_string_value(name));
        return;
    }
}

static void validate_omitted_tables(const struct validation_context *context)
{
    const struct catalog *catalog = context->catalog;
    /* A misspelt --table is reported as that. */
    for (size_t i = 0; i < catalog->table_count; i++)
        if (!catalog->tables[i].oid && !validation_is_table_recorded(context, &catalog->tables[i]))
            return;
    const char *omitted = baseline_find_omitted_table(context->baseline);
    if (publication_comment_get_ownership(context->config, catalog) == OWNERSHIP_THIS_SLOT)
        validate_unlisted_tables(context);
    else if (omitted && !baseline_is_unused(context->baseline, catalog))
        error_write_hint(
            validation_add_error(context, ERROR_SETUP,
                                 "table %s is an outbox of slot \"%s\" but is not in --table, so "
                                 "its events would be skipped",
                                 omitted, context->config->postgres.slot),
            "Add it to --table. If its events are no longer needed, run `walpost "
            "init --accept-gap` with the present flags.");
}

void validation_check_omissions(const struct validation_context *context)
{
    const struct config *config = context->config;
    validate_omitted_tables(context);
    const char *prefix = baseline_get_message_prefix(context->baseline);
    bool omits_messages = prefix && (!config->postgres.message_prefix ||
                                     strcmp(config->postgres.message_prefix, prefix) != 0);
    if (omits_messages)
        error_write_hint(
            validation_add_error(context, ERROR_SETUP,
                                 "slot \"%s\" was set up with --messages %s, and those logical "
                                 "messages would be skipped",
                                 config->postgres.slot, prefix),
            "Pass --messages %s. If they are no longer needed, run `walpost init "
            "--accept-gap` with the present flags.",
            prefix);

    bool warns_of_function = !config->postgres.message_prefix && !omits_messages;
    for (size_t i = 0; i < context->catalog->table_count; i++) {
        const struct catalog_table *table = &context->catalog->tables[i];
        if (warns_of_function && table->has_message_function) {
            warns_of_function = false;
            error_write_hint(validation_add_warning(
                                 context,
                                 "function %s_emit_message exists in schema %s, and its events "
                                 "are skipped because --messages is off",
                                 table->name, table->schema),
                             "Pass --messages with its prefix to one relay, or drop the function.");
        }
        if (baseline_has_unsent_rows(context->baseline, table))
            error_write_hint(
                validation_add_warning(context,
                                       "init has not finished with the existing rows of table %s",
                                       table->sql_name),
                "Unless init is still running, run it again with --existing-rows "
                "send or skip.");
    }
}

void validation_check_baseline(const struct validation_context *context, const char *difference)
{
    const char *stored_gap = baseline_get_gap(context->baseline);
    struct error *err = nullptr;
    if (stored_gap && !(difference && strncmp(stored_gap, difference, strlen(difference)) == 0))
        err = validation_add_error(context, ERROR_SETUP, "an earlier validation found that %s",
                                   stored_gap);
    else if (difference)
        err = validation_add_error(context, ERROR_GAP, "%s", difference);
    if (!err)
        return;
    err->kind = ERROR_GAP;
    error_write_hint(err, "Run " ACCEPT_GAP_HINT);
    /* Replacing or dropping the table would remove the difference. A role that cannot store the
     * gap leaves it out, so that the baseline in its memory still equals the stored one. */
    if (context->table_gap && context->catalog->publication.is_writable)
        *context->table_gap = *err;
}
