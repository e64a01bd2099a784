/* A Kafka record, as views into a row and into the router that built it. */
#pragma once

#include "walpost/util/bytes.h"

#include <stdint.h>

struct header {
    struct bytes name;
    struct bytes value;
};

struct record {
    struct bytes topic;   /* a valid topic name; not NUL-terminated */
    int32_t partition;    /* -1: chosen from the key */
    int64_t timestamp_ms; /* 0: the time of sending */
    struct bytes key;
    struct bytes value;
    const struct header *headers;
    size_t header_count;
};

/* The bytes of key, value and headers, without Kafka's framing. */
static inline size_t record_get_size(const struct record *record)
{
    size_t size = record->key.size + record->value.size;
    for (size_t i = 0; i < record->header_count; i++)
        size += record->headers[i].name.size + record->headers[i].value.size;
    return size;
}
