/* Validates the record flags, and registers the columns that they require. */
#include "walpost/record/template.h"

#include "walpost/util/utf8.h"

#include <strings.h>

#define INTEGER_KINDS                                                                              \
    (FIELD_KIND_BIT(FIELD_INT16) | FIELD_KIND_BIT(FIELD_INT32) | FIELD_KIND_BIT(FIELD_INT64))

/* Returns nullptr for "none". */
static const char *get_column_name(const char *flag_value)
{
    return strcasecmp(flag_value, "none") == 0 ? nullptr : flag_value;
}

static void validate_options(const struct record_options *options, struct diagnostics *usage_errors)
{
    struct error err;
    if ((options->envelope.count > 0 || options->expand_json) &&
        options->value_converter != CONVERTER_JSON) {
        error_write(&err, ERROR_USAGE, "%s cannot be used with this --value-converter",
                    options->expand_json ? "--expand-json" : "--envelope");
        error_write_hint(&err, "Use --value-converter json.");
        diagnostics_add(usage_errors, &err);
    }
    if (options->format == FORMAT_CLOUDEVENTS && options->type_column &&
        !get_column_name(options->type_column)) {
        error_write(&err, ERROR_USAGE, "--type-column none: every CloudEvent has a type");
        diagnostics_add(usage_errors, &err);
    }
    const char *source = options->event_source;
    if (source && (!*source || source[strspn(source, URI_UNRESERVED ":/?#[]@!$&'()*+,;=%")])) {
        error_write(&err, ERROR_USAGE, "--event-source \"%s\" is not a URI reference", source);
        error_write_hint(&err, "Write it as /shop/orders or urn:shop:orders, with no whitespace.");
        diagnostics_add(usage_errors, &err);
    }
    const char *type = options->content_type;
    if (type && (!strchr(type, '/') || !utf8_is_valid(bytes_from_string(type)))) {
        error_write(&err, ERROR_USAGE, "--content-type \"%s\" is not a media type", type);
        error_write_hint(&err, "Write it as application/json or application/avro.");
        diagnostics_add(usage_errors, &err);
    }
}

static const struct type_constraint *get_payload_types(enum converter converter)
{
    static const struct type_constraint values = {
        .kind_mask = ~FIELD_KIND_BIT(FIELD_REFERENCE),
        .type_names =
            "json, jsonb, text or bytea. Postgres publishes only the reference, and not the large "
            "object or row that it refers to. In JPA, map the payload without @Lob"};
    const struct type_constraint *constraint = converter_get_type_constraint(converter);
    return constraint ? constraint : &values;
}

static void add_role_requirements(struct record_template *template)
{
    const struct record_options *options = template->options;
    struct column_requirements *requirements = &template->requirements;
    const char *key = get_column_name(options->key_column);
    struct column_requirement type = {.name = "event_type",
                                      .alternative_name = "type",
                                      .flag = "--type-column",
                                      .presence = PRESENCE_OPTIONAL};
    if (options->type_column)
        type = (struct column_requirement){.name = get_column_name(options->type_column),
                                           .flag = type.flag,
                                           .presence = PRESENCE_REQUIRED_IN_TABLES};
    if (options->format == FORMAT_CLOUDEVENTS)
        type.presence = PRESENCE_REQUIRED;
    const char *aggregate_type = options->format == FORMAT_PROTOBUF ? "aggregate_type" : nullptr;

    struct role_fields *role_fields = &template->role_fields;
    role_fields->id = column_requirements_add(
        requirements,
        (struct column_requirement){.name = options->id_column, .flag = "--id-column"});
    role_fields->key = column_requirements_add(
        requirements, (struct column_requirement){.name = key,
                                                  .flag = "--key-column",
                                                  .presence = PRESENCE_REQUIRED,
                                                  .type_constraint = converter_get_type_constraint(
                                                      options->key_converter)});
    role_fields->payload = column_requirements_add(
        requirements, (struct column_requirement){.name = options->payload_column,
                                                  .flag = "--payload-column",
                                                  .presence = PRESENCE_REQUIRED,
                                                  .type_constraint =
                                                      get_payload_types(options->value_converter)});
    role_fields->type = column_requirements_add(requirements, type);
    role_fields->aggregate_type = column_requirements_add(
        requirements, (struct column_requirement){.name = aggregate_type,
                                                  .flag = "--format protobuf",
                                                  .presence = PRESENCE_OPTIONAL});
}

static void add_partition_and_timestamp_requirements(struct record_template *template)
{
    static const struct type_constraint integer_types = {
        .kind_mask = INTEGER_KINDS | FIELD_KIND_BIT(FIELD_TEXT), .type_names = "integer"};
    static const struct type_constraint time_types = {
        .kind_mask = FIELD_KIND_BIT(FIELD_TIMESTAMP) | FIELD_KIND_BIT(FIELD_TIMESTAMPTZ) |
                     FIELD_KIND_BIT(FIELD_INT64) | FIELD_KIND_BIT(FIELD_TEXT),
        .type_names = "timestamptz, timestamp, or bigint in milliseconds"};
    const struct record_options *options = template->options;
    const char *timestamp = options->timestamp ? options->timestamp : "send";
    template->uses_commit_time = strcasecmp(timestamp, "commit") == 0;
    if (template->uses_commit_time || strcasecmp(timestamp, "send") == 0)
        timestamp = nullptr;
    template->timestamp_field_index =
        column_requirements_add(&template->requirements,
                                (struct column_requirement){.name = timestamp,
                                                            .flag = "--timestamp",
                                                            .presence = PRESENCE_REQUIRED_IN_TABLES,
                                                            .type_constraint = &time_types});
    template->partition_field_index =
        column_requirements_add(&template->requirements,
                                (struct column_requirement){.name = options->partition_column,
                                                            .flag = "--partition-column",
                                                            .presence = PRESENCE_REQUIRED_IN_TABLES,
                                                            .type_constraint = &integer_types});
}

struct record_template *record_template_new(const struct record_options *options,
                                            struct diagnostics *usage_errors)
{
    size_t initial_error_count = usage_errors->count;
    struct record_template *template = memory_new(1, sizeof *template);
    struct column_requirements *requirements = &template->requirements;
    template->options = options;
    validate_options(options, usage_errors);
    add_role_requirements(template);
    add_partition_and_timestamp_requirements(template);
    template->topic_template = topic_template_new(options, requirements, usage_errors);
    template->header_builder =
        header_builder_new(options, &template->role_fields, requirements, usage_errors);
    envelope_init(&template->envelope, &options->envelope, requirements, usage_errors);
    if (usage_errors->count == initial_error_count)
        return template;
    record_template_free(template);
    return nullptr;
}

void record_template_free(struct record_template *template)
{
    if (!template)
        return;
    column_requirements_deinit(&template->requirements);
    topic_template_free(template->topic_template);
    header_builder_free(template->header_builder);
    envelope_deinit(&template->envelope);
    free(template);
}
