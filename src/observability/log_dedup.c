#include "walpost/observability/log_dedup.h"

#include "walpost/util/memory.h"

#include <string.h>

/* Skips a duration such as "12ms", which differs between repeats of one message. */
static const char *skip_duration(const char *text)
{
    const char *end = text;
    while (*end >= '0' && *end <= '9')
        end++;
    if (end == text)
        return text;
    return end[0] == 's' ? end : end[0] == 'm' && end[1] == 's' ? end + 1 : text;
}

static bool is_same_message(const char *a, const char *b)
{
    for (;; a++, b++) {
        a = skip_duration(a);
        b = skip_duration(b);
        if (*a != *b || !*a)
            return *a == *b;
    }
}

static void emit_repeat_count(const struct log_dedup *dedup, struct log_dedup_entry *tracked)
{
    if (tracked->suppressed_count > 0)
        dedup->emit(&(struct log_entry){tracked->level, tracked->message, tracked->hint,
                                        tracked->suppressed_count});
    tracked->suppressed_count = 0;
}

static void evict_entry(const struct log_dedup *dedup, struct log_dedup_entry *tracked)
{
    emit_repeat_count(dedup, tracked);
    free(tracked->message);
    free(tracked->hint);
    *tracked = (struct log_dedup_entry){};
}

static struct log_dedup_entry *find_or_add_entry(struct log_dedup *dedup,
                                                 const struct log_entry *entry, int64_t now_s)
{
    struct log_dedup_entry *least_recent = &dedup->entries[0];
    for (struct log_dedup_entry *tracked = dedup->entries;
         tracked < dedup->entries + LOG_DEDUP_CAPACITY; tracked++) {
        if (tracked->message && tracked->level == entry->level &&
            is_same_message(tracked->message, entry->message) &&
            strcmp(tracked->hint, entry->hint) == 0)
            return tracked;
        if (tracked->last_sequence < least_recent->last_sequence)
            least_recent = tracked;
    }
    evict_entry(dedup, least_recent);
    least_recent->level = entry->level;
    least_recent->message = string_copy(entry->message);
    least_recent->hint = string_copy(entry->hint);
    least_recent->due_s = now_s + LOG_DEDUP_INTERVAL_S;
    return least_recent;
}

void log_dedup_submit(struct log_dedup *dedup, const struct log_entry *entry, int64_t now_s)
{
    log_dedup_emit_due(dedup, now_s);
    struct log_dedup_entry *tracked = find_or_add_entry(dedup, entry, now_s);
    tracked->last_sequence = ++dedup->sequence;
    if (tracked->emitted_count < LOG_DEDUP_BURST) {
        tracked->emitted_count++;
        dedup->emit(entry);
    } else {
        tracked->suppressed_count++;
    }
}

void log_dedup_emit_due(struct log_dedup *dedup, int64_t now_s)
{
    for (struct log_dedup_entry *tracked = dedup->entries;
         tracked < dedup->entries + LOG_DEDUP_CAPACITY; tracked++) {
        if (!tracked->message || now_s < tracked->due_s)
            continue;
        if (tracked->suppressed_count > 0 && now_s < tracked->due_s + LOG_DEDUP_INTERVAL_S) {
            emit_repeat_count(dedup, tracked);
            tracked->due_s += LOG_DEDUP_INTERVAL_S;
        } else {
            evict_entry(dedup, tracked);
        }
    }
}

void log_dedup_flush(struct log_dedup *dedup)
{
    for (size_t i = 0; i < LOG_DEDUP_CAPACITY; i++)
        evict_entry(dedup, &dedup->entries[i]);
}
