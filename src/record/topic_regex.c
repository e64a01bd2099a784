/* Java's Matcher.replaceFirst on PCRE2. There are few distinct inputs, so results are cached. */
#include "walpost/record/topic_regex.h"

#include "walpost/util/string.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdint.h>
#include <uthash.h>

static constexpr int CACHE_ENTRY_COUNT = 1024;
static constexpr int MAX_CACHED_LENGTH = 512;

/* One character of the replacement, or a group. */
struct replacement_token {
    int group; /* -1: the character */
    char character;
};

struct cache_entry {
    struct buffer input;
    struct buffer result;
};

struct topic_regex {
    pcre2_code *code;
    struct replacement_token *tokens;
    size_t token_count;
};

struct topic_regex_cache {
    pcre2_match_data *match;
    struct cache_entry entries[CACHE_ENTRY_COUNT];
};

/* Java reads "[a[b]]" as a union and "[a&&b]" as an intersection; PCRE2 would take them as text. */
static bool has_class_operator(const char *regex)
{
    bool in_class = false;
    for (const char *cursor = regex; *cursor; cursor++) {
        if (cursor[0] == '\\' && cursor[1] == 'Q') {
            if (!(cursor = strstr(cursor, "\\E")))
                return false;
            cursor++;
        } else if (cursor[0] == '\\' && cursor[1]) {
            cursor++;
        } else if (in_class && (cursor[0] == '[' || (cursor[0] == '&' && cursor[1] == '&'))) {
            return true;
        } else if (*cursor == '[' || *cursor == ']') {
            in_class = *cursor == '[';
        }
    }
    return false;
}

static bool compile_regex(struct topic_regex *topic_regex, const char *regex, struct error *err)
{
    if (has_class_operator(regex)) {
        error_write(err, ERROR_USAGE, "--topic-regex has \"[\" or \"&&\" inside a character class");
        return error_set_hint(err, "Write the class as one list of characters and ranges.");
    }
    int code = 0;
    size_t offset = 0;
    pcre2_compile_context *context = pcre2_compile_context_create(nullptr);
    pcre2_set_newline(context, PCRE2_NEWLINE_ANYCRLF);
    topic_regex->code = pcre2_compile((PCRE2_SPTR)regex, PCRE2_ZERO_TERMINATED,
                                      PCRE2_UTF | PCRE2_NEVER_BACKSLASH_C, &code, &offset, context);
    pcre2_compile_context_free(context);
    if (!topic_regex->code) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(code, reason, sizeof reason);
        return error_set(err, ERROR_USAGE, "--topic-regex is invalid at offset %zu: %s", offset,
                         (const char *)reason);
    }
    return true;
}

/* Parses the group reference after a "$". Returns a negative number if there is no such group. */
static int parse_group(const struct topic_regex *topic_regex, const char **cursor)
{
    if (**cursor == '{') {
        size_t length = strcspn(*cursor + 1, "}");
        if ((*cursor)[length + 1] != '}')
            return -1;
        AUTO(string) char *name = string_format("%.*s", (int)length, *cursor + 1);
        *cursor += length + 2;
        return pcre2_substring_number_from_name(topic_regex->code, (PCRE2_SPTR)name);
    }
    /* As in Java, digits belong to the number for as long as there is such a group. */
    uint32_t group_count = 0;
    pcre2_pattern_info(topic_regex->code, PCRE2_INFO_CAPTURECOUNT, &group_count);
    int group = -1;
    for (; isdigit((unsigned char)**cursor); ++*cursor) {
        int candidate_group = (group < 0 ? 0 : group * 10) + (**cursor - '0');
        if (candidate_group > (int)group_count)
            break;
        group = candidate_group;
    }
    return group;
}

static bool parse_replacement(struct topic_regex *topic_regex, const char *replacement,
                              struct error *err)
{
    topic_regex->tokens = memory_new(strlen(replacement) + 1, sizeof *topic_regex->tokens);
    for (const char *cursor = replacement; *cursor;) {
        bool is_escaped = *cursor == '\\';
        struct replacement_token token = {.group = -1, .character = cursor[is_escaped]};
        cursor += 1 + is_escaped;
        if (!token.character)
            return error_set(err, ERROR_USAGE, "--topic-replacement ends in a backslash");
        bool is_group_reference = token.character == '$' && !is_escaped;
        if (is_group_reference)
            token.group = parse_group(topic_regex, &cursor);
        if (is_group_reference && token.group < 0) {
            error_write(err, ERROR_USAGE,
                        "--topic-replacement \"%s\" names a group that --topic-regex lacks",
                        replacement);
            return error_set_hint(err, "Refer to a group as $1 or ${name}.");
        }
        topic_regex->tokens[topic_regex->token_count++] = token;
    }
    return true;
}

