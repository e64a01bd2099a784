#include "walpost/cli/output.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum output_result output_flush(struct error *err)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return OUTPUT_WRITTEN;
    int saved_errno = errno;
    clearerr(stdout);
    if (saved_errno == EPIPE)
        return OUTPUT_CLOSED;
    error_write(err, ERROR_SETUP, "could not write to standard output: %s", strerror(saved_errno));
    return OUTPUT_FAILED;
}

void output_print_escaped(const char *special_characters, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    for (; *format; format++) {
        if (*format != '%') {
            putchar(*format);
            continue;
        }
        for (const char *c = va_arg(arguments, const char *); *c; c++)
            printf(strchr(special_characters, *c) ? "\\%c" : "%c", *c);
    }
    va_end(arguments);
}
