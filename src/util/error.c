#include "walpost/util/error.h"

#include "walpost/util/string.h"
#include "walpost/util/utf8.h"

static void copy_truncated(char *out, size_t capacity, const char *text)
{
    size_t size = utf8_truncate(bytes_from_string(text), capacity - 1).size;
    memcpy(out, text, size);
    out[size] = '\0';
}

void error_write(struct error *err, enum error_kind kind, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *message = string_vformat(format, arguments);
    va_end(arguments);
    err->kind = kind;
    err->severity = SEVERITY_ERROR;
    err->is_user_message = false;
    err->sqlstate[0] = err->hint[0] = '\0';
    copy_truncated(err->message, sizeof(err->message), message);
}

void error_write_warning(struct error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *message = string_vformat(format, arguments);
    va_end(arguments);
    error_write(err, ERROR_SETUP, "%s", message);
    err->severity = SEVERITY_WARNING;
}

void error_write_hint(struct error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *hint = string_vformat(format, arguments);
    va_end(arguments);
    copy_truncated(err->hint, sizeof(err->hint), hint);
}

void error_write_prefix(struct error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *context = string_vformat(format, arguments);
    va_end(arguments);
    AUTO(string) char *message = string_format("%s: %s", context, err->message);
    copy_truncated(err->message, sizeof(err->message), message);
}

void diagnostics_add(struct diagnostics *diagnostics, const struct error *err)
{
    diagnostics->items = memory_resize(diagnostics->items, diagnostics->count + 1, sizeof(*err));
    diagnostics->items[diagnostics->count++] = *err;
}

const struct error *diagnostics_find_error(const struct diagnostics *diagnostics)
{
    for (size_t i = 0; i < diagnostics->count; i++)
        if (diagnostics->items[i].severity == SEVERITY_ERROR)
            return &diagnostics->items[i];
    return nullptr;
}

void diagnostics_deinit(struct diagnostics *diagnostics)
{
    free(diagnostics->items);
    *diagnostics = (struct diagnostics){};
}
