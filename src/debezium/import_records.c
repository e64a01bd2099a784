#include "walpost/debezium/import_records.h"

#include "walpost/record/topic_regex.h"

#include <strings.h>

#define EVENT_ROUTER_CLASS "io.debezium.transforms.outbox.EventRouter"
#define STRING_CONVERTER_CLASS "org.apache.kafka.connect.storage.StringConverter"
#define DEFAULT_REGEX "(?<routedByValue>.*)"
#define ROUTED_BY_VALUE "${routedByValue}"

/* The prefix of the router's options, which the caller frees; or NULL. */
static char *find_router_prefix(const struct import_context *import)
{
    AUTO(string_list) struct string_list names = {};
    connect_config_split_list(import_get_string(import, "", "transforms", ""), ',', &names);
    char *router_prefix = nullptr;
    for (size_t i = 0; i < names.count; i++) {
        AUTO(string) char *prefix = string_format("transforms.%s.", names.items[i]);
        const char *type = import_get_string(import, prefix, "type", "no type");
        if (!router_prefix && strcmp(type, EVENT_ROUTER_CLASS) == 0)
            router_prefix = string_copy(prefix);
        else
            import_add_error(
                import,
                "Remove it and import again, then do its work with flags such as --topic, --header "
                "or --messages.",
                "transform \"%s\" (%s) changes the records, and walpost has no equivalent",
                names.items[i], type);
    }
    if (!router_prefix)
        import_add_error(import,
                         "walpost replaces the outbox router, not change capture in general.",
                         "transforms has no " EVENT_ROUTER_CLASS);
    return router_prefix;
}

/* Returns the value written for `flag`, or NULL if the converter is unsupported. */
static const char *write_converter(const struct import_context *import, const char *name,
                                   const char *flag)
{
    /* A connector that names a converter takes none of the worker's settings for it. */
    const struct connect_config *source_config =
        connect_config_get_value(import->connector, "", name, nullptr) ? import->connector
                                                                       : import->worker;
    const char *class = connect_config_get_value(source_config, "", name, "");
    AUTO(string) char *prefix = string_format("%s.", name);
    const char *converter = nullptr;
    if (!*class) {
        import_add_error(import,
                         "Pass --worker worker.properties, or add it to the connector's file.",
                         "%s is not set, so the record format is unknown", name);
    } else if (strcmp(class, "org.apache.kafka.connect.json.JsonConverter") == 0) {
        converter = import_get_boolean(import, source_config, prefix, "schemas.enable", true)
                        ? "json-schema"
                        : "json";
    } else if (strcmp(class, STRING_CONVERTER_CLASS) == 0 ||
               strcmp(class, "org.apache.kafka.connect.converters.ByteArrayConverter") == 0) {
        converter = "string";
    } else if (strcmp(class, "io.debezium.converters.BinaryDataConverter") == 0) {
        /* It delegates every type but bytea, and the column's type is not known here. */
        const char *delegate =
            connect_config_get_value(source_config, prefix, "delegate.converter.type", "");
        converter = strcmp(delegate, STRING_CONVERTER_CLASS) == 0 ? "string" : "bytes";
        if (strcmp(converter, "bytes") == 0)
            import_write_comment(
                import,
                "If walpost check finds that the column is not bytea, import again with the\n"
                "delegate as %s.",
                name);
    } else {
        import_add_error(
            import, "walpost writes what the String, Json, ByteArray and BinaryData converters do.",
            "%s %s has no equivalent", name, class);
    }
    const char *encoding =
        connect_config_get_value(source_config, prefix, "converter.encoding", "UTF-8");
    if (strcasecmp(encoding, "UTF-8") != 0 && strcasecmp(encoding, "UTF8") != 0)
        import_add_error(import, "walpost writes UTF-8.", "%sconverter.encoding has no equivalent",
                         prefix);
    if (converter)
        import_write_flag(import, flag, "%s", converter);
    return converter;
}

static void write_topic(const struct import_context *import, const char *router_prefix)
{
    const char *column =
        import_get_string(import, router_prefix, "route.by.field", "aggregatetype");
    const char *regex =
        import_get_string(import, router_prefix, "route.topic.regex", DEFAULT_REGEX);
    const char *replacement = import_get_string(import, router_prefix, "route.topic.replacement",
                                                "outbox.event." ROUTED_BY_VALUE);
    struct error err;
    AUTO(topic_regex) struct topic_regex *topic_regex = topic_regex_new(regex, replacement, &err);
    if (!topic_regex)
        import_add_error(import, err.hint, "%sroute.topic.regex or its replacement: %s",
                         router_prefix, err.message);

    AUTO(buffer) struct buffer template = {};
    const char *cursor = replacement;
    while (*cursor) {
        bool is_placeholder = strncmp(cursor, ROUTED_BY_VALUE, strlen(ROUTED_BY_VALUE)) == 0;
        if (!is_placeholder && strchr("$\\{}", *cursor))
            break;
        if (is_placeholder)
            buffer_printf(&template, "{%s}", column);
        else
            buffer_append(&template, cursor, 1);
        cursor += is_placeholder ? strlen(ROUTED_BY_VALUE) : 1;
    }
    if (!*cursor && strcmp(regex, DEFAULT_REGEX) == 0) {
        import_write_flag(import, "topic", "%s", buffer_get_string(&template));
        return;
    }
    import_write_flag(import, "topic", "{%s}", column);
    import_write_flag(import, "topic-regex", "%s", regex);
    import_write_flag(import, "topic-replacement", "%s", replacement);
}

