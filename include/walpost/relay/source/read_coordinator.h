/*
 * Decides which reader supplies a session's rows: the stream_reader, or a catch_up when the lag is
 * large. No row passes through this module.
 *
 * During a catch-up the stream stays open and unread, as under backpressure. It still holds the
 * slot, times out if the process is suspended, and carries the confirmations. But a blocked
 * walsender releases no WAL, so the stream is restarted periodically, and when the catch-up ends.
 */
#pragma once

#include "walpost/policy/ack_tracker.h"
#include "walpost/relay/source/change_dispatcher.h"
#include "walpost/system/worker.h"

struct read_coordinator;

/*
 * `session` must outlive the jobs of `worker`. `request_step` receives `options->context`, and must
 * schedule a call of read_coordinator_step().
 */
struct read_coordinator *
read_coordinator_new(const struct reader_options *options, struct session *session,
                     struct reconnect_state *reconnect_state, struct worker *worker,
                     const struct watermarks *watermarks, void (*request_step)(void *context));

/* Also closes the session's stream connection. */
void read_coordinator_free(struct read_coordinator *coordinator);

/* Performs any due change of reader, and offers the pending message again. */
void read_coordinator_step(struct read_coordinator *coordinator);

/*
 * Returns false if the session's walsender no longer holds the slot. `is_flowing` means that events
 * have arrived since the previous status, and that Kafka keeps up with them.
 */
bool read_coordinator_handle_slot_status(struct read_coordinator *coordinator,
                                         const struct slot_status *slot_status, bool is_flowing);

/* As in stream_reader.h. */
void read_coordinator_confirm_lsn(struct read_coordinator *coordinator, lsn_t lsn);
bool read_coordinator_was_suspended(const struct read_coordinator *coordinator);
const char *read_coordinator_get_not_ready_reason(const struct read_coordinator *coordinator);
