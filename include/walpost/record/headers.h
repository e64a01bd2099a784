/* A record's headers: the format's own, then --header, --trace-column and --headers-column. */
#pragma once

#include "walpost/model/record.h"
#include "walpost/model/record_options.h"
#include "walpost/record/column_binding.h"

/* Indexes in `struct column_requirements` of the columns that several parts of a record use. */
struct role_fields {
    size_t id;
    size_t key;
    size_t payload;
    size_t type;
    size_t aggregate_type;
};

/* The CloudEvents and protobuf attributes that all events of one relation share. */
struct event_attributes {
    struct bytes content_type;
    struct bytes source;
};

struct header_builder;

/* `options` must outlive the builder. Adds each error in the flags to `usage_errors`. */
struct header_builder *header_builder_new(const struct record_options *options,
                                          const struct role_fields *role_fields,
                                          struct column_requirements *requirements,
                                          struct diagnostics *usage_errors);
void header_builder_free(struct header_builder *builder);

/* Whether --no-header names this header. */
bool header_builder_is_omitted(const struct header_builder *builder, const char *name);

/* The storage for one record's headers. Zero-initialise it; the owner frees `items`. */
struct header_list {
    struct header *items;
    size_t count;
    size_t capacity;
};

/*
 * Sets the headers of `record`, valid until the next call. The first `builtin_count` of them are
 * defined by --format.
 */
[[nodiscard]] bool header_builder_build(const struct header_builder *builder,
                                        struct header_list *list,
                                        const struct routing_context *context,
                                        const struct event_attributes *attributes,
                                        struct record *record, size_t *builtin_count);
