#include "walpost/jobs/batch_sender.h"

#include "walpost/relay/delivery/delivery.h"
#include "walpost/relay/delivery/system_environment.h"
#include "walpost/system/clock.h"
#include "walpost/system/event_loop.h"

static constexpr int64_t STALL_TIMEOUT_US = 30 * SECOND_US;
static constexpr int ROWS_PER_ITERATION = 1024; /* then the event loop runs */

/* These rows have no LSN, so they are numbered as if one transaction held them all. */
static constexpr int SYNTHETIC_LSN = 1;

struct batch_sender {
    struct event_base *base;
    struct delivery *delivery;
    const struct row_source *source;
    struct row row;
    bool has_pending_row;
    bool is_source_exhausted;
    uint64_t accepted_count;
    uint64_t acknowledged_count;
    int64_t stalled_since_us;
};

static void on_changed(void *)
{
    /* run_until_done() checks the delivery after every iteration of the event loop. */
}

static void on_bad_event(void *context, struct position position, const struct error *err)
{
    const struct row_source *source = ((const struct batch_sender *)context)->source;
    source->on_bad_event(source->context, position.ordinal - 1, err);
}

static void attach_source(struct batch_sender *sender)
{
    const struct source_attachment attachment = {.relay_id = sender->source->relay_id,
                                                 .limit = position_from_boundary(UINT64_MAX),
                                                 .confirmed_lsn = SYNTHETIC_LSN};
    delivery_attach_source(sender->delivery, &attachment);
    sender->accepted_count = delivery_get_watermarks(sender->delivery)->received.ordinal;
    sender->has_pending_row = sender->is_source_exhausted = false;
}

/* Offers up to ROWS_PER_ITERATION rows, and stops at one that the delivery does not accept. */
static bool submit_rows(struct batch_sender *sender, struct error *err)
{
    for (int i = 0; i < ROWS_PER_ITERATION && !sender->is_source_exhausted; i++) {
        if (!sender->has_pending_row) {
            sender->row = (struct row){};
            if (!sender->source->read_row(sender->source->context, &sender->row, err))
                return false;
            sender->is_source_exhausted = sender->row.relation == nullptr;
            if (sender->is_source_exhausted)
                break;
        }
        const struct position position = {.lsn = SYNTHETIC_LSN,
                                          .ordinal = sender->accepted_count + 1};
        sender->has_pending_row =
            !delivery_offer_row(sender->delivery, &sender->row, position, true);
        if (sender->has_pending_row)
            break;
        sender->accepted_count++;
    }
    delivery_handle_source_idle(sender->delivery, !sender->is_source_exhausted);
    return true;
}

static bool track_progress(struct batch_sender *sender, struct error *err)
{
    const struct watermarks *watermarks = delivery_get_watermarks(sender->delivery);
    int64_t now_us = clock_get_monotonic_us();
    if (watermarks->acknowledged.ordinal > sender->acknowledged_count) {
        sender->acknowledged_count = watermarks->acknowledged.ordinal;
        sender->stalled_since_us = 0;
        if (sender->source->on_progress)
            sender->source->on_progress(sender->source->context, sender->acknowledged_count);
    }
    const char *not_ready_reason = delivery_get_not_ready_reason(sender->delivery);
    if (sender->stalled_since_us == 0 || !not_ready_reason)
        sender->stalled_since_us = now_us;
    if (now_us - sender->stalled_since_us < STALL_TIMEOUT_US)
        return true;
    error_write(err, ERROR_UNAVAILABLE, "delivery timed out after %" PRIu64 " events: %s",
                sender->acknowledged_count, not_ready_reason);
    return error_set_hint(err, "Fix the cause, and run the command again.");
}

static bool run_until_done(struct batch_sender *sender, struct error *err)
{
    attach_source(sender);
    for (;;) {
        if (delivery_is_detached(sender->delivery)) {
            attach_source(sender);
            if (!sender->source->rewind(sender->source->context, sender->accepted_count, err))
                return false;
        }
        if (!submit_rows(sender, err) || !track_progress(sender, err))
            return false;
        const struct error *stop_error = delivery_get_stop_error(sender->delivery);
        bool is_drained = delivery_is_drained(sender->delivery);
        if (stop_error && (is_drained || stop_error->kind != ERROR_BAD_EVENT)) {
            *err = *stop_error;
            return false;
        }
        if (sender->is_source_exhausted && is_drained)
            return true;
        bool is_waiting = sender->has_pending_row || sender->is_source_exhausted;
        event_base_loop(sender->base, is_waiting ? EVLOOP_ONCE : EVLOOP_ONCE | EVLOOP_NONBLOCK);
    }
}

static bool is_delivery_busy(void *delivery)
{
    return delivery_is_busy(delivery);
}

bool batch_sender_send_rows(const struct config *config, const struct row_source *source,
                            struct error *err)
{
    struct batch_sender sender = {.base = event_loop_new(), .source = source};
    const struct delivery_options options = {.on_change = on_changed,
                                             .on_bad_event =
                                                 source->on_bad_event ? on_bad_event : nullptr,
                                             .context = &sender};
    sender.delivery = delivery_new(system_environment_create(sender.base), config, &options);
    bool succeeded = run_until_done(&sender, err);
    delivery_close(sender.delivery);
    event_loop_run_until_idle(sender.base, is_delivery_busy, sender.delivery, INT64_MAX);
    delivery_free(sender.delivery);
    event_base_free(sender.base);
    return succeeded;
}
