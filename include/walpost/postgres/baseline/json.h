/* Accessors for the JSON format that baseline.h describes. Each treats nullptr as empty. */
#pragma once

#include <jansson.h>
#include <stdint.h>

/* A new reference, or nullptr unless `text` is a baseline in this release's format. */
json_t *baseline_json_parse(const char *text);

/* An OID as a key of the `tables` member. */
struct oid_key {
    char text[sizeof "4294967295"];
};
struct oid_key baseline_json_format_oid(uint32_t oid);

const char *baseline_json_get_string(const json_t *object, const char *key);
bool baseline_json_get_boolean(const json_t *object, const char *key);
bool baseline_json_has_same_member(const json_t *left, const json_t *right, const char *key);
bool baseline_json_contains_string(const json_t *array, const char *expected);

/* The `tables` member, and one table's entry in it. Both are borrowed. */
json_t *baseline_json_get_tables(const json_t *baseline);
json_t *baseline_json_get_entry(const json_t *baseline, const char *oid);

/* Whether the table has left --table, and whether it has a membership in the publication. */
bool baseline_entry_is_retired(const json_t *entry);
bool baseline_entry_is_published(const json_t *entry);
