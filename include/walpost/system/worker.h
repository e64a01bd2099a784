/*
 * Runs blocking jobs in order on one thread, and completes them on the event loop. To cancel a
 * job, see util/cancellation.h.
 */
#pragma once

#include <event2/event.h>

struct worker;

struct worker *worker_new(struct event_base *base);

/*
 * Calls `run` on the worker thread, then `on_done`, which may be nullptr, on the event loop. No
 * other code may access what `run` uses until then.
 */
void worker_submit(struct worker *worker, void (*run)(void *job), void (*on_done)(void *job),
                   void *job);

/* Whether a job's `on_done` has yet to be called. */
bool worker_is_busy(const struct worker *worker);

/* The worker must not be busy. */
void worker_free(struct worker *worker);
