/* A borrowed byte slice. A NULL `data` is SQL's NULL or Kafka's null, and differs from empty. */
#pragma once

#include <string.h>

struct bytes {
    const char *data;
    size_t size;
};

static inline struct bytes bytes_from_string(const char *string)
{
    return (struct bytes){string, string ? strlen(string) : 0};
}

static inline bool bytes_equal(struct bytes a, struct bytes b)
{
    if (!a.data || !b.data)
        return a.data == b.data;
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}
