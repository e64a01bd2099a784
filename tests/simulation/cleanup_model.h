/* relay/cleanup/cleanup_queue.h without Postgres: rows are deleted in batches, after a delay. */
#pragma once

#include "walpost/relay/delivery/environment.h"

struct cleanup_operations cleanup_model_get_operations(void);

/* No row is deleted for `duration_us`, as while a lock is held. */
void cleanup_model_block(int64_t duration_us);
