#include "walpost/debezium/import_context.h"

#include <fnmatch.h>
#include <strings.h>

#define FORMAT_ARGUMENTS(name, format)                                                             \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    AUTO(string) char *(name) = string_vformat(format, arguments);                                 \
    va_end(arguments)

void import_write_flag(const struct import_context *import, const char *name, const char *format,
                       ...)
{
    FORMAT_ARGUMENTS(value, format);
    bool is_unquoted = *value && *value != '\'' && !strpbrk(value, "\"#\\ \t\r\n");
    buffer_printf(import->out, "%s = %s", name, is_unquoted ? "" : "\"");
    for (const char *cursor = value; *cursor; cursor++) {
        const char *special = "\"\\\n\r\t";
        const char *found = strchr(special, *cursor);
        buffer_printf(import->out, found ? "\\%c" : "%c",
                      found ? "\"\\nrt"[found - special] : *cursor);
    }
    buffer_append_string(import->out, is_unquoted ? "\n" : "\"\n");
}

void import_write_comment(const struct import_context *import, const char *format, ...)
{
    FORMAT_ARGUMENTS(comment, format);
    buffer_append_string(import->out, "# ");
    for (const char *cursor = comment; *cursor; cursor++)
        buffer_printf(import->out, *cursor == '\n' || *cursor == '\r' ? "\n# " : "%c", *cursor);
    buffer_append_string(import->out, "\n");
}

void import_add_error(const struct import_context *import, const char *hint, const char *format,
                      ...)
{
    FORMAT_ARGUMENTS(message, format);
    struct error err;
    error_write(&err, ERROR_USAGE, "%s", message);
    error_write_hint(&err, "%s", hint);
    diagnostics_add(import->errors, &err);
}

const char *import_get_string(const struct import_context *import, const char *prefix,
                              const char *key, const char *default_value)
{
    const char *value = connect_config_get_value(import->connector, prefix, key, default_value);
    if (value && fnmatch("*${*:*}*", value, 0) == 0)
        import_add_error(import, "Replace the reference with its value.",
                         "%s%s comes from a config provider", prefix, key);
    return value;
}

bool import_get_boolean(const struct import_context *import, const struct connect_config *config,
                        const char *prefix, const char *key, bool default_value)
{
    const char *value =
        connect_config_get_value(config, prefix, key, default_value ? "true" : "false");
    if (strcasecmp(value, "true") != 0 && strcasecmp(value, "false") != 0)
        import_add_error(import, "Write true or false.", "%s%s is not a boolean", prefix, key);
    return strcasecmp(value, "true") == 0;
}
