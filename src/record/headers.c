/* Builds a record's headers. CloudEvents in binary mode is only another set of built-in headers. */
#include "walpost/record/headers.h"

#include "walpost/record/datetime.h"
#include "walpost/record/json_members.h"
#include "walpost/record/json_text.h"
#include "walpost/record/trace_context.h"
#include "walpost/util/string_syntax.h"

#include <strings.h>

static constexpr int MAX_BUILTIN_HEADERS = 7; /* as many as CloudEvents has */

enum header_source_kind {
    FROM_COLUMN,
    FROM_OPTIONAL_COLUMN, /* omitted if the column is absent */
    FROM_LITERAL,
    FROM_POSITION,
    FROM_COMMIT_TIME,
    FROM_CONTENT_TYPE,
    FROM_EVENT_SOURCE,
};

/* A CloudEvents attribute must be UTF-8, and is omitted if empty. */
enum cloudevents_attribute {
    NO_ATTRIBUTE,
    OPTIONAL_ATTRIBUTE,
    REQUIRED_ATTRIBUTE,
};

struct header_source {
    struct header header; /* the value is that of FROM_LITERAL */
    enum header_source_kind kind;
    enum cloudevents_attribute attribute;
    size_t field_index;
};

struct header_builder {
    const struct string_list *omitted_names;
    struct header_source *sources;
    size_t source_count;
    size_t builtin_count;
    struct string_list strings; /* owns the strings that `sources` point to */
    size_t trace_field_index;
    size_t headers_field_index;
};

static bool is_omitted(const struct header_builder *builder, struct bytes name)
{
    for (size_t i = 0; i < builder->omitted_names->count; i++)
        if (bytes_equal(name, bytes_from_string(builder->omitted_names->items[i])))
            return true;
    return false;
}

static size_t list_builtin_sources(struct header_source *sources, enum record_format format,
                                   const struct role_fields *role_fields)
{
    const struct header_source plain[] = {
        {.header.name = bytes_from_string("id"),
         .kind = FROM_COLUMN,
         .field_index = role_fields->id},
        {.header.name = bytes_from_string("type"),
         .kind = FROM_OPTIONAL_COLUMN,
         .field_index = role_fields->type},
        {.header = {bytes_from_string("content-type"), bytes_from_string("application/x-protobuf")},
         .kind = FROM_LITERAL},
    };
    const struct header_source cloudevents[] = {
        {.header = {bytes_from_string("ce_specversion"), bytes_from_string("1.0")},
         .kind = FROM_LITERAL,
         .attribute = REQUIRED_ATTRIBUTE},
        {.header.name = bytes_from_string("ce_id"),
         .kind = FROM_COLUMN,
         .attribute = REQUIRED_ATTRIBUTE,
         .field_index = role_fields->id},
        {.header.name = bytes_from_string("ce_source"),
         .kind = FROM_EVENT_SOURCE,
         .attribute = REQUIRED_ATTRIBUTE},
        {.header.name = bytes_from_string("ce_type"),
         .kind = FROM_COLUMN,
         .attribute = REQUIRED_ATTRIBUTE,
         .field_index = role_fields->type},
        {.header.name = bytes_from_string("ce_subject"),
         .kind = FROM_COLUMN,
         .attribute = OPTIONAL_ATTRIBUTE,
         .field_index = role_fields->key},
        {.header.name = bytes_from_string("ce_time"),
         .kind = FROM_COMMIT_TIME,
         .attribute = OPTIONAL_ATTRIBUTE},
        {.header.name = bytes_from_string("content-type"),
         .kind = FROM_CONTENT_TYPE,
         .attribute = OPTIONAL_ATTRIBUTE},
    };
    size_t count = format == FORMAT_CLOUDEVENTS ? ARRAY_LENGTH(cloudevents)
                                                : ARRAY_LENGTH(plain) - (format != FORMAT_PROTOBUF);
    memcpy(sources, format == FORMAT_CLOUDEVENTS ? cloudevents : plain, count * sizeof *sources);
    return count;
}

static bool validate_no_header(const struct record_options *options,
                               const struct header_source *sources, size_t count, const char *name,
                               struct error *err)
{
    /* --headers-column and --trace-column can produce a header of any name. */
    bool is_known = options->headers_column || options->trace_column;
    for (size_t builtin_index = 0; builtin_index < count; builtin_index++) {
        if (!bytes_equal(sources[builtin_index].header.name, bytes_from_string(name)))
            continue;
        if (sources[builtin_index].attribute == REQUIRED_ATTRIBUTE)
            return error_set(err, ERROR_USAGE, "--no-header %s: every CloudEvent has it", name);
        is_known = true;
    }
    if (is_known || strcmp(name, "id") == 0 || strcmp(name, "type") == 0)
        return true;
    error_write(err, ERROR_USAGE, "--no-header \"%s\" is not a default header", name);
    return error_set_hint(err, "It drops id, type, content-type, ce_subject or ce_time.");
}

