/* The Kafka checks of `walpost check`. They write no record, create no topic and fence no relay. */
#pragma once

#include "walpost/kafka/checkpoint.h"

/*
 * Adds an error for each problem that would block delivery, and warnings about durability. Blocks
 * for a second or two, or for about 10 s if no broker responds, which adds one error.
 *
 * It fills in the zeroed `result` with what `run` would read. `query->relay_id` may be nullptr.
 */
void kafka_validate_cluster(const struct config *config, const struct checkpoint_query *query,
                            struct checkpoint_search_result *result,
                            struct diagnostics *diagnostics);

/* The subset of kafka_validate_cluster() whose problems `run` would not detect by producing. */
void kafka_validate_at_startup(const struct config *config, struct diagnostics *diagnostics);
