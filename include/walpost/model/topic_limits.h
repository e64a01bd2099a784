/* The settings of a Kafka topic that determine which records it rejects. */
#pragma once

#include <stddef.h>

/* All zeros if the topic's configuration cannot be read. */
struct topic_limits {
    size_t max_message_bytes;
    bool is_compacted; /* it rejects a null key */
};