struct topic_regex *topic_regex_new(const char *regex, const char *replacement, struct error *err)
{
    struct topic_regex *topic_regex = memory_new(1, sizeof *topic_regex);
    if (compile_regex(topic_regex, regex, err) && parse_replacement(topic_regex, replacement, err))
        return topic_regex;
    topic_regex_free(topic_regex);
    return nullptr;
}

void topic_regex_free(struct topic_regex *topic_regex)
{
    if (!topic_regex)
        return;
    pcre2_code_free(topic_regex->code);
    free(topic_regex->tokens);
    free(topic_regex);
}

struct topic_regex_cache *topic_regex_cache_new(const struct topic_regex *topic_regex)
{
    struct topic_regex_cache *cache = memory_new(1, sizeof *cache);
    cache->match = pcre2_match_data_create_from_pattern(topic_regex->code, nullptr);
    return cache;
}

void topic_regex_cache_free(struct topic_regex_cache *cache)
{
    if (!cache)
        return;
    for (size_t i = 0; i < CACHE_ENTRY_COUNT; i++) {
        buffer_deinit(&cache->entries[i].input);
        buffer_deinit(&cache->entries[i].result);
    }
    pcre2_match_data_free(cache->match);
    free(cache);
}

static bool replace_first_match(const struct topic_regex *topic_regex, pcre2_match_data *match,
                                struct bytes text, struct buffer *out, struct error *err)
{
    /* The first match need not be the whole one: "a|ab" matches all of "ab", but finds "a". */
    int match_count = pcre2_match(topic_regex->code, (PCRE2_SPTR)text.data, text.size, 0,
                                  PCRE2_ANCHORED | PCRE2_ENDANCHORED, match, nullptr);
    if (match_count >= 0)
        match_count =
            pcre2_match(topic_regex->code, (PCRE2_SPTR)text.data, text.size, 0, 0, match, nullptr);
    if (match_count == PCRE2_ERROR_NOMATCH) {
        buffer_append(out, text.data, text.size);
        return true;
    }
    if (match_count < 0) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(match_count, reason, sizeof reason);
        return error_set(err, ERROR_BAD_EVENT, "--topic-regex cannot be applied: %s",
                         (const char *)reason);
    }

    const size_t *offsets = pcre2_get_ovector_pointer(match);
    buffer_append(out, text.data, offsets[0]);
    for (size_t i = 0; i < topic_regex->token_count; i++) {
        int group = topic_regex->tokens[i].group;
        if (group < 0)
            buffer_append(out, &topic_regex->tokens[i].character, 1);
        else if (group < match_count && offsets[2 * group] < offsets[2 * group + 1])
            buffer_append(out, text.data + offsets[2 * group],
                          offsets[2 * group + 1] - offsets[2 * group]);
    }
    buffer_append(out, text.data + offsets[1], text.size - offsets[1]);
    return true;
}

bool topic_regex_apply(const struct topic_regex *topic_regex, struct topic_regex_cache *cache,
                       struct bytes *text, struct error *err)
{
    /* All long inputs share one cache entry, which bounds the cache's memory. */
    unsigned hash = 0;
    if (text->size <= MAX_CACHED_LENGTH)
        HASH_VALUE(text->data, text->size, hash);
    struct cache_entry *entry = &cache->entries[hash % CACHE_ENTRY_COUNT];
    if (!bytes_equal(*text, (struct bytes){entry->input.data, entry->input.size})) {
        buffer_deinit(&entry->input);
        buffer_deinit(&entry->result);
        if (!replace_first_match(topic_regex, cache->match, *text, &entry->result, err))
            return false;
        buffer_append(&entry->input, text->data, text->size);
    }
    *text = (struct bytes){entry->result.data, entry->result.size};
    return true;
}
