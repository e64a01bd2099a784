#include "walpost/postgres/validation/report.h"

#include "walpost/util/buffer.h"

#include <time.h>

bool validation_set_gap_hint(const struct config *config, struct error *err)
{
    return error_set_hint(
        err,
        "Run `walpost init --new-slot --existing-rows send` to go on and resend the "
        "rows that are in the table (--where narrows them), or with `skip` to accept "
        "the loss.%s",
        config->delivery.exactly_once ? " Then run `walpost run --retire-checkpoint`." : "");
}

/* The message suffix with the time and LSN at which the gap may start. The caller frees it. */
static char *describe_gap_start(const struct validation_context *context)
{
    struct buffer out = {};
    buffer_append_string(&out, ", so events may be missing");
    const time_t intact_at = context->baseline ? context->baseline->intact_at_s : 0;
    char formatted[sizeof "2027-01-01 00:00:00Z"];
    if (intact_at &&
        strftime(formatted, sizeof formatted, "%F %TZ", gmtime_r(&intact_at, &(struct tm){})))
        buffer_printf(&out, " since %s", formatted);
    if (context->catalog->slot.confirmed_lsn)
        buffer_printf(&out, " (the slot's confirmed_flush_lsn is " LSN_FORMAT ")",
                      LSN_ARGS(context->catalog->slot.confirmed_lsn));
    return buffer_take_string(&out);
}

struct error *validation_add_error(const struct validation_context *context, enum error_kind kind,
                                   const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *message = string_vformat(format, arguments);
    va_end(arguments);
    AUTO(string)
    char *gap_start = kind == ERROR_GAP ? describe_gap_start(context) : string_copy("");
    struct error err;
    error_write(&err, kind, "%s%s", message, gap_start);
    if (kind == ERROR_GAP)
        validation_set_gap_hint(context->config, &err);
    diagnostics_add(context->diagnostics, &err);
    return &context->diagnostics->items[context->diagnostics->count - 1];
}

struct error *validation_add_warning(const struct validation_context *context, const char *format,
                                     ...)
{
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *message = string_vformat(format, arguments);
    va_end(arguments);
    struct error *warning = validation_add_error(context, ERROR_SETUP, "%s", message);
    warning->severity = SEVERITY_WARNING;
    return warning;
}

bool validation_has_baseline(const struct validation_context *context)
{
    return context->baseline && context->baseline->reference;
}

bool validation_is_table_recorded(const struct validation_context *context,
                                  const struct catalog_table *table)
{
    return context->baseline && baseline_has_table(context->baseline, table);
}

bool validation_check_no_errors(const struct diagnostics *diagnostics, struct error *err)
{
    const struct error *failure = diagnostics_find_error(diagnostics);
    if (failure)
        *err = *failure;
    return !failure;
}
