#include "walpost/debezium/import_connections.h"

#include <ctype.h>
#include <fnmatch.h>
#include <strings.h>

static void append_parameter(struct buffer *conninfo, const char *name, const char *value)
{
    const char *quote = strpbrk(value, "'\\ \t\r\n\f\v") ? "'" : "";
    buffer_printf(conninfo, "%s%s=%s", conninfo->size ? " " : "", name, quote);
    for (const char *cursor = value; *cursor; cursor++)
        buffer_printf(conninfo, strchr("'\\", *cursor) ? "\\%c" : "%c", *cursor);
    buffer_append_string(conninfo, quote);
}

static void write_connection(const struct import_context *import)
{
    static const char *const names[][2] = {
        {"hostname", "host"},   {"port", "port"},       {"dbname", "dbname"},
        {"user", "user"},       {"sslmode", "sslmode"}, {"sslrootcert", "sslrootcert"},
        {"sslcert", "sslcert"}, {"sslkey", "sslkey"},
    };
    AUTO(buffer) struct buffer conninfo = {};
    for (size_t i = 0; i < ARRAY_LENGTH(names); i++) {
        const char *value =
            connect_config_get_value(import->connector, "database.", names[i][0], "");
        if (strstr(value, "${"))
            import_write_comment(
                import, "database.%s comes from a config provider: add %s=... to postgres.",
                names[i][0], names[i][1]);
        else if (*value)
            append_parameter(&conninfo, names[i][1], value);
    }
    if (conninfo.size > 0)
        import_write_flag(import, "postgres", "%s", buffer_get_string(&conninfo));
    if (connect_config_get_value(import->connector, "database.", "password", nullptr))
        import_write_comment(
            import, "The password is omitted. Set PGPASSWORD, or postgres-password-file = FILE.");
}

static void write_slot(const struct import_context *import)
{
    const char *slot = import_get_string(import, "", "slot.name", "debezium");
    const char *plugin = import_get_string(import, "", "plugin.name", "decoderbufs");
    if (strcasecmp(plugin, "pgoutput") != 0) {
        if (strcasecmp(plugin, "decoderbufs") != 0 && fnmatch("wal2json*", plugin, 0) != 0)
            import_add_error(import, "Write pgoutput or decoderbufs.",
                             "plugin.name \"%s\" is unknown", plugin);
        import_write_comment(
            import,
            "Debezium's slot \"%s\" does not use pgoutput (the default is decoderbufs), so it\n"
            "cannot be taken over. In this order, so that no event is missed:\n"
            "  1. While Debezium runs: walpost init --flags-file FILE --existing-rows skip\n"
            "  2. Wait until Debezium has sent all earlier events, then stop it.\n"
            "  3. walpost run --flags-file FILE. Events since step 1 are sent again.\n"
            "  4. Drop Debezium's slot, or it retains WAL indefinitely.",
            slot);
        import_write_flag(import, "slot", "%.55s_walpost", slot);
        return;
    }
    if (import_get_boolean(import, import->connector, "", "slot.drop.on.stop", false))
        import_write_comment(
            import,
            "Warning: set slot.drop.on.stop=false before you stop Debezium, or events are lost.");
    import_write_comment(
        import, "Stop Debezium (pausing is not enough), then run walpost. Do not run init.");
    import_write_flag(import, "slot", "%s", slot);
    import_write_flag(import, "publication", "%s",
                      import_get_string(import, "", "publication.name", "dbz_publication"));
}

/* Quotes `name` only if SQL requires it. */
static void append_identifier(struct buffer *out, const char *name)
{
    bool is_unquoted = (islower((unsigned char)*name) || *name == '_') &&
                       !name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_")];
    buffer_printf(out, is_unquoted ? "%s" : "\"%s\"", name);
}

/* An entry is a regular expression. Only one that names a single table has an equivalent. */
static void write_table(const struct import_context *import, const char *pattern)
{
    AUTO(buffer) struct buffer name = {};
    bool is_literal = true;
    bool has_uppercase = false;
    size_t dot_count = 0;
    for (const char *cursor = pattern + (*pattern == '^'); *cursor && strcmp(cursor, "$") != 0;
         cursor++) {
        bool is_escaped = cursor[0] == '\\' && ispunct((unsigned char)cursor[1]);
        cursor += is_escaped;
        is_literal &= *cursor != '"' && (is_escaped || !strchr("\\[](){}|*+?^$", *cursor));
        has_uppercase |= isupper((unsigned char)*cursor) != 0;
        dot_count += *cursor == '.';
        buffer_append(&name, cursor, 1);
    }
    if (!is_literal || dot_count != 1) {
        import_add_error(import, "List each outbox table there as schema.table, and import again.",
                         "table.include.list has \"%s\", which is not one table's name", pattern);
        return;
    }
    if (has_uppercase)
        import_write_comment(
            import,
            "Debezium matches table names case-insensitively; walpost needs the exact case.");
    char *table = buffer_get_string(&name);
    AUTO(buffer) struct buffer sql = {};
    append_identifier(&sql, strsep(&table, "."));
    buffer_append_string(&sql, ".");
    append_identifier(&sql, table);
    import_write_flag(import, "table", "%s", buffer_get_string(&sql));
}

