/*
 * Runs the steps of the translation, and rejects the settings that have no equivalent.
 * No value is inferred.
 */
#include "walpost/debezium/import.h"

#include "walpost/debezium/import_connections.h"
#include "walpost/debezium/import_records.h"

#include <fnmatch.h>

/* Each of these changes the records, unless it has `neutral_value`. */
static const struct {
    const char *pattern;
    const char *neutral_value;
} record_changing_options[] = {
    {"time.precision.mode", "adaptive"},
    {"binary.handling.mode", "bytes"},
    {"decimal.handling.mode", "precise"},
    {"converters", ""},
    {"post.processors", ""},
    {"column.mask.*", ""},
    {"column.truncate.*", ""},
    {"column.propagate.source.type", ""},
    {"datatype.propagate.source.type", ""},
    {"message.prefix.include.list", ""},
    {"slot.stream.params", ""},
    {"header.converter", "org.apache.kafka.connect.storage.SimpleHeaderConverter"},
};

static void reject_record_changing_options(const struct import_context *import,
                                           const struct connect_config *config)
{
    for (size_t i = 0; i < config->keys.count; i++) {
        const char *key = config->keys.items[i];
        if (config == import->worker &&
            connect_config_get_value(import->connector, "", key, nullptr))
            continue;
        for (size_t j = 0; j < ARRAY_LENGTH(record_changing_options); j++)
            if (fnmatch(record_changing_options[j].pattern, key, 0) == 0 &&
                !connect_config_has_value(config, key, record_changing_options[j].neutral_value))
                import_add_error(
                    import,
                    "If it does not affect the outbox's columns, remove it and import again.",
                    "%s changes the records, and walpost has no equivalent", key);
    }
}

static void write_differences(const struct import_context *import)
{
    const struct connect_config *connector = import->connector;
    buffer_append_string(import->out, "\n");
    import_write_comment(
        import, "What differs from Debezium:\n"
                "- A NULL never becomes the column's default, and an UPDATE is never an event.\n"
                "- With the string converter, bytea is sent as its bytes.\n"
                "- As a key or header, numeric and array values are formatted as in Postgres.");
    if (import_get_boolean(import, connector, "", "extended.headers.enabled", true))
        import_write_comment(import, "- The __debezium.context.* headers are not sent.");
    if (*connect_config_get_value(connector, "", "heartbeat.action.query", ""))
        import_write_comment(
            import,
            "- Warning: heartbeat.action.query will stop running. walpost needs no heartbeat,\n"
            "  but anything else that relies on that query must run it another way.");
    if (strcmp(connect_config_get_value(connector, "", "heartbeat.interval.ms", "0"), "0") != 0 ||
        import_get_boolean(import, connector, "", "provide.transaction.metadata", false))
        import_write_comment(import,
                             "- The heartbeat and transaction topics receive no more records.");
    if (connect_config_has_value(connector, "errors.tolerance", "all"))
        import_write_comment(
            import,
            "- errors.tolerance=all drops bad events. walpost stops at one, unless you set\n"
            "  dead-letter-topic.");
}

void import_translate(const struct import_context *import)
{
    const char *class = import_get_string(import, "", "connector.class", "");
    if (fnmatch("*PostgresConnector", class, 0) != 0) {
        import_add_error(import,
                         "Give the configuration of one connector, as JSON or as properties, whose "
                         "values take no quotes.",
                         "connector.class must be Debezium's PostgresConnector, but is %s",
                         *class ? class : "missing");
        return;
    }
    reject_record_changing_options(import, import->connector);
    reject_record_changing_options(import, import->worker);
    import_write_comment(
        import, "Use with: walpost check --flags-file FILE, then walpost run --flags-file FILE");
    import_translate_connections(import);
    import_translate_records(import);
    write_differences(import);
}
