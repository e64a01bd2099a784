/*
 * Limits the growth of a bulk read's temporary file.
 *
 * The decoded size of an LSN range is not known in advance, and only a superuser may set
 * temp_file_limit. But any role may read the size of the tablespaces in which it can create
 * temporary files, and that size includes them. Growth from other sessions also counts, so the
 * limit can be reported too early.
 */
#pragma once

#include "walpost/relay/source/query_queue.h"

struct temp_file_guard;

/* The guard stops, and calls `on_limit`, when the limit is exceeded or cannot be checked. */
struct temp_file_guard *temp_file_guard_new(struct event_base *base,
                                            struct query_queue *query_queue,
                                            void (*on_limit)(void *context, const char *reason),
                                            void *context);
void temp_file_guard_free(struct temp_file_guard *guard);

/* Measures growth from now on, against `limit_bytes`. */
void temp_file_guard_start(struct temp_file_guard *guard, uint64_t limit_bytes);
void temp_file_guard_stop(struct temp_file_guard *guard);
