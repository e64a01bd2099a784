/*
 * Polls the slot and the catalog, and decides which LSN may be confirmed.
 *
 * The stream does not report that a table has left the publication, and keepalives would advance
 * the slot past its rows. So an LSN is confirmed only after a later poll has found the catalog
 * unchanged.
 *
 * Nor does it report a standby server's timeline switch. A later event that was recorded under the
 * old timeline would appear to be lost by the database. So each event waits for a poll that
 * verifies its timeline.
 */
#pragma once

#include "walpost/postgres/session.h"
#include "walpost/relay/source/query_queue.h"

/* The poll interval while a row, a drain or a shutdown waits for the next status. */
static constexpr int64_t SLOT_MONITOR_MIN_INTERVAL_US = 4000;

struct slot_monitor_callbacks {
    /* Returns the LSN that could be confirmed now. */
    lsn_t (*get_confirmable_lsn)(void *context);

    /*
     * `verified_lsn` is the confirmable LSN at the start of this poll, or 0 if the catalog has
     * changed or was not read. If it was not read, `slot_status->time_s` is 0.
     */
    void (*on_slot_status)(void *context, const struct slot_status *slot_status,
                           lsn_t verified_lsn);

    /* Optional. */
    void (*on_table_size)(void *context, int64_t table_bytes);
    void *context;
};

struct slot_monitor;

struct slot_monitor *slot_monitor_new(struct event_base *base, const struct session *session,
                                      struct query_queue *query_queue,
                                      const struct slot_monitor_callbacks *callbacks);
void slot_monitor_free(struct slot_monitor *monitor);

/* Whether a poll has verified that the commit at `lsn` is on the session's timeline. */
bool slot_monitor_is_on_timeline(const struct slot_monitor *monitor, lsn_t lsn);

/* Whether a poll after the commit at `lsn` has found the catalog unchanged. */
bool slot_monitor_has_validated(const struct slot_monitor *monitor, lsn_t lsn);

/* Makes the next poll include the catalog, regardless of its cost. */
void slot_monitor_request_validation(struct slot_monitor *monitor);

/* Starts the next poll at most `interval_us` after the previous one. The default is 1 s. */
void slot_monitor_request_poll(struct slot_monitor *monitor, int64_t interval_us);
