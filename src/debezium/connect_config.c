/* Reads a configuration in any of the forms that Kafka Connect takes. */
#include "walpost/debezium/connect_config.h"

#include "walpost/util/properties.h"
#include "walpost/util/string_syntax.h"

#include <jansson.h>
#include <strings.h>

DEFINE_AUTO(json, json_t *, json_decref)

static void add_trimmed(struct string_list *list, const char *text, size_t size)
{
    AUTO(string) char *trimmed = string_copy_trimmed(text, size);
    string_list_add(list, trimmed);
}

static void add_property(struct connect_config *config, const char *key, const char *value)
{
    string_list_add(&config->keys, key);
    add_trimmed(&config->values, value, strlen(value));
}

static bool parse_json(struct connect_config *config, struct bytes text, struct error *err)
{
    json_error_t json_error;
    AUTO(json) json_t *root = json_loadb(text.data, text.size, 0, &json_error);
    if (!root) {
        error_write(err, ERROR_USAGE, "not valid JSON at line %d, column %d", json_error.line,
                    json_error.column);
        return error_set_hint(err, "JSON allows no comments, and no comma after the last member.");
    }
    json_t *object = json_object_get(root, "config");
    object = object ? object : root;
    if (!json_is_object(object))
        return error_set(err, ERROR_USAGE, "not the JSON object of one connector");
    for (void *iterator = json_object_iter(object); iterator;
         iterator = json_object_iter_next(object, iterator)) {
        const char *key = json_object_iter_key(iterator);
        json_t *value = json_object_iter_value(iterator);
        if (json_is_object(value) || json_is_array(value))
            return error_set(err, ERROR_USAGE, "\"%s\" is not a string, number or boolean", key);
        AUTO(string) char *serialized = json_dumps(value, JSON_ENCODE_ANY);
        if (!json_is_null(value))
            add_property(config, key,
                         json_is_string(value) ? json_string_value(value) : serialized);
    }
    return true;
}

static bool parse_properties(struct connect_config *config, struct bytes text, struct error *err)
{
    AUTO(properties) struct properties entry = {.remaining = text};
    while (properties_read_next(&entry)) {
        const char *key = buffer_get_string(&entry.key);
        if (*key == '{' || *key == '"') {
            error_write(err, ERROR_USAGE, "line %zu looks like JSON, but the file's start does not",
                        entry.line_number);
            return error_set_hint(err,
                                  "Remove any comment or command from around the JSON object.");
        }
        add_property(config, key, buffer_get_string(&entry.value));
    }
    return properties_check_end(&entry, err);
}

bool connect_config_parse(struct connect_config *config, struct bytes text, struct error *err)
{
    struct bytes content = bytes_trim(text);
    bool json = content.size > 0 && (content.data[0] == '{' || content.data[0] == '[');
    return json ? parse_json(config, text, err) : parse_properties(config, text, err);
}

const char *connect_config_get_value(const struct connect_config *config, const char *prefix,
                                     const char *key, const char *default_value)
{
    size_t size = strlen(prefix);
    for (size_t i = config->keys.count; i-- > 0;) {
        const char *name = config->keys.items[i];
        if (strncmp(name, prefix, size) == 0 && strcmp(name + size, key) == 0)
            return config->values.items[i];
    }
    return default_value;
}

bool connect_config_has_value(const struct connect_config *config, const char *key,
                              const char *expected)
{
    const char *value = connect_config_get_value(config, "", key, nullptr);
    return value && strcasecmp(value, expected) == 0;
}

void connect_config_split_list(const char *list, char separator, struct string_list *items)
{
    for (const char *end = list; *end; list = end + 1) {
        end = strchrnul(list, separator);
        add_trimmed(items, list, (size_t)(end - list));
    }
}

void connect_config_deinit(struct connect_config *config)
{
    string_list_deinit(&config->keys);
    string_list_deinit(&config->values);
}
