/* Parses and expands the --topic template. Every name that it returns is legal in Kafka. */
#include "walpost/record/topic_template.h"

#include "walpost/util/string_syntax.h"

#include <ctype.h>
#include <strings.h>

static constexpr int MAX_TOPIC_LENGTH = 249;
static constexpr int MAX_DISPLAYED_LENGTH = 80;
#define TOPIC_CHARACTERS "letters, digits, \".\", \"_\" and \"-\""
#define ILLEGAL_CHARACTER "is illegal: Kafka allows only " TOPIC_CHARACTERS

struct template_segment {
    enum {
        SEGMENT_LITERAL,
        SEGMENT_COLUMN,
        SEGMENT_SCHEMA,
        SEGMENT_TABLE
    } kind;
    char *text; /* or the column's name */
    size_t size;
    size_t field_index;
    bool to_lowercase;
};

struct topic_template {
    struct template_segment *segments;
    size_t segment_count;
    struct topic_regex *regex;
};

static bool has_only_legal_characters(struct bytes text)
{
    static const bool is_legal[256] = {['a' ... 'z'] = true, ['A' ... 'Z'] = true,
                                       ['0' ... '9'] = true, ['.'] = true,
                                       ['_'] = true,         ['-'] = true};
    bool are_all_legal = true;
    for (size_t i = 0; i < text.size; i++)
        are_all_legal &= is_legal[(unsigned char)text.data[i]];
    return are_all_legal;
}

/* Returns what completes "the name ...", or nullptr if it is legal. Characters are not checked. */
static const char *get_invalid_name_reason(struct bytes topic)
{
    if (topic.size == 0)
        return "is empty";
    if (topic.size > MAX_TOPIC_LENGTH)
        return "is longer than 249 characters";
    if (topic.size <= 2 && memcmp(topic.data, "..", topic.size) == 0)
        return "is reserved";
    return nullptr;
}

static bool parse_placeholder(struct template_segment *segment, const char *start, const char *end,
                              struct error *err)
{
    const char *bar = memchr(start, '|', (size_t)(end - start));
    AUTO(string)
    char *filter = bar ? string_copy_trimmed(bar + 1, (size_t)(end - bar - 1)) : nullptr;
    segment->text = string_copy_trimmed(start, (size_t)((bar ? bar : end) - start));
    segment->to_lowercase = filter != nullptr;
    segment->kind = strcasecmp(segment->text, "@schema") == 0  ? SEGMENT_SCHEMA
                    : strcasecmp(segment->text, "@table") == 0 ? SEGMENT_TABLE
                                                               : SEGMENT_COLUMN;
    if ((filter && strcasecmp(filter, "lower") != 0) || !segment->text[0] ||
        (segment->kind == SEGMENT_COLUMN && segment->text[0] == '@'))
        return error_set(err, ERROR_USAGE, "--topic has the unknown placeholder {%.*s}",
                         (int)(end - start), start);
    return true;
}

static bool parse_template(struct topic_template *template, const struct record_options *options,
                           struct error *err)
{
    const char *text = options->topic;
    for (const char *cursor = text; *cursor;) {
        template->segments = memory_resize(template->segments, template->segment_count + 1,
                                           sizeof *template->segments);
        struct template_segment *segment = &template->segments[template->segment_count++];
        *segment = (struct template_segment){.size = strcspn(cursor, "{}")};
        if (segment->size > 0) {
            segment->text = string_format("%.*s", (int)segment->size, cursor);
            cursor += segment->size;
            if (!options->topic_regex &&
                !has_only_legal_characters(bytes_from_string(segment->text)))
                return error_set(err, ERROR_USAGE,
                                 "--topic has \"%s\", but a topic has only " TOPIC_CHARACTERS,
                                 segment->text);
            continue;
        }
        const char *end = cursor + 1 + strcspn(cursor + 1, "{}");
        if (*cursor != '{' || *end != '}')
            return error_set(err, ERROR_USAGE, "--topic \"%s\" has an unmatched brace", text);
        if (!parse_placeholder(segment, cursor + 1, end, err))
            return false;
        cursor = end + 1;
    }
    const char *invalid_reason =
        strchr(text, '{') ? nullptr : get_invalid_name_reason(bytes_from_string(text));
    return !invalid_reason ||
           error_set(err, ERROR_USAGE, "--topic \"%s\" %s", text, invalid_reason);
}

static bool parse_regex_options(struct topic_template *template,
                                const struct record_options *options, struct error *err)
{
    if (!options->topic_regex != !options->topic_replacement)
        return error_set(err, ERROR_USAGE,
                         "--topic-regex and --topic-replacement must be given together");
    if (!options->topic_regex)
        return true;
    template->regex = topic_regex_new(options->topic_regex, options->topic_replacement, err);
    return template->regex != nullptr;
}

