/*
 * Decodes pgoutput messages, and passes the outbox's rows and the commit boundaries to a sink in
 * stream order. At most one message is pending: it waits for the sink, for the relation_resolver or
 * for the sync_standby_wait, and the caller reads no further message meanwhile.
 */
#pragma once

#include "walpost/policy/catch_up_plan.h"
#include "walpost/postgres/session.h"
#include "walpost/record/router.h"
#include "walpost/relay/source/query_queue.h"

/* The consumer: the delivery_sink, or `walpost tail`. No callback may free the calling reader. */
struct change_sink {
    /* Returning false leaves the row or boundary pending, to be offered again at the next retry. */
    bool (*on_row)(void *context, const struct row *row, bool is_stored);
    bool (*on_commit_boundary)(void *context, lsn_t lsn);

    /* The reader returns to the event loop. `has_backlog` means that it will soon continue. */
    void (*on_idle)(void *context, bool has_backlog);

    /* Optional: a non-transactional logical message was skipped. */
    void (*on_ignored_message)(void *context);
    void *context;
};

/* Every pointer is borrowed for the lifetime of the reader. */
struct reader_options {
    struct event_base *base;
    const struct config *config;
    const struct session *session;
    struct query_queue *query_queue;
    const struct router *router;
    struct change_sink sink;

    /* The stream has failed. The callback must not free the reader. */
    void (*on_disconnect)(void *context, const struct error *err);
    void *context;
};

struct change_dispatcher;

/* `on_resume` is called when a query that the pending message waited for has completed. */
struct change_dispatcher *change_dispatcher_new(const struct reader_options *options,
                                                void (*on_resume)(void *context), void *context);
void change_dispatcher_free(struct change_dispatcher *dispatcher);

/*
 * After either call, change_dispatcher_dispatch() must succeed before the next one. `message` must
 * stay valid until then.
 */
[[nodiscard]] bool change_dispatcher_decode_message(struct change_dispatcher *dispatcher,
                                                    struct bytes message, struct error *err);
void change_dispatcher_handle_keepalive(struct change_dispatcher *dispatcher, lsn_t wal_end);

/* Returns false if the message stays pending. The first such call also calls `sink.on_idle`. */
[[nodiscard]] bool change_dispatcher_dispatch(struct change_dispatcher *dispatcher);
bool change_dispatcher_has_pending(const struct change_dispatcher *dispatcher);
bool change_dispatcher_is_between_transactions(const struct change_dispatcher *dispatcher);

/* Returns and resets the message statistics. Their `wal_bytes` is 0. */
struct stream_stats change_dispatcher_take_stats(struct change_dispatcher *dispatcher);

/* The highest commit boundary that the sink has accepted. */
lsn_t change_dispatcher_get_boundary_lsn(const struct change_dispatcher *dispatcher);

/* The commit time of the latest transaction, or 0. */
int64_t change_dispatcher_get_commit_time_us(const struct change_dispatcher *dispatcher);

/* As sync_standby_wait_get_not_ready_reason(). */
const char *change_dispatcher_get_not_ready_reason(const struct change_dispatcher *dispatcher);
