/*
 * Reads a backlog in bulk, as a second reader for the same sink.
 *
 * Postgres decodes a whole LSN range before it sends any of it, so two connections alternate: while
 * one sends its range, the other copies the slot and decodes the next. The first range overlaps
 * with what the stream has read, and the delivery drops those duplicates.
 */
#pragma once

#include "walpost/relay/source/change_dispatcher.h"
#include "walpost/system/worker.h"

/* No callback may free the catch-up. */
struct catch_up_callbacks {
    /* Must pause the stream after its current transaction. Returns the LSN that it has reached. */
    lsn_t (*pause_stream)(void *context);

    /* Called before each series of rows. Must pause the stream. False delays them until a retry. */
    bool (*acquire_sink)(void *context);

    /* A range is dispatched. A stream that started now would need no WAL before `restart_lsn`. */
    void (*on_range_done)(void *context, lsn_t restart_lsn);

    /* No further range will be requested, and there is more WAL after `end_lsn`. */
    void (*on_last_range)(void *context, lsn_t end_lsn);

    /*
     * Everything before `reached_lsn` is dispatched, and nothing follows. `reason` is nullptr if
     * the catch-up came close to the end of the WAL.
     */
    void (*on_finished)(void *context, lsn_t reached_lsn, const char *reason);
    void *context;
};

struct catch_up;

/*
 * `stream_stats` and `stream_duration_us` give the stream's recent rate, which the catch-up must
 * exceed. The session must outlive the jobs of `worker`.
 */
struct catch_up *catch_up_new(const struct reader_options *options, struct worker *worker,
                              struct stream_stats stream_stats, int64_t stream_duration_us,
                              const struct catch_up_callbacks *callbacks);
void catch_up_free(struct catch_up *catch_up);

/* Offers the pending message again, if there is one, and continues reading. */
void catch_up_retry_pending(struct catch_up *catch_up);
