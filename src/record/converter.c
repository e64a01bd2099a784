/* Writes columns as Kafka Connect's JsonConverter does, byte for byte. */
#include "walpost/record/converter.h"

#include "walpost/record/json_members.h"
#include "walpost/record/json_text.h"

const struct type_constraint *converter_get_type_constraint(enum converter converter)
{
    static const struct type_constraint json = {
        .kind_mask = FIELD_KIND_BIT(FIELD_TEXT) | FIELD_KIND_BIT(FIELD_JSON) |
                     FIELD_KIND_BIT(FIELD_UUID) | FIELD_KIND_BIT(FIELD_INT16) |
                     FIELD_KIND_BIT(FIELD_INT32) | FIELD_KIND_BIT(FIELD_INT64) |
                     FIELD_KIND_BIT(FIELD_BOOLEAN) | FIELD_KIND_BIT(FIELD_BYTEA) |
                     FIELD_KIND_BIT(FIELD_TIMESTAMP) | FIELD_KIND_BIT(FIELD_TIMESTAMPTZ),
        .type_names =
            "text, uuid, integer, boolean, timestamp, json, bytea or enum, or a domain over one",
        .required_by = "a JSON converter"};
    static const struct type_constraint bytes = {.kind_mask = FIELD_KIND_BIT(FIELD_BYTEA),
                                                 .type_names = "bytea, or choose another converter",
                                                 .required_by = "the bytes converter"};
    if (converter == CONVERTER_BYTES)
        return &bytes;
    return converter_is_json(converter) ? &json : nullptr;
}

/* Debezium expands only what starts with a brace, and Postgres has checked a json column. */
static bool is_json_object(const struct field *field, struct bytes value)
{
    if (value.size == 0 || value.data[0] != '{')
        return false;
    if (field->kind == FIELD_JSON)
        return true;
    struct json_member_iterator members = json_members_begin(value);
    struct bytes name;
    while (json_members_read_next(&members, &name, &value)) {
    }
    return !members.invalid_reason;
}

bool converter_write_json(const struct field *field, struct bytes value, bool expand_json,
                          struct buffer *out, struct error *err)
{
    if (!value.data) {
        buffer_append_string(out, "null");
        return true;
    }
    switch (field->kind) {
    case FIELD_TEXT:
    case FIELD_JSON:
    case FIELD_UUID:
        return (expand_json && is_json_object(field, value) ? json_text_compact(out, value)
                                                            : json_text_quote(out, value)) ||
               field_report_invalid_value(field, INVALID_UTF8_REASON, err);
    case FIELD_BYTEA:
    case FIELD_TIMESTAMPTZ:
        buffer_append_string(out, "\"");
        if (!field_format_value(field, value, out, err))
            return false;
        buffer_append_string(out, "\"");
        return true;
    default:
        return field_format_value(field, value, out, err);
    }
}

bool converter_convert_field(const struct routing_context *context, size_t field_index,
                             enum converter converter, struct bytes schema, bool expand_json,
                             struct bytes *bytes)
{
    const struct field *field = &context->fields[field_index];
    if (!converter_is_json(converter) || !field->column)
        return field_get_bytes(field, context->row, context->scratch, bytes, context->err);

    struct buffer *out = scratch_acquire_buffer(context->scratch);
    buffer_append(out, schema.data, schema.size);
    if (!converter_write_json(field, field_get_value(field, context->row), expand_json, out,
                              context->err))
        return false;
    if (schema.data)
        buffer_append_string(out, "}");
    *bytes = scratch_get_bytes(out);
    return true;
}

static bool add_member(struct envelope *envelope, const char *argument,
                       struct column_requirements *requirements, struct error *err)
{
    AUTO(string) char *name = nullptr;
    AUTO(string) char *column = nullptr;
    AUTO(buffer) struct buffer prefix = {};
    buffer_append_string(&prefix, ",");
    if (!column_mapping_parse(argument, "--envelope", &name, &column, err) ||
        !json_text_quote(&prefix, bytes_from_string(name)))
        return false;
    buffer_append_string(&prefix, ":");

    bool is_duplicate = strcmp(name, "payload") == 0;
    for (size_t i = 0; i < envelope->member_count; i++)
        is_duplicate |= strcmp(envelope->members[i].prefix, buffer_get_string(&prefix)) == 0;
    if (is_duplicate) {
        error_write(err, ERROR_USAGE, "--envelope has a duplicate member \"%s\"", name);
        return error_set_hint(err, "Give it another name, as in --envelope NAME=%s.", column);
    }
    struct column_requirement requirement = {.name = column,
                                             .flag = "--envelope",
                                             .presence = PRESENCE_REQUIRED_IN_TABLES,
                                             .type_constraint =
                                                 converter_get_type_constraint(CONVERTER_JSON)};
    envelope->members[envelope->member_count++] =
        (struct envelope_member){.prefix = buffer_take_string(&prefix),
                                 .field_index = column_requirements_add(requirements, requirement)};
    return true;
}

void envelope_init(struct envelope *envelope, const struct string_list *arguments,
                   struct column_requirements *requirements, struct diagnostics *usage_errors)
{
    *envelope =
        (struct envelope){.members = memory_new(arguments->count + 1, sizeof *envelope->members)};
    struct error err;
    for (size_t i = 0; i < arguments->count; i++)
        if (!add_member(envelope, arguments->items[i], requirements, &err))
            diagnostics_add(usage_errors, &err);
}

void envelope_deinit(struct envelope *envelope)
{
    for (size_t i = 0; i < envelope->member_count; i++)
        free(envelope->members[i].prefix);
    free(envelope->members);
    *envelope = (struct envelope){};
}

bool envelope_build_value(const struct envelope *envelope, const struct routing_context *context,
                          size_t payload_index, bool expand_json, struct bytes *bytes)
{
    struct buffer *out = scratch_acquire_buffer(context->scratch);
    const struct field *field = &context->fields[payload_index];
    buffer_append_string(out, "{\"payload\":");
    if (!converter_write_json(field, field_get_value(field, context->row), expand_json, out,
                              context->err))
        return false;
    for (size_t i = 0; i < envelope->member_count; i++) {
        field = &context->fields[envelope->members[i].field_index];
        buffer_append_string(out, envelope->members[i].prefix);
        if (!converter_write_json(field, field_get_value(field, context->row), false, out,
                                  context->err))
            return false;
    }
    buffer_append_string(out, "}");
    *bytes = scratch_get_bytes(out);
    return true;
}