static void add_builtin_sources(struct header_builder *builder,
                                const struct record_options *options,
                                const struct role_fields *role_fields,
                                struct diagnostics *usage_errors)
{
    struct header_source *sources = builder->sources;
    size_t count = list_builtin_sources(sources, options->format, role_fields);
    struct error err;
    for (size_t i = 0; i < builder->omitted_names->count; i++)
        if (!validate_no_header(options, sources, count, builder->omitted_names->items[i], &err))
            diagnostics_add(usage_errors, &err);
    for (size_t builtin_index = 0; builtin_index < count; builtin_index++)
        if (!is_omitted(builder, sources[builtin_index].header.name))
            sources[builder->builtin_count++] = sources[builtin_index];
    builder->source_count = builder->builtin_count;
}

static struct bytes store_string(struct header_builder *builder, const char *text)
{
    string_list_add(&builder->strings, text);
    return bytes_from_string(builder->strings.items[builder->strings.count - 1]);
}

static bool parse_literal(const char *text, struct buffer *content)
{
    const char *rest = *text == '\'' ? string_unquote(text, content) : nullptr;
    return rest && !*rest;
}

static bool add_source(struct header_builder *builder, const char *argument,
                       struct column_requirements *requirements, struct error *err)
{
    AUTO(string) char *name = nullptr;
    AUTO(string) char *column = nullptr;
    if (!column_mapping_parse(argument, "--header", &name, &column, err))
        return false;
    struct header_source *source = &builder->sources[builder->source_count++];
    *source = (struct header_source){.header.name = store_string(builder, name)};

    AUTO(buffer) struct buffer literal = {};
    if (strcasecmp(column, "@position") == 0) {
        source->kind = FROM_POSITION;
    } else if (strcasecmp(column, "@commit_time") == 0) {
        source->kind = FROM_COMMIT_TIME;
    } else if (column[0] != '@' && column[0] != '\'') {
        struct column_requirement requirement = {
            .name = column, .flag = "--header", .presence = PRESENCE_REQUIRED_IN_TABLES};
        source->field_index = column_requirements_add(requirements, requirement);
    } else if (parse_literal(column, &literal)) {
        source->kind = FROM_LITERAL;
        source->header.value = store_string(builder, buffer_get_string(&literal));
    } else {
        error_write(err, ERROR_USAGE, "--header \"%s\" has a value that is not understood", name);
        return error_set_hint(err,
                              "Give a column, @position, @commit_time or 'text' in single quotes.");
    }
    return true;
}

struct header_builder *header_builder_new(const struct record_options *options,
                                          const struct role_fields *role_fields,
                                          struct column_requirements *requirements,
                                          struct diagnostics *usage_errors)
{
    static const struct type_constraint text_types = {.kind_mask = FIELD_KIND_BIT(FIELD_TEXT),
                                                      .type_names = "text or varchar"};
    static const struct type_constraint json_types = {.kind_mask = FIELD_KIND_BIT(FIELD_TEXT) |
                                                                   FIELD_KIND_BIT(FIELD_JSON),
                                                      .type_names = "json, jsonb or text"};
    struct header_builder *builder = memory_new(1, sizeof *builder);
    builder->omitted_names = &options->omitted_headers;
    builder->sources =
        memory_new(MAX_BUILTIN_HEADERS + options->headers.count, sizeof *builder->sources);
    builder->trace_field_index = column_requirements_add(
        requirements, (struct column_requirement){.name = options->trace_column,
                                                  .flag = "--trace-column",
                                                  .presence = PRESENCE_REQUIRED_IN_TABLES,
                                                  .type_constraint = &text_types});
    builder->headers_field_index = column_requirements_add(
        requirements, (struct column_requirement){.name = options->headers_column,
                                                  .flag = "--headers-column",
                                                  .presence = PRESENCE_REQUIRED_IN_TABLES,
                                                  .type_constraint = &json_types});

    add_builtin_sources(builder, options, role_fields, usage_errors);
    struct error err;
    for (size_t i = 0; i < options->headers.count; i++)
        if (!add_source(builder, options->headers.items[i], requirements, &err))
            diagnostics_add(usage_errors, &err);
    return builder;
}

bool header_builder_is_omitted(const struct header_builder *builder, const char *name)
{
    return is_omitted(builder, bytes_from_string(name));
}

void header_builder_free(struct header_builder *builder)
{
    if (!builder)
        return;
    string_list_deinit(&builder->strings);
    free(builder->sources);
    free(builder);
}

/* Returns null bytes for a row that does not come from the WAL. */
static struct bytes format_wal_metadata(const struct routing_context *context,
                                        enum header_source_kind kind)
{
    const struct row *row = context->row;
    if (kind == FROM_POSITION ? row->position.lsn == 0 : row->commit_time_us == 0)
        return (struct bytes){};
    struct buffer *out = scratch_acquire_buffer(context->scratch);
    if (kind == FROM_POSITION)
        position_format(out, row->position);
    else
        instant_format(out, instant_from_us(row->commit_time_us), 6);
    return scratch_get_bytes(out);
}

