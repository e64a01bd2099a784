/*
 * Reads one replication connection on the event loop, and passes its messages to a
 * change_dispatcher. Reading stops while a message is pending. Status updates have their own timer,
 * so the slot stays active under backpressure.
 */
#pragma once

#include "walpost/relay/source/change_dispatcher.h"

struct stream_reader;

/* Reading starts at the next iteration of the event loop. */
struct stream_reader *stream_reader_new(const struct reader_options *options);
void stream_reader_free(struct stream_reader *reader);

/* Offers the pending message again, if there is one, and continues reading. */
void stream_reader_retry_pending(struct stream_reader *reader);

/* A paused reader still holds the slot and sends status updates. */
void stream_reader_pause(struct stream_reader *reader);
void stream_reader_pause_after_commit(struct stream_reader *reader);
void stream_reader_resume(struct stream_reader *reader);

/* Advances the slot's confirmed_flush_lsn. */
void stream_reader_confirm_lsn(struct stream_reader *reader, lsn_t lsn);

/* Whether the last status update is older than wal_sender_timeout. */
bool stream_reader_was_suspended(const struct stream_reader *reader);

/* Call it before dispatching: after a suspension, another relay may have sent the buffered rows. */
void stream_reader_disconnect_if_suspended(struct stream_reader *reader);

/* False once `on_disconnect` has been called. */
bool stream_reader_is_connected(const struct stream_reader *reader);

/* As in change_dispatcher.h. */
struct stream_stats stream_reader_take_stats(struct stream_reader *reader);
const char *stream_reader_get_not_ready_reason(const struct stream_reader *reader);