/* Returns whether any column has the envelope placement. */
static bool write_placements(const struct import_context *import, const char *router_prefix)
{
    AUTO(string_list) struct string_list entries = {};
    connect_config_split_list(
        import_get_string(import, router_prefix, "table.fields.additional.placement", ""), ',',
        &entries);
    AUTO(string) char *partition = nullptr;
    bool envelope = false;
    for (size_t i = 0; i < entries.count; i++) {
        AUTO(string_list) struct string_list parts = {};
        connect_config_split_list(entries.items[i], ':', &parts);
        const char *placement = parts.count == 2 || parts.count == 3 ? parts.items[1] : "";
        const char *name = *placement ? parts.items[parts.count == 3 ? 2 : 0] : "";
        bool header = strcasecmp(placement, "header") == 0;
        if (strcasecmp(placement, "partition") == 0) {
            free(partition);
            partition = string_copy(parts.items[0]);
        } else if ((header || strcasecmp(placement, "envelope") == 0) && *name &&
                   !strchr(name, '=')) {
            import_write_flag(import, header ? "header" : "envelope", "%s=%s", name,
                              parts.items[0]);
            envelope |= !header;
        } else if (*entries.items[i]) {
            import_add_error(import, "Each entry is column:header|envelope|partition[:alias].",
                             "%stable.fields.additional.placement has \"%s\"", router_prefix,
                             entries.items[i]);
        }
    }
    if (partition)
        import_write_flag(import, "partition-column", "%s", partition);
    return envelope;
}

/* Quotes a column whose name is a keyword of the column flags. */
static void write_column(const struct import_context *import, const char *flag, const char *column)
{
    bool is_keyword = strcasecmp(column, "none") == 0 || strcasecmp(column, "send") == 0 ||
                      strcasecmp(column, "commit") == 0;
    if (*column)
        import_write_flag(import, flag, is_keyword ? "\"%s\"" : "%s", column);
}

void import_translate_records(const struct import_context *import)
{
    buffer_append_string(import->out, "\n");
    write_converter(import, "key.converter", "key-converter");
    const char *converter = write_converter(import, "value.converter", "value-converter");
    AUTO(string) char *router_prefix = find_router_prefix(import);
    if (!router_prefix)
        return;
    if (connect_config_get_value(import->connector, router_prefix, "predicate", nullptr))
        import_write_comment(
            import, "The router's predicate is omitted: every table above is routed, so remove\n"
                    "any that is not an outbox.");
    write_topic(import, router_prefix);
    write_column(import, "id-column",
                 import_get_string(import, router_prefix, "table.field.event.id", "id"));
    write_column(import, "key-column",
                 import_get_string(import, router_prefix, "table.field.event.key", "aggregateid"));
    write_column(import, "payload-column",
                 import_get_string(import, router_prefix, "table.field.event.payload", "payload"));
    write_column(import, "timestamp",
                 import_get_string(import, router_prefix, "table.field.event.timestamp", ""));
    write_column(import, "trace-column",
                 import_get_string(import, router_prefix, "tracing.span.context.field", ""));
    import_write_comment(import, "Debezium sends no type header of its own.");
    import_write_flag(import, "no-header", "type");
    bool envelope = write_placements(import, router_prefix);
    if (import_get_boolean(import, import->connector, router_prefix,
                           "route.tombstone.on.empty.payload", false))
        import_write_flag(import, "tombstones", "true");

    bool expand = import_get_boolean(import, import->connector, router_prefix,
                                     "table.expand.json.payload", false);
    if (expand) {
        import_write_comment(
            import, "Unlike Debezium's, this expansion keeps nulls, empty arrays and every digit.");
        import_write_flag(import, "expand-json", "true");
    }
    if (expand &&
        strcasecmp(import_get_string(import, router_prefix, "field.name.adjustment.mode", "none"),
                   "none") != 0)
        import_add_error(import, "walpost never renames a payload's members.",
                         "%sfield.name.adjustment.mode has no equivalent", router_prefix);
    if ((envelope || expand) && converter && strcmp(converter, "json") != 0)
        import_add_error(
            import, "walpost writes these only as JsonConverter does with schemas.enable=false.",
            "%s%s has no equivalent with this value.converter", router_prefix,
            expand ? "table.expand.json.payload" : "table.fields.additional.placement (envelope)");
}
