#include "walpost/relay/source/delivery_sink.h"

#include "walpost/observability/log.h"

#include <sys/param.h>

static constexpr lsn_t NO_STOP_LSN = UINT64_MAX;

struct delivery_sink {
    const struct config *config;
    struct delivery *delivery;
    const struct watermarks *watermarks;
    void (*request_step)(void *context);
    void *context;
    lsn_t requested_stop_lsn;
    uint64_t ignored_message_count;
    bool has_split_transaction;

    /* These describe the current stream. */
    const struct session *session;
    struct slot_monitor *slot_monitor;
    lsn_t deferred_stop_lsn;  /* NO_STOP_LSN unless the session has a deferred error */
    bool awaits_slot_status;  /* the pending row waits for the slot_monitor */
    bool has_row_beyond_stop; /* the pending row is at or beyond the stop LSN */
};

static lsn_t get_stop_lsn(const struct delivery_sink *sink)
{
    return MIN(sink->requested_stop_lsn, sink->deferred_stop_lsn);
}

/* The router binds a relation when it routes its first row, so most rows take only that test. */
static bool lacks_columns(const struct delivery_sink *sink, const struct row *row)
{
    if (row->relation->binding)
        return false;
    const struct outbox_table *table =
        inspection_find_table_by_name(&sink->session->inspection, row->relation);
    struct error err;
    return table && !outbox_table_validate_columns(table, delivery_get_router(sink->delivery),
                                                   row->relation, &err);
}

static void stop_before_row(struct delivery_sink *sink, const struct row *row)
{
    const struct position received = sink->watermarks->received;
    sink->deferred_stop_lsn = MIN(sink->deferred_stop_lsn, row->position.lsn);
    /* The Kafka transaction that holds the earlier rows of this commit could never complete. */
    if (sink->config->delivery.exactly_once && received.lsn == row->position.lsn &&
        received.ordinal > 0)
        sink->has_split_transaction = true;
}

static bool on_commit_boundary(void *context, lsn_t lsn)
{
    const struct delivery_sink *sink = context;
    lsn_t received_lsn = sink->watermarks->received.lsn;
    /* At the stop LSN the watermark must not advance, or the confirmed LSN would never reach it. */
    return delivery_offer_boundary(
        sink->delivery, received_lsn >= get_stop_lsn(sink) ? MIN(lsn, received_lsn) : lsn);
}

static bool on_row(void *context, const struct row *row, bool is_stored)
{
    struct delivery_sink *sink = context;
    lsn_t lsn = row->position.lsn;
    bool is_new = !watermarks_has_received(sink->watermarks, row->position);
    sink->awaits_slot_status = !slot_monitor_is_on_timeline(sink->slot_monitor, lsn);
    if (is_stored && is_new && lacks_columns(sink, row)) {
        if (sink->deferred_stop_lsn == NO_STOP_LSN)
            sink->awaits_slot_status |= !slot_monitor_has_validated(sink->slot_monitor, lsn);
        else
            stop_before_row(sink, row);
        if (sink->has_split_transaction)
            return false;
    }
    if (sink->awaits_slot_status) {
        slot_monitor_request_poll(sink->slot_monitor, SLOT_MONITOR_MIN_INTERVAL_US);
        return false;
    }
    if (!is_new || lsn < get_stop_lsn(sink))
        return delivery_offer_row(sink->delivery, row, row->position, is_stored);
    if (on_commit_boundary(sink, lsn))
        sink->has_row_beyond_stop = true;
    return false;
}

static void on_idle(void *context, bool has_backlog)
{
    const struct delivery_sink *sink = context;
    delivery_handle_source_idle(sink->delivery, has_backlog && !sink->awaits_slot_status);
    sink->request_step(sink->context);
}

static void on_ignored_message(void *context)
{
    struct delivery_sink *sink = context;
    if (sink->ignored_message_count++ == 0)
        log_warning("skipping a non-transactional logical message: only those emitted with "
                    "pg_logical_emit_message(true, ...) are events");
}

struct change_sink delivery_sink_attach_session(struct delivery_sink *sink,
                                                const struct session *session,
                                                struct slot_monitor *slot_monitor)
{
    sink->session = session;
    sink->slot_monitor = slot_monitor;
    sink->deferred_stop_lsn = diagnostics_find_error(&session->inspection.deferred_diagnostics)
                                  ? session->stop_lsn
                                  : NO_STOP_LSN;
    sink->awaits_slot_status = sink->has_row_beyond_stop = false;
    return (struct change_sink){.on_row = on_row,
                                .on_commit_boundary = on_commit_boundary,
                                .on_idle = on_idle,
                                .on_ignored_message = on_ignored_message,
                                .context = sink};
}

void delivery_sink_lower_stop_lsn(struct delivery_sink *sink, lsn_t stop_lsn)
{
    sink->requested_stop_lsn = MIN(sink->requested_stop_lsn, stop_lsn);
}

bool delivery_sink_has_stop_lsn(const struct delivery_sink *sink)
{
    return sink->requested_stop_lsn != NO_STOP_LSN;
}

bool delivery_sink_has_reached_stop_lsn(const struct delivery_sink *sink)
{
    return sink->has_row_beyond_stop || sink->watermarks->received.lsn >= get_stop_lsn(sink);
}

bool delivery_sink_has_split_transaction(const struct delivery_sink *sink)
{
    return sink->has_split_transaction;
}

uint64_t delivery_sink_get_ignored_message_count(const struct delivery_sink *sink)
{
    return sink->ignored_message_count;
}

struct delivery_sink *delivery_sink_new(const struct config *config, struct delivery *delivery,
                                        void (*request_step)(void *context), void *context)
{
    struct delivery_sink *sink = memory_new(1, sizeof(*sink));
    *sink = (struct delivery_sink){
        .config = config,
        .delivery = delivery,
        .watermarks = delivery_get_watermarks(delivery),
        .request_step = request_step,
        .context = context,
        .requested_stop_lsn = NO_STOP_LSN,
        .deferred_stop_lsn = NO_STOP_LSN,
    };
    return sink;
}

void delivery_sink_free(struct delivery_sink *sink)
{
    free(sink);
}
