/* Converts a row to a record. Whatever depends only on the relation is computed once. */
#include "walpost/record/router.h"

#include "walpost/record/datetime.h"
#include "walpost/record/protobuf_envelope.h"
#include "walpost/record/template.h"

#include <uuid/uuid.h>

struct router {
    const struct record_template *template;
    struct topic_regex_cache *regex_cache;
    struct header_list header_list;
    struct scratch scratch;
    struct scratch id_scratch;
};

/* It points to nothing that the router owns, since a relation may outlive the router. */
struct relation_binding {
    struct field *fields;
    size_t field_count;
    struct bytes key_schema;
    struct bytes value_schema;
    struct event_attributes attributes;
    /* the same, but a default source includes the database */
    struct event_attributes attributes_with_database;
    struct string_list strings; /* owns the strings of the four members above */
};

struct router *router_new(const struct record_template *template)
{
    struct router *router = memory_new(1, sizeof *router);
    router->template = template;
    return router;
}

void router_free(struct router *router)
{
    if (!router)
        return;
    topic_regex_cache_free(router->regex_cache);
    free(router->header_list.items);
    scratch_deinit(&router->scratch);
    scratch_deinit(&router->id_scratch);
    free(router);
}

bool router_needs_catalog(const struct router *router)
{
    return converter_is_json(router->template->options->key_converter) ||
           converter_is_json(router->template->options->value_converter);
}

bool router_uses_default_type_column(const struct router *router)
{
    const struct record_options *options = router->template->options;
    bool has_type_header = !header_builder_is_omitted(router->template->header_builder, "type");
    return !options->type_column && (has_type_header || options->format != FORMAT_RAW);
}

/* These columns are optional, but one that exists and is not published is an error. */
static bool check_optional_columns(const struct router *router, const struct relation *relation,
                                   const struct field *fields, struct error *err)
{
    static const char type_alternative[] =
        "name another with --type-column, or pass --type-column none for records with no type";
    const struct role_fields *role_fields = &router->template->role_fields;
    const struct column_requirement *type =
        &router->template->requirements.items[role_fields->type];
    const struct column_requirement *aggregate_type =
        &router->template->requirements.items[role_fields->aggregate_type];
    if (router_uses_default_type_column(router) && !fields[role_fields->type].column &&
        !(field_require_published(relation, type->name, type_alternative, err) &&
          field_require_published(relation, type->alternative_name, type_alternative, err)))
        return false;
    return !aggregate_type->name || fields[role_fields->aggregate_type].column ||
           field_require_published(relation, aggregate_type->name,
                                   "rename it so that --format protobuf does not read it", err);
}

bool router_validate_relation(const struct router *router, struct relation *relation,
                              struct error *err)
{
    struct field *fields =
        column_requirements_resolve(&router->template->requirements, relation, err);
    bool is_resolved = fields && check_optional_columns(router, relation, fields, err);
    free(fields);
    return is_resolved;
}

static const char *get_content_type(const struct record_options *options,
                                    const struct field *payload)
{
    if (options->content_type)
        return options->content_type;
    if (converter_is_json(options->value_converter) || payload->kind == FIELD_JSON)
        return "application/json";
    return payload->kind == FIELD_BYTEA ? "application/octet-stream" : "text/plain; charset=utf-8";
}

/* /database/schema/table, or /database/prefix for a message. `database` may be nullptr. */
static char *build_default_source(const char *database, const struct relation *relation)
{
    struct buffer out = {};
    const char *const segments[] = {database ? database : "", relation->schema, relation->name};
    for (size_t i = 0; i < ARRAY_LENGTH(segments); i++) {
        if (!*segments[i])
            continue;
        buffer_append_string(&out, "/");
        for (const char *cursor = segments[i]; *cursor; cursor++)
            buffer_printf(&out, strchr(URI_UNRESERVED, *cursor) ? "%c" : "%%%02X",
                          (unsigned char)*cursor);
    }
    return buffer_take_string(&out);
}

/* Takes ownership of `text`. */
static struct bytes store_string(struct relation_binding *binding, char *text)
{
    string_list_add(&binding->strings, text);
    free(text);
    return bytes_from_string(binding->strings.items[binding->strings.count - 1]);
}

static void binding_free(void *context)
{
    struct relation_binding *binding = context;
    string_list_deinit(&binding->strings);
    free(binding->fields);
    free(binding);
}

static bool bind_relation(const struct record_template *template, const struct row *row,
                          struct error *err)
{
    struct relation *relation = row->relation;
    const struct record_options *options = template->options;
    struct field *fields = column_requirements_resolve(&template->requirements, relation, err);
    if (!fields) {
        err->kind = ERROR_BAD_EVENT;
        return false;
    }
    struct relation_binding *binding = memory_new(1, sizeof *binding);
    *binding =
        (struct relation_binding){.fields = fields, .field_count = template->requirements.count};
    const struct field *key = &fields[template->role_fields.key];
    const struct field *payload = &fields[template->role_fields.payload];
    if (options->key_converter == CONVERTER_JSON_SCHEMA && key->column)
        binding->key_schema = store_string(binding, converter_build_schema(key));
    if (options->value_converter == CONVERTER_JSON_SCHEMA)
        binding->value_schema = store_string(binding, converter_build_schema(payload));
    if (options->format != FORMAT_RAW)
        binding->attributes.content_type =
            store_string(binding, string_copy(get_content_type(options, payload)));
    if (options->event_source)
        binding->attributes.source = store_string(binding, string_copy(options->event_source));
    binding->attributes_with_database = binding->attributes;
    if (options->format == FORMAT_CLOUDEVENTS && !options->event_source) {
        binding->attributes.source = store_string(binding, build_default_source(nullptr, relation));
        binding->attributes_with_database.source =
            store_string(binding, build_default_source(row->database, relation));
    }
    relation->binding = binding;
    relation->binding_free = binding_free;
    return true;
}

