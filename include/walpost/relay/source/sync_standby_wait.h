/*
 * Waits until a transaction is visible to other sessions. Postgres decodes a commit as soon as it
 * is flushed, but makes it visible only when the synchronous standbys have confirmed it. Until
 * then a failover could erase an event that Kafka already has.
 */
#pragma once

#include "walpost/relay/source/query_queue.h"

struct sync_standby_wait;

struct sync_standby_wait *sync_standby_wait_new(struct event_base *base,
                                                struct query_queue *query_queue,
                                                void (*on_resume)(void *context), void *context);
void sync_standby_wait_free(struct sync_standby_wait *wait);

/*
 * Returns true if the last snapshot shows `xid` as visible. Otherwise it requests a new snapshot,
 * and must not be called again before `on_resume`.
 */
[[nodiscard]] bool sync_standby_wait_poll_xid(struct sync_standby_wait *wait, uint32_t xid);

/* Returns nullptr unless the current wait has lasted for several seconds. */
const char *sync_standby_wait_get_not_ready_reason(const struct sync_standby_wait *wait);
