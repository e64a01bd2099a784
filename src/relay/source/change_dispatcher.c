#include "walpost/relay/source/change_dispatcher.h"

#include "walpost/record/logical_message.h"
#include "walpost/relay/source/relation_resolver.h"
#include "walpost/relay/source/sync_standby_wait.h"

enum dispatch_result {
    DISPATCH_ACCEPTED,
    DISPATCH_SINK_BUSY,
    DISPATCH_WAITING
};

struct change_dispatcher {
    struct reader_options options;
    void (*on_resume)(void *context);
    void *context;
    struct pgoutput *decoder;
    struct logical_message_parser *message_parser;
    struct relation_resolver *resolver;
    struct sync_standby_wait *standby_wait;

    struct pgoutput_message pending;
    bool has_pending;
    bool awaits_query; /* of `resolver` or `standby_wait` */
    bool is_visible;   /* other sessions are known to see the current transaction */
    struct stream_stats stats;
    lsn_t boundary_lsn;
    int64_t commit_time_us;
    char *invalid_reason;
};

static void on_query_done(void *context)
{
    struct change_dispatcher *dispatcher = context;
    dispatcher->awaits_query = false;
    dispatcher->on_resume(dispatcher->context);
}

/* Returns false if the transaction is not yet visible. */
static bool poll_visibility(struct change_dispatcher *dispatcher)
{
    if (!dispatcher->is_visible) {
        dispatcher->is_visible =
            sync_standby_wait_poll_xid(dispatcher->standby_wait, dispatcher->pending.row.xid);
        dispatcher->awaits_query = !dispatcher->is_visible;
    }
    return dispatcher->is_visible;
}

/* Returns false if a query must complete first. */
static bool resolve_table(struct change_dispatcher *dispatcher)
{
    struct pgoutput_table *table = dispatcher->pending.table;
    enum resolve_result result =
        relation_resolver_resolve_table(dispatcher->resolver, table, dispatcher->is_visible);
    if (result == RESOLVE_NEEDS_VISIBILITY && poll_visibility(dispatcher))
        result = relation_resolver_resolve_table(dispatcher->resolver, table, true);
    dispatcher->awaits_query = result != RESOLVE_DONE;
    return result == RESOLVE_DONE;
}

static enum dispatch_result dispatch_row(struct change_dispatcher *dispatcher, bool is_stored)
{
    const struct inspection *inspection = &dispatcher->options.session->inspection;
    if (inspection->has_synchronous_standbys && !inspection->in_recovery &&
        !poll_visibility(dispatcher))
        return DISPATCH_WAITING;
    dispatcher->pending.row.database = PQdb(dispatcher->options.session->query_conn);
    const struct change_sink *sink = &dispatcher->options.sink;
    return sink->on_row(sink->context, &dispatcher->pending.row, is_stored) ? DISPATCH_ACCEPTED
                                                                            : DISPATCH_SINK_BUSY;
}

static enum dispatch_result dispatch_insert(struct change_dispatcher *dispatcher)
{
    const struct pgoutput_table *table = dispatcher->pending.table;
    if (table->role == TABLE_UNRESOLVED && !resolve_table(dispatcher))
        return DISPATCH_WAITING;
    if (table->role == TABLE_OTHER)
        return DISPATCH_ACCEPTED;
    if (table->role == TABLE_DROPPED) {
        free(dispatcher->invalid_reason);
        dispatcher->invalid_reason =
            string_format("its table \"%s\".\"%s\" is gone, and may have been a partition "
                          "of the outbox",
                          table->relation->schema, table->relation->name);
        dispatcher->pending.row.invalid_reason = dispatcher->invalid_reason;
    }
    return dispatch_row(dispatcher, table->role == TABLE_OUTBOX);
}

static enum dispatch_result dispatch_commit_boundary(struct change_dispatcher *dispatcher)
{
    const struct change_sink *sink = &dispatcher->options.sink;
    if (!sink->on_commit_boundary(sink->context, dispatcher->pending.end_lsn))
        return DISPATCH_SINK_BUSY;
    if (dispatcher->pending.end_lsn > dispatcher->boundary_lsn)
        dispatcher->boundary_lsn = dispatcher->pending.end_lsn;
    return DISPATCH_ACCEPTED;
}

static enum dispatch_result dispatch_pending(struct change_dispatcher *dispatcher)
{
    if (dispatcher->awaits_query)
        return DISPATCH_WAITING;
    switch (dispatcher->pending.kind) {
    case PGOUTPUT_INSERT:
        return dispatch_insert(dispatcher);
    case PGOUTPUT_LOGICAL_MESSAGE:
        return dispatch_row(dispatcher, false);
    case PGOUTPUT_COMMIT:
        return dispatch_commit_boundary(dispatcher);
    default:
        return DISPATCH_ACCEPTED;
    }
}

