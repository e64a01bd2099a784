/*
 * The change_sink of `walpost run`. It offers each row to the delivery, unless the row is at or
 * beyond the stop LSN, or must wait for a check by the slot_monitor:
 *
 * - On a standby server, the row's commit must be verified to be on the session's timeline.
 * - A row that lacks a required column is a bad event only if its table is valid now. Otherwise
 *   every later row would be one too, so the relay stops before it.
 */
#pragma once

#include "walpost/relay/delivery/delivery.h"
#include "walpost/relay/source/change_dispatcher.h"
#include "walpost/relay/source/slot_monitor.h"

struct delivery_sink;

/* `request_step` is called whenever a reader returns to the event loop. */
struct delivery_sink *delivery_sink_new(const struct config *config, struct delivery *delivery,
                                        void (*request_step)(void *context), void *context);
void delivery_sink_free(struct delivery_sink *sink);

/* Starts a stream. `session` and `slot_monitor` must outlive the readers that use the result. */
struct change_sink delivery_sink_attach_session(struct delivery_sink *sink,
                                                const struct session *session,
                                                struct slot_monitor *slot_monitor);

/* No new transaction that committed at or after `stop_lsn` is delivered. */
void delivery_sink_lower_stop_lsn(struct delivery_sink *sink, lsn_t stop_lsn);

/* Whether delivery_sink_lower_stop_lsn() has been called. */
bool delivery_sink_has_stop_lsn(const struct delivery_sink *sink);

/* Whether the delivery has every row before the stop LSN, or before that of a deferred error. */
bool delivery_sink_has_reached_stop_lsn(const struct delivery_sink *sink);

/* Whether a deferred error has split a Kafka transaction, so that a drain could never complete. */
bool delivery_sink_has_split_transaction(const struct delivery_sink *sink);

uint64_t delivery_sink_get_ignored_message_count(const struct delivery_sink *sink);
