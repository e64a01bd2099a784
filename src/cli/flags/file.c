/* Settings from a flags file: one per line, as `name = value`, `--name value` or a bare boolean
 * flag. */
#include "walpost/cli/flags/sources.h"

#include "walpost/util/buffer.h"

#include <ctype.h>

static bool is_end_of_line(const char *rest)
{
    rest += strspn(rest, " \t");
    return !*rest || *rest == '#';
}

/* False unless the quotes enclose the whole value, as those of "Shop"."Outbox" do not. */
static bool unquote_value(const char *text, struct buffer *out)
{
    static const char letters[] = "\"\\ntr", replacements[] = "\"\\\n\t\r";
    char quote = *text;
    if (quote != '"' && quote != '\'')
        return false;
    for (text++; *text && *text != quote; text++) {
        bool is_escape = quote == '"' && text[0] == '\\' && text[1];
        const char *letter = is_escape ? strchr(letters, text[1]) : nullptr;
        buffer_append(out, letter ? &replacements[letter - letters] : text, 1);
        text += letter != nullptr;
    }
    return *text && is_end_of_line(text + 1);
}

/* In `table = "Outbox"` the quotes are SQL's. In `table = "shop.outbox"` they are the file's. */
static bool has_sql_quotes(const struct flag *flag, const char *text, const char *content)
{
    return flag == flag_find("table") && *text == '"' && !strpbrk(content, "\".,") &&
           content[strspn(content, "abcdefghijklmnopqrstuvwxyz0123456789_")];
}

static void strip_comment(char *text)
{
    for (char *cursor = text; *(cursor = flag_find_unquoted(cursor, "#")); cursor++) {
        if (cursor == text || isblank((unsigned char)cursor[-1])) {
            *cursor = '\0';
            return;
        }
    }
}

static void read_value(const struct flag *flag, char *text, const char *location,
                       struct flag_settings *settings, struct diagnostics *usage_errors)
{
    AUTO(buffer) struct buffer content = {};
    if (unquote_value(text, &content) && !has_sql_quotes(flag, text, buffer_get_string(&content))) {
        flag_settings_add(settings, flag, buffer_get_string(&content), location);
        return;
    }
    if ((*text == '"' || *text == '\'') && !strchr(text + 1, *text)) {
        usage_errors_add(usage_errors, location, nullptr, "the value of --%s has no closing quote",
                         flag->name);
        return;
    }
    if (!(flag->attributes & FLAG_VERBATIM))
        strip_comment(text);
    flag_settings_add(settings, flag, flag_trim_whitespace(text), location);
}

static void read_line(char *line, const char *location, struct flag_settings *settings,
                      struct diagnostics *usage_errors)
{
    size_t size = 0;
    if (strncmp(line, "-X", 2) == 0)
        size = 2;
    else
        while (isalnum((unsigned char)line[size]) || (line[size] && strchr("-_.", line[size])))
            size++;
    AUTO(string) char *name = flag_normalize_name(line, size);
    const struct flag *flag = flag_find(name);
    char *rest = flag_trim_whitespace(line + size);
    bool has_separator = *rest == '=' || *rest == ':';

    if (size == 0) {
        usage_errors_add(usage_errors, location, "Write name = value, one flag per line.",
                         "syntax error: expected a flag name");
    } else if (!flag) {
        line[size] = '\0';
        usage_errors_add_unknown_flag(usage_errors, location, line);
    } else if (flag == flag_find("flags-file")) {
        usage_errors_add(usage_errors, location, nullptr,
                         "a flags file cannot name another --flags-file");
    } else if (flag->type == FLAG_BOOLEAN && is_end_of_line(rest)) {
        flag_settings_add(settings, flag, "true", location);
    } else {
        read_value(flag, flag_trim_whitespace(rest + has_separator), location, settings,
                   usage_errors);
    }
}

void flag_settings_read_file(const char *text, const char *path, struct flag_settings *settings,
                             struct diagnostics *usage_errors)
{
    for (size_t line_number = 1; *text; line_number++) {
        size_t size = strcspn(text, "\r\n");
        AUTO(string) char *copy = memory_new(size + 1, 1);
        char *line = flag_trim_whitespace(memcpy(copy, text, size));
        text += size;
        text += *text == '\r';
        text += *text == '\n';
        if (!is_end_of_line(line)) {
            AUTO(string) char *location = string_format("%s line %zu", path, line_number);
            read_line(line, location, settings, usage_errors);
        }
    }
}