static void write_tables(const struct import_context *import)
{
    AUTO(string_list) struct string_list patterns = {};
    const char *legacy_list = import_get_string(import, "", "table.whitelist", "");
    connect_config_split_list(import_get_string(import, "", "table.include.list", legacy_list), ',',
                              &patterns);
    if (patterns.count == 0)
        import_add_error(import, "Add it, with each outbox table as schema.table.",
                         "table.include.list is missing, so the outbox table is unknown");
    for (size_t i = 0; i < patterns.count; i++)
        write_table(import, patterns.items[i]);
}

static void write_producer(const struct import_context *import, const struct connect_config *config,
                           const char *prefix)
{
    static const char *const supported_properties[][2] = {
        {"security.protocol", "security.protocol"},
        {"sasl.mechanism", "sasl.mechanism"},
        {"compression.type", "compression.type"},
        {"linger.ms", "linger.ms"},
        {"batch.size", "batch.size"},
        {"client.id", "client.id"},
        {"max.request.size", "message.max.bytes"},
    };
    for (size_t i = 0; i < config->keys.count; i++) {
        const char *full_key = config->keys.items[i];
        if (strncmp(full_key, prefix, strlen(prefix)) != 0)
            continue;
        const char *key = full_key + strlen(prefix);
        const char *value = config->values.items[i];
        if (strcmp(key, "bootstrap.servers") == 0 ||
            (config == import->worker &&
             connect_config_get_value(import->connector, "producer.override.", key, nullptr)))
            continue;
        size_t index = 0;
        while (index < ARRAY_LENGTH(supported_properties) &&
               strcmp(key, supported_properties[index][0]) != 0)
            index++;
        if (index < ARRAY_LENGTH(supported_properties) && !strstr(value, "${"))
            import_write_flag(import, "kafka-property", "%s=%s", supported_properties[index][1],
                              value);
        else if (strcmp(key, "partitioner.class") == 0 || strcmp(key, "interceptor.classes") == 0 ||
                 (strcmp(key, "partitioner.ignore.keys") == 0 && strcasecmp(value, "true") == 0))
            import_add_error(import, "walpost runs no Java code; see --partitioner.",
                             "%s changes the records, and walpost has no equivalent", full_key);
        else if (fnmatch("sasl.*", key, 0) == 0 || fnmatch("ssl.*", key, 0) == 0)
            import_write_comment(
                import, "%s is omitted, as it may be a secret: put it in kafka-config = FILE.",
                full_key);
        else
            import_write_comment(import, "%s is omitted: walpost tunes its own producer.",
                                 full_key);
    }
}

static void write_topic_creation(const struct import_context *import)
{
    static const char prefix[] = "topic.creation.default.";
    const struct connect_config *connector = import->connector;
    if (!connect_config_get_value(connector, prefix, "partitions", nullptr) ||
        !import_get_boolean(import, import->worker, "", "topic.creation.enable", true))
        return;
    if (*import_get_string(import, "", "topic.creation.groups", ""))
        import_add_error(import, "Create those groups' topics beforehand, and remove the setting.",
                         "topic.creation.groups has no equivalent: walpost creates all topics with "
                         "the same settings");
    import_write_flag(import, "create-topics", "true");
    for (size_t i = 0; i < connector->keys.count; i++) {
        if (strncmp(connector->keys.items[i], prefix, strlen(prefix)) != 0)
            continue;
        const char *key = connector->keys.items[i] + strlen(prefix);
        const char *value = import_get_string(import, prefix, key, "");
        bool is_partition_count = strcmp(key, "partitions") == 0;
        if (!is_partition_count && strcmp(key, "replication.factor") != 0)
            import_write_flag(import, "topic-config", "%s=%s", key, value);
        else if (strcmp(value, "-1") != 0)
            import_write_flag(import, is_partition_count ? "partitions" : "replication-factor",
                              "%s", value);
    }
}

void import_translate_connections(const struct import_context *import)
{
    buffer_append_string(import->out, "\n");
    write_connection(import);
    write_slot(import);
    write_tables(import);

    buffer_append_string(import->out, "\n");
    const char *brokers = connect_config_get_value(import->worker, "", "bootstrap.servers", "");
    brokers = connect_config_get_value(import->worker, "producer.", "bootstrap.servers", brokers);
    brokers = connect_config_get_value(import->connector, "producer.override.", "bootstrap.servers",
                                       brokers);
    if (*brokers && !strstr(brokers, "${"))
        import_write_flag(import, "brokers", "%s", brokers);
    else
        import_write_comment(
            import, "Add brokers = HOST:PORT, or import again with --worker worker.properties.");
    write_producer(import, import->worker, "producer.");
    write_producer(import, import->connector, "producer.override.");
    write_topic_creation(import);
    if (connect_config_has_value(import->connector, "exactly.once.support", "required") ||
        connect_config_has_value(import->worker, "exactly.once.source.support", "enabled"))
        import_write_flag(import, "exactly-once", "true");
}
