/* --topic-regex and --topic-replacement, which work as Kafka Connect's RegexRouter does. */
#pragma once

#include "walpost/util/buffer.h"
#include "walpost/util/error.h"

struct topic_regex;

/* Both are in Java's syntax. Returns nullptr, with ERROR_USAGE, if either is invalid. */
struct topic_regex *topic_regex_new(const char *regex, const char *replacement, struct error *err);
void topic_regex_free(struct topic_regex *topic_regex);
DEFINE_AUTO(topic_regex, struct topic_regex *, topic_regex_free)

/* Returns one router's match data and cache of results. */
struct topic_regex_cache *topic_regex_cache_new(const struct topic_regex *topic_regex);
void topic_regex_cache_free(struct topic_regex_cache *cache);

/*
 * If all of `text` matches, replaces the first match in it; otherwise `text` is unchanged. The
 * result is valid until the next call. Fails with ERROR_BAD_EVENT if PCRE2 reports an error.
 */
[[nodiscard]] bool topic_regex_apply(const struct topic_regex *topic_regex,
                                     struct topic_regex_cache *cache, struct bytes *text,
                                     struct error *err);