bool topic_validate_name(const char *flag, const char *name, struct error *err)
{
    const char *invalid_reason = has_only_legal_characters(bytes_from_string(name))
                                     ? get_invalid_name_reason(bytes_from_string(name))
                                     : ILLEGAL_CHARACTER;
    return !invalid_reason ||
           error_set(err, ERROR_USAGE, "%s \"%s\" %s", flag, name, invalid_reason);
}

struct topic_template *topic_template_new(const struct record_options *options,
                                          struct column_requirements *requirements,
                                          struct diagnostics *usage_errors)
{
    struct topic_template *template = memory_new(1, sizeof *template);
    struct error err;
    if (!parse_regex_options(template, options, &err))
        diagnostics_add(usage_errors, &err);
    if (!parse_template(template, options, &err)) {
        error_write_hint(&err, "Write a name with any of {column}, {column|lower}, {@schema} and "
                               "{@table}, such as {aggregate_type|lower}.events.");
        diagnostics_add(usage_errors, &err);
    }
    for (struct template_segment *segment = template->segments;
         segment < template->segments + template->segment_count; segment++)
        if (segment->kind == SEGMENT_COLUMN)
            segment->field_index = column_requirements_add(
                requirements,
                (struct column_requirement){.name = segment->text, .flag = "--topic"});
    return template;
}

void topic_template_free(struct topic_template *template)
{
    if (!template)
        return;
    for (size_t i = 0; i < template->segment_count; i++)
        free(template->segments[i].text);
    free(template->segments);
    topic_regex_free(template->regex);
    free(template);
}

static bool report_invalid_topic(const struct topic_template *template, const struct field *fields,
                                 struct bytes topic, struct error *err)
{
    AUTO(buffer) struct buffer escaped = {};
    buffer_append_string(&escaped, "\"");
    for (size_t i = 0; i < topic.size && i < MAX_DISPLAYED_LENGTH; i++) {
        unsigned char next = (unsigned char)topic.data[i];
        buffer_printf(&escaped, isprint(next) ? "%c" : "\\x%02X", next);
    }
    buffer_append_string(&escaped, topic.size > MAX_DISPLAYED_LENGTH ? "...\"" : "\"");
    for (size_t i = 0, column_count = 0; i < template->segment_count; i++)
        if (template->segments[i].kind == SEGMENT_COLUMN)
            buffer_printf(&escaped, " %s column \"%s\"", column_count++ ? "and" : "from",
                          fields[template->segments[i].field_index].column->name);
    const char *invalid_reason = get_invalid_name_reason(topic);
    return error_set(err, ERROR_BAD_EVENT, "the topic name %s %s", buffer_get_string(&escaped),
                     invalid_reason ? invalid_reason : ILLEGAL_CHARACTER);
}

bool topic_template_expand(const struct topic_template *template,
                           const struct routing_context *context, struct topic_regex_cache **cache,
                           struct bytes *topic)
{
    const struct relation *relation = context->row->relation;
    struct error *err = context->err;
    struct buffer *out = scratch_acquire_buffer(context->scratch);
    bool is_legal = true;
    for (size_t i = 0; i < template->segment_count; i++) {
        const struct template_segment *segment = &template->segments[i];
        struct bytes text = {segment->text, segment->size};
        if (segment->kind == SEGMENT_COLUMN) {
            if (!routing_context_get_text(context, segment->field_index, &text))
                return false;
            if (!text.data)
                return field_report_invalid_value(&context->fields[segment->field_index],
                                                  "is NULL, so the event has no topic", err);
        } else if (segment->kind != SEGMENT_LITERAL) {
            text = bytes_from_string(segment->kind == SEGMENT_SCHEMA ? relation->schema
                                                                     : relation->name);
        }
        is_legal &= segment->kind == SEGMENT_LITERAL || has_only_legal_characters(text);
        buffer_append(out, text.data, text.size);
        for (size_t offset = out->size - text.size; segment->to_lowercase && offset < out->size;
             offset++)
            out->data[offset] = (char)tolower((unsigned char)out->data[offset]);
    }
    *topic = scratch_get_bytes(out);
    if (template->regex) {
        if (!*cache)
            *cache = topic_regex_cache_new(template->regex);
        if (!topic_regex_apply(template->regex, *cache, topic, err))
            return false;
        is_legal = has_only_legal_characters(*topic);
    }
    return (is_legal && !get_invalid_name_reason(*topic)) ||
           report_invalid_topic(template, context->fields, *topic, err);
}
