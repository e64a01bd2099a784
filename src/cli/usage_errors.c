#include "walpost/cli/usage_errors.h"

#include "walpost/util/string.h"

static constexpr int MAX_USAGE_ERRORS = 100;

void usage_errors_add(struct diagnostics *usage_errors, const char *location, const char *hint,
                      const char *format, ...)
{
    if (usage_errors->count >= MAX_USAGE_ERRORS)
        return;
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *message = string_vformat(format, arguments);
    va_end(arguments);
    struct error err;
    error_write(&err, ERROR_USAGE, "%s%s%s", location ? location : "", location ? ": " : "",
                message);
    error_write_hint(&err, "%s", hint ? hint : "");
    diagnostics_add(usage_errors, &err);
}
