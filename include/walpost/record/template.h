/* The parsed form of the record flags. It never changes, so any number of routers may share it. */
#pragma once

#include "walpost/record/converter.h"
#include "walpost/record/headers.h"
#include "walpost/record/topic_template.h"

#define URI_UNRESERVED "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~"

struct record_template {
    const struct record_options *options;
    struct column_requirements requirements;
    struct role_fields role_fields;
    size_t partition_field_index; /* an index in `requirements`, as is the next */
    size_t timestamp_field_index;
    bool uses_commit_time;
    struct topic_template *topic_template;
    struct header_builder *header_builder;
    struct envelope envelope;
};

/*
 * `options` must outlive the template. If it is invalid, adds every error to `usage_errors` and
 * returns nullptr.
 */
struct record_template *record_template_new(const struct record_options *options,
                                            struct diagnostics *usage_errors);
void record_template_free(struct record_template *template);
DEFINE_AUTO(record_template, struct record_template *, record_template_free)