static bool get_attribute_text(const struct header_source *source,
                               const struct routing_context *context, struct bytes *text)
{
    return routing_context_get_utf8(context, source->field_index, text) &&
           (text->size > 0 || source->attribute == OPTIONAL_ATTRIBUTE ||
            field_report_invalid_value(
                &context->fields[source->field_index],
                "is NULL or empty, but every CloudEvent has an id and a type", context->err));
}

static void append_header(struct header_list *list, struct header header)
{
    if (list->count == list->capacity) {
        list->capacity = list->capacity > 0 ? 2 * list->capacity : MAX_BUILTIN_HEADERS;
        list->items = memory_resize(list->items, list->capacity, sizeof *list->items);
    }
    list->items[list->count++] = header;
}

static bool add_header(struct header_list *list, const struct header_source *source,
                       const struct routing_context *context,
                       const struct event_attributes *attributes)
{
    struct header header = source->header;
    switch (source->kind) {
    case FROM_OPTIONAL_COLUMN:
    case FROM_COLUMN:
        if (source->kind == FROM_OPTIONAL_COLUMN && !context->fields[source->field_index].column)
            return true;
        if (source->attribute
                ? !get_attribute_text(source, context, &header.value)
                : !routing_context_get_text(context, source->field_index, &header.value))
            return false;
        break;
    case FROM_LITERAL:
        break;
    case FROM_POSITION:
    case FROM_COMMIT_TIME:
        header.value = format_wal_metadata(context, source->kind);
        break;
    case FROM_CONTENT_TYPE:
        header.value = attributes->content_type;
        break;
    case FROM_EVENT_SOURCE:
        header.value = attributes->source;
        break;
    }
    if (!source->attribute || header.value.size > 0)
        append_header(list, header);
    return true;
}

/*
 * A row must not shadow one of the first `reserved_count` headers, since consumers read the last
 * header of a name.
 */
static void add_header_if_absent(const struct header_builder *builder, struct header_list *list,
                                 size_t reserved_count, struct header header)
{
    for (size_t i = 0; i < reserved_count; i++)
        if (bytes_equal(list->items[i].name, header.name))
            return;
    if (!is_omitted(builder, header.name))
        append_header(list, header);
}

static void add_trace_headers(const struct header_builder *builder, struct header_list *list,
                              const struct routing_context *context)
{
    struct bytes text = field_get_value(&context->fields[builder->trace_field_index], context->row);
    if (text.size == 0)
        return;
    struct header headers[TRACE_HEADER_COUNT];
    size_t count = trace_context_parse(text, context->scratch, headers);
    for (size_t i = 0; i < count; i++)
        add_header_if_absent(builder, list, list->count, headers[i]);
}

static bool add_json_headers(const struct header_builder *builder, struct header_list *list,
                             const struct routing_context *context)
{
    const struct field *field = &context->fields[builder->headers_field_index];
    struct bytes json = field_get_value(field, context->row);
    if (json.size == 0 || bytes_equal(json, bytes_from_string("null")))
        return true;

    struct buffer *storage = scratch_acquire_buffer(context->scratch);
    buffer_reserve(storage, json.size);
    size_t reserved_count = list->count;
    struct json_member_iterator members = json_members_begin(json);
    struct bytes name;
    struct bytes value;
    while (json_members_read_next(&members, &name, &value)) {
        bool is_null = value.data[0] == 'n';
        struct header header = {json_text_unquote(storage, name),
                                is_null ? (struct bytes){} : value};
        if (value.data[0] == '"')
            header.value = json_text_unquote(storage, value);
        if (!header.name.data || (!header.value.data && !is_null))
            return field_report_invalid_value(field, "has half of a surrogate pair", context->err);
        if (memchr(header.name.data, '\0', header.name.size))
            return field_report_invalid_value(field, "has a NUL in a header's name", context->err);
        add_header_if_absent(builder, list, reserved_count, header);
    }
    return !members.invalid_reason ||
           field_report_invalid_value(field, members.invalid_reason, context->err);
}

bool header_builder_build(const struct header_builder *builder, struct header_list *list,
                          const struct routing_context *context,
                          const struct event_attributes *attributes, struct record *record,
                          size_t *builtin_count)
{
    list->count = 0;
    *builtin_count = 0;
    for (size_t i = 0; i < builder->source_count; i++) {
        if (!add_header(list, &builder->sources[i], context, attributes))
            return false;
        if (i < builder->builtin_count)
            *builtin_count = list->count;
    }
    add_trace_headers(builder, list, context);
    if (!add_json_headers(builder, list, context))
        return false;
    record->headers = list->items;
    record->header_count = list->count;
    return true;
}