bool router_uses_column(const struct relation *relation, size_t column_index)
{
    const struct relation_binding *binding = relation->binding;
    for (size_t i = 0; binding && i < binding->field_count; i++)
        if (binding->fields[i].column && binding->fields[i].column_index == column_index)
            return true;
    return false;
}

static bool set_partition(const struct field *field, const struct routing_context *context,
                          struct record *record)
{
    struct bytes text = field_get_value(field, context->row);
    int64_t number = -1;
    if (text.data && (!integer_parse(text, &number) || number < 0 || number > INT32_MAX))
        return field_report_invalid_value(field, "is not a partition's number", context->err);
    record->partition = (int32_t)number;
    return true;
}

static bool set_timestamp(const struct record_template *template,
                          const struct routing_context *context, struct record *record)
{
    const struct field *field = &context->fields[template->timestamp_field_index];
    struct bytes text = field_get_value(field, context->row);
    int64_t *time_ms = &record->timestamp_ms;
    *time_ms = template->uses_commit_time ? context->row->commit_time_us / 1000 : 0;
    if (!text.data)
        return true;
    struct instant instant;
    bool is_parsed = integer_parse(text, time_ms) ||
                     (instant_parse(text, &instant) && instant_to_units(instant, 1000, time_ms));
    return (is_parsed && *time_ms >= 0) ||
           field_report_invalid_value(
               field, "is not a finite time from 1970 on, as a timestamp must be", context->err);
}

/* As in Debezium: SQL NULL, or only spaces and control characters. */
static bool is_empty_payload(const struct field *payload, const struct row *row)
{
    struct bytes value = field_get_value(payload, row);
    for (size_t i = 0; i < value.size; i++)
        if ((unsigned char)value.data[i] > ' ')
            return false;
    return true;
}

static bool set_value(const struct record_template *template,
                      const struct relation_binding *binding, const struct routing_context *context,
                      size_t builtin_header_count, struct record *record)
{
    const struct record_options *options = template->options;
    size_t payload = template->role_fields.payload;
    if (options->tombstones && is_empty_payload(&binding->fields[payload], context->row)) {
        record->value = (struct bytes){};
        return true;
    }
    bool is_converted =
        template->envelope.member_count > 0
            ? envelope_build_value(&template->envelope, context, payload, options->expand_json,
                                   &record->value)
            : converter_convert_field(context, payload, options->value_converter,
                                      binding->value_schema, options->expand_json, &record->value);
    return is_converted &&
           (options->format != FORMAT_PROTOBUF ||
            protobuf_envelope_wrap(context, &template->role_fields, &binding->attributes,
                                   builtin_header_count, record));
}

static bool is_uuid(struct bytes text)
{
    uuid_t uuid;
    return text.size == UUID_STR_LEN - 1 &&
           uuid_parse_range(text.data, text.data + text.size, uuid) == 0;
}

/* Consumers deduplicate CloudEvents by source and id, and only a UUID is unique across databases.
 */
static const struct event_attributes *select_attributes(const struct record_template *template,
                                                        const struct relation_binding *binding,
                                                        const struct row *row)
{
    bool needs_database =
        template->options->format == FORMAT_CLOUDEVENTS &&
        !is_uuid(field_get_value(&binding->fields[template->role_fields.id], row));
    return needs_database ? &binding->attributes_with_database : &binding->attributes;
}

bool router_route_row(struct router *router, const struct row *row, struct record *record,
                      struct error *err)
{
    const struct record_template *template = router->template;
    if (row->invalid_reason)
        return error_set(err, ERROR_BAD_EVENT, "%s", row->invalid_reason);
    if (!row->relation->binding && !bind_relation(template, row, err))
        return false;
    const struct relation_binding *binding = row->relation->binding;
    const struct routing_context context = {
        .row = row, .fields = binding->fields, .scratch = &router->scratch, .err = err};
    scratch_reset(&router->scratch);

    size_t builtin_header_count = 0;
    return topic_template_expand(template->topic_template, &context, &router->regex_cache,
                                 &record->topic) &&
           set_partition(&binding->fields[template->partition_field_index], &context, record) &&
           set_timestamp(template, &context, record) &&
           converter_convert_field(&context, template->role_fields.key,
                                   template->options->key_converter, binding->key_schema, false,
                                   &record->key) &&
           header_builder_build(template->header_builder, &router->header_list, &context,
                                select_attributes(template, binding, row), record,
                                &builtin_header_count) &&
           set_value(template, binding, &context, builtin_header_count, record);
}

struct bytes router_get_event_id(struct router *router, const struct row *row)
{
    struct error ignored_error;
    struct field id;
    struct bytes text;
    scratch_reset(&router->id_scratch);
    if (row->relation &&
        field_resolve(&id, row->relation, router->template->options->id_column, "",
                      PRESENCE_OPTIONAL, &ignored_error) &&
        field_get_text(&id, row, &router->id_scratch, &text, &ignored_error))
        return text;
    return (struct bytes){};
}
