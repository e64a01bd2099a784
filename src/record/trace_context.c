/* Trace context is forwarded unchanged: walpost creates no span. */
#include "walpost/record/trace_context.h"

#include "walpost/util/properties.h"
#include "walpost/util/string_syntax.h"

#include <strings.h>

enum {
    TRACEPARENT,
    TRACESTATE,
    BAGGAGE
};

static bool is_traceparent(struct bytes text)
{
    static const char pattern[] = "00-00000000000000000000000000000000-0000000000000000-00";
    const size_t size = sizeof pattern - 1;
    if (text.size < size)
        return false;
    bool matches = true;
    for (size_t i = 0; i < size; i++) {
        char next = text.data[i];
        bool is_hex_digit = ((unsigned)(next - '0') < 10) | ((unsigned)(next - 'a') < 6);
        matches &= pattern[i] == '-' ? next == '-' : is_hex_digit;
    }
    /* No id is all zeros, and only a later version may have more parts. */
    return matches && memcmp(text.data, "ff", 2) != 0 &&
           memcmp(text.data + 3, pattern + 3, 32) != 0 &&
           memcmp(text.data + 36, pattern + 36, 16) != 0 &&
           (text.size == size || (memcmp(text.data, pattern, 2) != 0 && text.data[size] == '-'));
}

static void read_properties(struct bytes text, const char *const names[TRACE_HEADER_COUNT],
                            struct scratch *scratch, struct bytes values[TRACE_HEADER_COUNT])
{
    /* Unescaping never lengthens text, so `storage` is not reallocated and `values` stay valid. */
    struct buffer *storage = scratch_acquire_buffer(scratch);
    buffer_reserve(storage, text.size);
    struct buffer *key = scratch_acquire_buffer(scratch);
    struct buffer *value = scratch_acquire_buffer(scratch);
    struct properties entry = {.remaining = text, .key = *key, .value = *value};
    while (properties_read_next(&entry)) {
        for (size_t i = 0; i < TRACE_HEADER_COUNT; i++) {
            if (strcasecmp(buffer_get_string(&entry.key), names[i]) != 0)
                continue;
            char *copy = memcpy(storage->data + storage->size, entry.value.data, entry.value.size);
            values[i] = bytes_trim((struct bytes){copy, entry.value.size});
            storage->size += entry.value.size;
        }
    }
    *key = entry.key;
    *value = entry.value;
}

size_t trace_context_parse(struct bytes text, struct scratch *scratch,
                           struct header headers[TRACE_HEADER_COUNT])
{
    static const char *const names[TRACE_HEADER_COUNT] = {"traceparent", "tracestate", "baggage"};
    struct bytes values[TRACE_HEADER_COUNT] = {bytes_trim(text)};
    if (!is_traceparent(values[TRACEPARENT])) {
        read_properties(text, names, scratch, values);
        if (!is_traceparent(values[TRACEPARENT]))
            values[TRACEPARENT].size = values[TRACESTATE].size = 0;
    }
    size_t count = 0;
    for (size_t i = 0; i < TRACE_HEADER_COUNT; i++)
        if (values[i].size > 0)
            headers[count++] = (struct header){bytes_from_string(names[i]), values[i]};
    return count;
}
