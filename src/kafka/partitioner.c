#include "walpost/kafka/partitioner.h"

#include <librdkafka/rdkafka.h>

static int32_t partition_murmur2(struct bytes key, int32_t partition_count)
{
    return key.data ? rd_kafka_msg_partitioner_murmur2(nullptr, key.data, key.size, partition_count,
                                                       nullptr, nullptr)
                    : -1;
}

/* Unlike librdkafka's consistent_random, this hashes empty keys too, to preserve their order. */
static int32_t partition_crc32(struct bytes key, int32_t partition_count)
{
    return key.data ? rd_kafka_msg_partitioner_consistent(nullptr, key.data, key.size,
                                                          partition_count, nullptr, nullptr)
                    : -1;
}

static int32_t partition_fnv1a(struct bytes key, int32_t partition_count)
{
    return key.data ? rd_kafka_msg_partitioner_fnv1a(nullptr, key.data, key.size, partition_count,
                                                     nullptr, nullptr)
                    : -1;
}

key_partitioner *partitioner_get_function(enum partitioner partitioner)
{
    static key_partitioner *const functions[] = {
        [PARTITIONER_MURMUR2] = partition_murmur2,
        [PARTITIONER_CRC32] = partition_crc32,
        [PARTITIONER_FNV1A] = partition_fnv1a,
    };
    return functions[partitioner];
}
