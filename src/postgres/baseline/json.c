#include "walpost/postgres/baseline/json.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static constexpr json_int_t FORMAT_VERSION = 1;

struct oid_key baseline_json_format_oid(uint32_t oid)
{
    struct oid_key key;
    snprintf(key.text, sizeof key.text, "%" PRIu32, oid);
    return key;
}

const char *baseline_json_get_string(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

bool baseline_json_get_boolean(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

bool baseline_json_has_same_member(const json_t *left, const json_t *right, const char *key)
{
    return json_equal(json_object_get(left, key), json_object_get(right, key));
}

json_t *baseline_json_get_tables(const json_t *baseline)
{
    return json_object_get(baseline, "tables");
}

json_t *baseline_json_get_entry(const json_t *baseline, const char *oid)
{
    return oid ? json_object_get(baseline_json_get_tables(baseline), oid) : nullptr;
}

bool baseline_entry_is_retired(const json_t *entry)
{
    return baseline_json_get_string(entry, "retired_lsn") != nullptr;
}

bool baseline_entry_is_published(const json_t *entry)
{
    return json_array_size(json_object_get(entry, "memberships")) > 0;
}

bool baseline_json_contains_string(const json_t *array, const char *expected)
{
    for (size_t i = 0; expected && i < json_array_size(array); i++) {
        const char *element = json_string_value(json_array_get(array, i));
        if (element && strcmp(element, expected) == 0)
            return true;
    }
    return false;
}

json_t *baseline_json_parse(const char *text)
{
    json_auto_t *parsed = text ? json_loads(text, 0, nullptr) : nullptr;
    if (json_integer_value(json_object_get(parsed, "version")) != FORMAT_VERSION ||
        !json_is_object(baseline_json_get_tables(parsed)))
        return nullptr;
    const char *oid;
    json_t *entry;
    json_object_foreach(baseline_json_get_tables(parsed), oid, entry)
    {
        if (!baseline_json_get_string(entry, "name"))
            return nullptr;
    }
    return json_incref(parsed);
}
