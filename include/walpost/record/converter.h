/* Converts a column to a record's key or value, byte for byte as Kafka Connect's converters do. */
#pragma once

#include "walpost/model/record_options.h"
#include "walpost/record/column_binding.h"

/* Returns the column kinds that `converter` accepts, or nullptr if it accepts all. */
const struct type_constraint *converter_get_type_constraint(enum converter converter);

/*
 * Returns the prefix of each value of `field` under a JSON converter with schemas. The caller frees
 * it.
 */
char *converter_build_schema(const struct field *field);

/* Appends `value` as JSON. With `expand_json`, a JSON object is embedded instead of quoted. */
[[nodiscard]] bool converter_write_json(const struct field *field, struct bytes value,
                                        bool expand_json, struct buffer *out, struct error *err);

/*
 * Sets `bytes` to the key or value. `schema` is the result of converter_build_schema(), or null
 * bytes for a converter without schemas.
 */
[[nodiscard]] bool converter_convert_field(const struct routing_context *context,
                                           size_t field_index, enum converter converter,
                                           struct bytes schema, bool expand_json,
                                           struct bytes *bytes);

/* --envelope: a JSON object of the payload and other columns. Zeroed, it has no other columns. */
struct envelope {
    struct envelope_member {
        char *prefix; /* ,"name": */
        size_t field_index;
    } *members;
    size_t member_count;
};

/* Adds each error in `arguments` to `usage_errors`. */
void envelope_init(struct envelope *envelope, const struct string_list *arguments,
                   struct column_requirements *requirements, struct diagnostics *usage_errors);
void envelope_deinit(struct envelope *envelope);
[[nodiscard]] bool envelope_build_value(const struct envelope *envelope,
                                        const struct routing_context *context, size_t payload_index,
                                        bool expand_json, struct bytes *bytes);
