/*
 * --after-publish: deletes or marks rows once Kafka has their events. It has its own connection
 * and worker thread, and retries by itself. Every call is made on the loop's thread.
 */
#pragma once

#include "walpost/model/config.h"
#include "walpost/model/row.h"
#include "walpost/util/error.h"

#include <event2/event.h>

struct cleanup_queue;

/* NULL with `keep`. `on_progress` is called when rows are done. */
struct cleanup_queue *cleanup_queue_new(struct event_base *base, const struct config *config,
                                        void (*on_progress)(void *context), void *context);

/* Adds a row. It is ignored unless `position` is after that of the last added row. */
void cleanup_queue_add_row(struct cleanup_queue *queue, const struct row *row,
                           struct position position);

/* Allows the cleanup of rows up to and including `position`, which Kafka has committed. */
void cleanup_queue_allow_up_to(struct cleanup_queue *queue, struct position position);

/*
 * Removes the rows after `position`, none of which was allowed. They may be added again.
 * After a timeline switch `position` may be below the allowed one, which then falls to it.
 */
void cleanup_queue_rewind_to(struct cleanup_queue *queue, struct position position);

/* The highest position, at most the allowed one, up to which every added row is done. */
struct position cleanup_queue_get_completed_position(const struct cleanup_queue *queue);

/* The memory that the rows not yet done take. */
size_t cleanup_queue_get_memory_bytes(const struct cleanup_queue *queue);

/* Why cleanup is stuck, or NULL. It has logged this itself. */
const char *cleanup_queue_get_not_ready_reason(const struct cleanup_queue *queue);

/* Whether its worker thread is in a call. It can be freed only when it is not. */
bool cleanup_queue_is_busy(const struct cleanup_queue *queue);
void cleanup_queue_free(struct cleanup_queue *queue);
