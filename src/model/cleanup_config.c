#include "walpost/model/cleanup_config.h"

#include "walpost/util/string_syntax.h"

#include <strings.h>

static const char *skip_whitespace(const char *text)
{
    return text + strspn(text, " \t\r\n");
}

static bool is_keyword(const char *text, const char *keyword)
{
    size_t size = strlen(keyword);
    return strncasecmp(text, keyword, size) == 0 && !*skip_whitespace(text + size);
}

/* Reads up to one of `delimiters`, or a token quoted with `quote`. NULL if it is unterminated. */
static char *read_token(const char **cursor, char quote, const char *delimiters)
{
    const char *text = skip_whitespace(*cursor);
    if (*text != quote) {
        size_t size = strcspn(text, delimiters);
        *cursor = text + size;
        return string_copy_trimmed(text, size);
    }
    AUTO(buffer) struct buffer token = {};
    const char *rest = string_unquote(text, &token);
    if (!rest)
        return nullptr;
    *cursor = skip_whitespace(rest);
    return buffer_take_string(&token);
}

static bool read_assignment(const char **cursor, struct cleanup_assignment *assignment,
                            struct error *err)
{
    assignment->column = read_token(cursor, '"', "=,");
    if (!assignment->column)
        return error_set(err, ERROR_USAGE, "a column's closing quote is missing");
    if (!*assignment->column)
        return error_set(err, ERROR_USAGE, "a column's name is missing");
    assignment->uses_current_time = **cursor != '=';
    if (assignment->uses_current_time)
        return true;

    *cursor = skip_whitespace(*cursor + 1);
    bool is_quoted = **cursor == '\'';
    assignment->value = read_token(cursor, '\'', ",");
    if (!assignment->value)
        return error_set(err, ERROR_USAGE, "a value's closing quote is missing");
    if (is_quoted)
        return true;
    if (!*assignment->value)
        return error_set(err, ERROR_USAGE, "the value for column \"%s\" is missing",
                         assignment->column);
    assignment->uses_current_time = is_keyword(assignment->value, "now()") ||
                                    is_keyword(assignment->value, "current_timestamp");
    if (assignment->uses_current_time || is_keyword(assignment->value, "null")) {
        free(assignment->value);
        assignment->value = nullptr;
    }
    return true;
}

static bool read_assignments(const char *cursor, struct cleanup_config *cleanup_config,
                             struct error *err)
{
    for (;; cursor++) {
        cleanup_config->assignments =
            memory_resize(cleanup_config->assignments, cleanup_config->assignment_count + 1,
                          sizeof(struct cleanup_assignment));
        struct cleanup_assignment *assignment =
            &cleanup_config->assignments[cleanup_config->assignment_count++];
        *assignment = (struct cleanup_assignment){};
        if (!read_assignment(&cursor, assignment, err))
            return false;
        if (!*cursor)
            return true;
        if (*cursor != ',')
            return error_set(err, ERROR_USAGE, "a comma is missing before \"%s\"", cursor);
    }
}

bool cleanup_config_parse(const char *text, struct cleanup_config *cleanup_config,
                          struct error *err)
{
    *cleanup_config = (struct cleanup_config){};
    text = skip_whitespace(text);
    if (is_keyword(text, "keep"))
        return true;
    if (is_keyword(text, "delete")) {
        cleanup_config->action = CLEANUP_DELETE;
        return true;
    }
    if (strncasecmp(text, "mark:", strlen("mark:")) == 0) {
        cleanup_config->action = CLEANUP_MARK;
        if (read_assignments(text + strlen("mark:"), cleanup_config, err))
            return true;
        error_write_prefix(err, "--after-publish");
    } else {
        error_write(err, ERROR_USAGE, "--after-publish cannot be \"%s\"", text);
    }
    return error_set_hint(err, "Give keep, delete or mark:COLUMN[=VALUE],... such as "
                               "mark:published_at or mark:status=SENT,processed_at.");
}

void cleanup_config_deinit(struct cleanup_config *cleanup_config)
{
    for (size_t i = 0; i < cleanup_config->assignment_count; i++) {
        free(cleanup_config->assignments[i].column);
        free(cleanup_config->assignments[i].value);
    }
    free(cleanup_config->assignments);
    *cleanup_config = (struct cleanup_config){};
}
