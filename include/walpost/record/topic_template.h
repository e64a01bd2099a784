/* Computes a row's topic from --topic, --topic-regex and --topic-replacement. */
#pragma once

#include "walpost/model/record_options.h"
#include "walpost/record/column_binding.h"
#include "walpost/record/topic_regex.h"

struct topic_template;

/* Adds each error in the flags to `usage_errors`, after which the template can only be freed. */
struct topic_template *topic_template_new(const struct record_options *options,
                                          struct column_requirements *requirements,
                                          struct diagnostics *usage_errors);
void topic_template_free(struct topic_template *template);

/*
 * Fails with ERROR_BAD_EVENT unless the result is a legal topic name. `*cache` is initially
 * nullptr, and the caller frees it.
 */
[[nodiscard]] bool topic_template_expand(const struct topic_template *template,
                                         const struct routing_context *context,
                                         struct topic_regex_cache **cache, struct bytes *topic);

/* ERROR_USAGE, naming `flag`, unless Kafka allows a topic of this name. */
[[nodiscard]] bool topic_validate_name(const char *flag, const char *name, struct error *err);
