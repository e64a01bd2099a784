/* Maps record keys to partitions. */
#pragma once

#include "walpost/model/config.h"
#include "walpost/util/bytes.h"

/* Returns the partition of `key`, or -1 for a null key, which may go to any partition. */
typedef int32_t key_partitioner(struct bytes key, int32_t partition_count);
key_partitioner *partitioner_get_function(enum partitioner partitioner);