bool change_dispatcher_dispatch(struct change_dispatcher *dispatcher)
{
    enum dispatch_result result = dispatch_pending(dispatcher);
    bool had_pending = dispatcher->has_pending;
    dispatcher->has_pending = result != DISPATCH_ACCEPTED;
    if (dispatcher->has_pending && !had_pending)
        dispatcher->options.sink.on_idle(dispatcher->options.sink.context,
                                         result == DISPATCH_SINK_BUSY);
    return !dispatcher->has_pending;
}

bool change_dispatcher_has_pending(const struct change_dispatcher *dispatcher)
{
    return dispatcher->has_pending;
}

bool change_dispatcher_is_between_transactions(const struct change_dispatcher *dispatcher)
{
    return !pgoutput_is_in_transaction(dispatcher->decoder);
}

struct stream_stats change_dispatcher_take_stats(struct change_dispatcher *dispatcher)
{
    struct stream_stats stats = dispatcher->stats;
    dispatcher->stats = (struct stream_stats){};
    return stats;
}

bool change_dispatcher_decode_message(struct change_dispatcher *dispatcher, struct bytes message,
                                      struct error *err)
{
    struct pgoutput_message *pending = &dispatcher->pending;
    if (!pgoutput_decode(dispatcher->decoder, message, pending, err))
        return false;
    dispatcher->stats.message_count++;
    dispatcher->stats.output_bytes += message.size;
    if (pending->kind == PGOUTPUT_BEGIN) {
        dispatcher->commit_time_us = pending->row.commit_time_us;
        dispatcher->is_visible = false;
    } else if (pending->kind == PGOUTPUT_LOGICAL_MESSAGE ||
               pending->kind == PGOUTPUT_NON_TRANSACTIONAL_MESSAGE) {
        const struct change_sink *sink = &dispatcher->options.sink;
        if (!dispatcher->message_parser ||
            strcmp(pending->prefix, dispatcher->options.config->postgres.message_prefix) != 0)
            pending->kind = PGOUTPUT_NONE;
        else if (pending->kind == PGOUTPUT_LOGICAL_MESSAGE)
            logical_message_parse(dispatcher->message_parser, pending->content, &pending->row);
        else if (sink->on_ignored_message)
            sink->on_ignored_message(sink->context);
    }
    return true;
}

void change_dispatcher_handle_keepalive(struct change_dispatcher *dispatcher, lsn_t wal_end)
{
    /* Between transactions, `wal_end` is a commit boundary. */
    dispatcher->pending.kind =
        change_dispatcher_is_between_transactions(dispatcher) ? PGOUTPUT_COMMIT : PGOUTPUT_NONE;
    dispatcher->pending.end_lsn = wal_end;
}

lsn_t change_dispatcher_get_boundary_lsn(const struct change_dispatcher *dispatcher)
{
    return dispatcher->boundary_lsn;
}

int64_t change_dispatcher_get_commit_time_us(const struct change_dispatcher *dispatcher)
{
    return dispatcher->commit_time_us;
}

const char *change_dispatcher_get_not_ready_reason(const struct change_dispatcher *dispatcher)
{
    return sync_standby_wait_get_not_ready_reason(dispatcher->standby_wait);
}

struct change_dispatcher *change_dispatcher_new(const struct reader_options *options,
                                                void (*on_resume)(void *context), void *context)
{
    struct change_dispatcher *dispatcher = memory_new(1, sizeof(*dispatcher));
    dispatcher->options = *options;
    dispatcher->on_resume = on_resume;
    dispatcher->context = context;
    dispatcher->decoder = pgoutput_new();
    pgoutput_set_charset(dispatcher->decoder, options->session->charset);
    if (options->config->postgres.message_prefix)
        dispatcher->message_parser = logical_message_parser_new(
            &options->config->record, options->config->postgres.message_prefix);
    dispatcher->resolver = relation_resolver_new(&options->session->inspection, options->router,
                                                 options->query_queue, on_query_done, dispatcher);
    dispatcher->standby_wait =
        sync_standby_wait_new(options->base, options->query_queue, on_query_done, dispatcher);
    return dispatcher;
}

void change_dispatcher_free(struct change_dispatcher *dispatcher)
{
    if (!dispatcher)
        return;
    if (dispatcher->message_parser)
        logical_message_parser_free(dispatcher->message_parser);
    relation_resolver_free(dispatcher->resolver);
    sync_standby_wait_free(dispatcher->standby_wait);
    pgoutput_free(dispatcher->decoder);
    free(dispatcher->invalid_reason);
    free(dispatcher);
}
