/* A Postgres server with one slot: the WAL, streams, confirmations, crashes and a failover. */
#pragma once

#include "scenario.h"
#include "walpost/policy/timeline.h"

/* An event, or else a commit boundary: the end of a transaction, or a keepalive. */
struct stream_message {
    const struct event_spec *event;
    lsn_t boundary_lsn;
};

/* It lasts for the run. */
struct stream;

void postgres_reset(void);

struct server_identity postgres_get_history(void);
lsn_t postgres_get_confirmed_lsn(void);

/* The stream that holds the slot, or nullptr. */
struct stream *postgres_get_active_stream(void);

/* The slot must be free. The stream has every transaction that commits from `start_lsn` on, whole.
 */
struct stream *postgres_start_stream(lsn_t start_lsn);

/* Frees the slot. The client can still read what was sent before. */
void postgres_end_stream(struct stream *stream);

/* Returns false if no message has arrived. */
bool postgres_read_message(struct stream *stream, struct stream_message *message);
int64_t postgres_get_next_message_delay_us(const struct stream *stream);

/* Does nothing if the stream has ended. */
void postgres_confirm_lsn(struct stream *stream, lsn_t lsn);

/* Ends the stream, and moves the slot back to where it was last saved. */
void postgres_crash(void);

/*
 * Restores a disk snapshot: the slot moves back, and the WAL up to `checkpoint_lsn` gets other
 * events than it had. The system identifier and the timeline stay the same.
 */
void postgres_restore_snapshot(lsn_t checkpoint_lsn);

/* As pg_replication_slot_advance() does. */
void postgres_advance_slot(lsn_t lsn);
