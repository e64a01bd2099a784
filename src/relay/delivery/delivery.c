/*
 * Each handler records one event in the policy modules. delivery_step() then runs them in a fixed
 * order, so progress does not depend on which event occurred.
 */
#include "walpost/relay/delivery/delivery.h"

#include "walpost/kafka/checkpoint.h"
#include "walpost/policy/admission.h"
#include "walpost/policy/batch_scheduler.h"
#include "walpost/policy/checkpoint_verifier.h"
#include "walpost/policy/send_window.h"
#include "walpost/policy/stall_detector.h"
#include "walpost/policy/transaction_state.h"
#include "walpost/record/dead_letter.h"
#include "walpost/relay/delivery/async_producer.h"

#include <assert.h>
#include <sys/param.h>

static constexpr size_t MAX_LOGGED_ID_BYTES = 200;

enum source_state {
    SOURCE_DETACHED,
    SOURCE_ATTACHED,
    SOURCE_STANDBY,
};

enum source_trigger {
    SOURCE_TRIGGER_ATTACH,
    SOURCE_TRIGGER_DETACH,
    SOURCE_TRIGGER_ENTER_STANDBY,
    SOURCE_TRIGGER_LEAVE_STANDBY,
};

/* How far any producer has come. Until it is far enough, a setup error stops the relay. */
enum startup_stage {
    STARTUP_NOT_CONNECTED,
    STARTUP_CONNECTED,
    STARTUP_FENCED,
};

struct source_info {
    enum source_state state;
    char *relay_id;
    struct server_identity identity;
    uint64_t generation;
    lsn_t confirmed_lsn;
    struct position position; /* below the received watermark while the source resends */
};

struct delivery {
    struct delivery_environment environment;
    const struct config *config;
    struct delivery_options options;

    struct router *router;
    struct admission *admission;
    struct ack_tracker *tracker;
    const struct watermarks *watermarks;
    struct partition_queues *queues;
    struct batch_scheduler *scheduler;
    struct recovery *recovery;
    struct stall_detector *stall_detector;
    struct checkpoint_verifier *verifier;
    struct transaction_state *transaction; /* inactive unless in exactly-once mode */
    struct send_window send_window;        /* used only in exactly-once mode */
    struct async_producer *producer;
    struct cleanup_queue *cleanup; /* nullptr with --after-publish keep */

    struct timer *tick_timer;
    struct timer *flush_timer;
    struct timer *transaction_timer;
    int64_t transaction_deadline_us; /* 0 while that timer is not running */

    struct source_info source;
    enum startup_stage startup_stage;
    size_t max_dead_letter_bytes;
    const struct topic *dead_letter_topic; /* nullptr until the first dead letter */
    bool is_dry_run;      /* the open Kafka transaction lacks events: see policy/recovery.h */
    lsn_t last_event_lsn; /* the commit LSN of the newest event sent */
    lsn_t committed_last_event_lsn; /* the same, in the newest committed checkpoint */

    /* When Kafka's latest acknowledgement or commit was read; 0 once a step has processed it. */
    int64_t progress_us;
    int64_t progress_wall_us;

    struct error stop_error;
    struct transaction_prefix stop_prefix; /* of the bad event, without Kafka transactions */
    struct error last_failure;
    struct error stall_error;
    struct relay_counters counters;
};

#define LOG(delivery, level, ...) (delivery)->environment.log.write(LOG_LEVEL_##level, __VA_ARGS__)

static int64_t read_clock_us(const struct delivery *delivery)
{
    return delivery->environment.clock.get_monotonic_us();
}

static void notify_owner(const struct delivery *delivery)
{
    delivery->options.on_change(delivery->options.context);
}

static void change_source_state(struct delivery *delivery, enum source_trigger trigger)
{
    enum source_state *state = &delivery->source.state;
    switch (trigger) {
    case SOURCE_TRIGGER_ATTACH:
        *state = SOURCE_ATTACHED;
        break;
    case SOURCE_TRIGGER_DETACH:
        *state = *state == SOURCE_STANDBY ? SOURCE_STANDBY : SOURCE_DETACHED;
        break;
    case SOURCE_TRIGGER_ENTER_STANDBY:
        *state = SOURCE_STANDBY;
        break;
    case SOURCE_TRIGGER_LEAVE_STANDBY:
        *state = SOURCE_DETACHED;
        break;
    }
}

/* A standby relay must not fence the active one, so its producer has no transactional id. */
static bool needs_transactional_producer(const struct delivery *delivery)
{
    return delivery->options.exactly_once && delivery->source.state != SOURCE_STANDBY;
}

static void open_producer(struct delivery *delivery)
{
    unsigned failure_count = recovery_get_failure_count(delivery->recovery);
    async_producer_open(delivery->producer,
                        needs_transactional_producer(delivery) ? delivery->source.relay_id
                                                               : nullptr,
                        delivery->environment.clock.get_backoff_us(failure_count));
}

/* The buffer */

static size_t get_cleanup_bytes(const struct delivery *delivery)
{
    return delivery->cleanup ? delivery->environment.cleanup.get_memory_bytes(delivery->cleanup)
                             : 0;
}

static size_t get_bookkeeping_bytes(const struct delivery *delivery)
{
    return ack_tracker_get_memory_bytes(delivery->tracker) + get_cleanup_bytes(delivery);
}

static size_t get_buffer_bytes(const struct delivery *delivery)
{
    return partition_queues_get_memory_bytes(delivery->queues) + get_bookkeeping_bytes(delivery);
}

static void send_due_batches(struct delivery *delivery, int64_t now_us)
{
    if (partition_queues_has_open_batch(delivery->queues) &&
        batch_scheduler_send_due_batches(delivery->scheduler, get_bookkeeping_bytes(delivery),
                                         now_us))
        delivery->environment.timer.start(delivery->flush_timer, BATCH_FLUSH_INTERVAL_US);
}

/* Every record enters here. */
static void add_record(struct delivery *delivery, const struct record *record,
                       struct tracked_record tracked, bool completes_event, int64_t now_us)
{
    if (ack_tracker_is_empty(delivery->tracker))
        stall_detector_restart_timeout(delivery->stall_detector, now_us);
    tracked.size_bytes = record_get_size(record);
    tracked.header_count = (uint32_t)record->header_count;
    send_window_add_record(&delivery->send_window, tracked.size_bytes);
    uint64_t sequence_number = ack_tracker_add_record(delivery->tracker, &tracked, completes_event);
    partition_queues_add_record(delivery->queues, tracked.topic, record, sequence_number, now_us);
    send_due_batches(delivery, now_us);
}

/* Watermarks and recovery */

static void advance_watermarks(struct delivery *delivery)
{
    const struct watermarks *watermarks = delivery->watermarks;
    if (!delivery->options.exactly_once)
        ack_tracker_advance_committed(delivery->tracker, watermarks->acknowledged);
    bool is_slot_held = checkpoint_verifier_get_state(delivery->verifier) == VERIFIER_HOLDING_SLOT;
    struct position confirmable = is_slot_held ? watermarks->confirmable : watermarks->committed;
    if (delivery->cleanup) {
        const struct cleanup_operations *cleanup = &delivery->environment.cleanup;
        /* A checkpoint may cover rows that a crash left in the table. The source resends those. */
        confirmable = position_min(confirmable, delivery->source.position);
        cleanup->allow_up_to(delivery->cleanup, confirmable);
        confirmable = position_min(confirmable, cleanup->get_completed_position(delivery->cleanup));
    }
    ack_tracker_advance_confirmable(delivery->tracker, confirmable);
}

/* Kafka already has everything up to `position`. No record may be unacknowledged. */
static void skip_to(struct delivery *delivery, struct position position)
{
    ack_tracker_add_boundary(delivery->tracker, position);
    ack_tracker_advance_committed(delivery->tracker, position);
    recovery_record_progress(delivery->recovery, position, position);
}

/* The source will resend everything after `position`. */
static void rewind_source(struct delivery *delivery, struct position position)
{
    delivery->source.position = position_min(delivery->source.position, position);
    if (delivery->cleanup)
        delivery->environment.cleanup.rewind_to(delivery->cleanup, position);
}

/* Undoes skip_to() for a checkpoint that has not been verified. */
static void discard_unverified_checkpoint(struct delivery *delivery)
{
    ack_tracker_clamp_watermarks(delivery->tracker, delivery->watermarks->confirmable);
}

/* For events that need no inputs and have no action. */
static void notify_transaction(struct delivery *delivery, struct transaction_event event)
{
    transaction_state_handle_event(delivery->transaction, &event);
}

static void close_producer(struct delivery *delivery)
{
    async_producer_close(delivery->producer);
    notify_transaction(delivery,
                       (struct transaction_event){.type = TRANSACTION_EVENT_PRODUCER_CLOSED});
}

/* The one recovery: replaces the producer, and discards everything that is not committed. */
static void reset_to_committed(struct delivery *delivery)
{
    if (delivery->options.exactly_once || !ack_tracker_is_empty(delivery->tracker))
        change_source_state(delivery, SOURCE_TRIGGER_DETACH);
    close_producer(delivery);
    partition_queues_reset(delivery->queues);
    admission_reset(delivery->admission);
    delivery->is_dry_run = false;
    stall_detector_clear_stall(delivery->stall_detector);

    advance_watermarks(delivery);
    ack_tracker_reset_to_committed(delivery->tracker);
    if (checkpoint_verifier_cancel(delivery->verifier))
        discard_unverified_checkpoint(delivery);
    rewind_source(delivery, delivery->watermarks->committed);
    if (delivery->options.exactly_once)
        delivery->last_event_lsn = delivery->committed_last_event_lsn;
    if (delivery->stop_error.kind == ERROR_BAD_EVENT)
        delivery->stop_error.kind = ERROR_NONE; /* the source will resend that event */

    /* A transactional producer is opened only when a source is attached, and so owns the slot. */
    if (!needs_transactional_producer(delivery))
        open_producer(delivery);
    notify_owner(delivery);
}

/* Earlier events are still delivered, in the steps that follow. */
static void stop_at_bad_event(struct delivery *delivery, const struct error *err, int64_t now_us)
{
    delivery->stop_error = *err;
    batch_scheduler_set_mode(delivery->scheduler, BATCH_MODE_DRAINING, now_us);
    notify_owner(delivery);
}

/* Kafka transactions */

static struct topic *resolve_checkpoint_topic(struct delivery *delivery)
{
    return partition_queues_resolve_topic(
        delivery->queues, bytes_from_string(delivery->config->delivery.checkpoint_topic));
}

static void send_checkpoint(struct delivery *delivery, bool is_tombstone, int64_t now_us)
{
    const struct resume_point checkpoint = delivery_get_resume_point(delivery);
    AUTO(buffer) struct buffer value = {};
    if (!is_tombstone)
        checkpoint_encode(delivery->config, &checkpoint, &value);
    const struct record record = {.key = bytes_from_string(delivery->source.relay_id),
                                  .value = {.data = value.data, .size = value.size}};
    const struct tracked_record tracked = {.position = checkpoint.position,
                                           .topic = resolve_checkpoint_topic(delivery)};
    add_record(delivery, &record, tracked, false, now_us);
    batch_scheduler_expire_batches(delivery->scheduler, now_us);
    send_due_batches(delivery, now_us);
}

static void split_postgres_transaction(struct delivery *delivery, const char *reason,
                                       int64_t now_us)
{
    LOG(delivery, WARNING,
        "the Postgres transaction at " LSN_FORMAT " is split over Kafka transactions: %s",
        LSN_ARGS(delivery->watermarks->received.lsn), reason);
    send_checkpoint(delivery, false, now_us);
}

static void perform_transaction_action(struct delivery *delivery, struct transaction_action action,
                                       int64_t now_us)
{
    if (delivery->is_dry_run && (action.type == TRANSACTION_ACTION_SPLIT_FOR_TIMEOUT ||
                                 action.type == TRANSACTION_ACTION_SPLIT_FOR_MEMORY))
        action.type = TRANSACTION_ACTION_ABORT;
    switch (action.type) {
    case TRANSACTION_ACTION_NONE:
    case TRANSACTION_ACTION_ADMIT_ROW:
        break;
    case TRANSACTION_ACTION_STEP_AT:
        if (action.deadline_us != delivery->transaction_deadline_us)
            delivery->environment.timer.start(delivery->transaction_timer,
                                              action.deadline_us - now_us);
        delivery->transaction_deadline_us = action.deadline_us;
        break;
    case TRANSACTION_ACTION_SEND_CHECKPOINT:
    case TRANSACTION_ACTION_SEND_TOMBSTONE:
        send_checkpoint(delivery, action.type == TRANSACTION_ACTION_SEND_TOMBSTONE, now_us);
        break;
    case TRANSACTION_ACTION_SPLIT_FOR_TIMEOUT:
        split_postgres_transaction(
            delivery, "sending it takes more than half of transaction.timeout.ms", now_us);
        break;
    case TRANSACTION_ACTION_SPLIT_FOR_MEMORY:
        split_postgres_transaction(delivery, "its rows for --after-publish exceed --max-buffer",
                                   now_us);
        break;
    case TRANSACTION_ACTION_COMMIT:
        assert(!delivery->is_dry_run);
        async_producer_commit_transaction(delivery->producer);
        notify_owner(delivery);
        break;
    case TRANSACTION_ACTION_ABORT:
        recovery_end_dry_run(delivery->recovery);
        reset_to_committed(delivery);
        break;
    case TRANSACTION_ACTION_STOP:
        stop_at_bad_event(delivery, action.error, now_us);
        break;
    }
}

/* Adds the inputs to `event`, passes it to the state machine, and performs the action. */
static enum transaction_action_type step_transaction(struct delivery *delivery,
                                                     struct transaction_event event)
{
    enum batch_mode mode = batch_scheduler_get_mode(delivery->scheduler);
    const struct transaction_inputs inputs = {
        .watermarks = delivery->watermarks,
        .last_event_lsn = delivery->last_event_lsn,
        .has_unacknowledged_records = !ack_tracker_is_empty(delivery->tracker),
        .has_backlog = mode == BATCH_MODE_BACKLOG,
        .is_draining = mode == BATCH_MODE_DRAINING,
        .max_batch_delay_us = batch_scheduler_get_max_delay_us(delivery->scheduler),
        .buffer_limit_bytes = batch_scheduler_get_buffer_limit_bytes(delivery->scheduler),
    };
    event.inputs = &inputs;
    struct transaction_action action =
        transaction_state_handle_event(delivery->transaction, &event);
    perform_transaction_action(delivery, action, event.now_us);
    return action.type;
}

/* The step */

/* Does everything that the current state allows. It never closes the producer. */
static void delivery_step(struct delivery *delivery, int64_t now_us)
{
    admission_end_isolation_if_acknowledged(delivery->admission);
    send_due_batches(delivery, now_us);
    advance_watermarks(delivery);
    if (delivery->progress_us != 0)
        recovery_record_progress(delivery->recovery, delivery->watermarks->acknowledged,
                                 delivery->watermarks->committed);
    delivery->progress_us = 0;
    if (delivery->options.exactly_once)
        step_transaction(
            delivery, (struct transaction_event){.type = TRANSACTION_EVENT_STEP, .now_us = now_us});
}

static void step_and_notify_owner(void *context)
{
    struct delivery *delivery = context;
    delivery_step(delivery,
                  delivery->progress_us ? delivery->progress_us : read_clock_us(delivery));
    notify_owner(delivery);
}

/* Events from the source */

struct dead_letter_context {
    struct delivery *delivery;
    struct tracked_record tracked;
    int64_t now_us;
};

static void send_dead_letter_chunk(void *argument, const struct record *record, bool is_last)
{
    struct dead_letter_context *context = argument;
    context->tracked.topic =
        partition_queues_resolve_topic(context->delivery->queues, record->topic);
    context->delivery->dead_letter_topic = context->tracked.topic;
    add_record(context->delivery, record, context->tracked, is_last, context->now_us);
}

static char *format_event_name(const struct row *row, struct bytes id)
{
    struct buffer name = {};
    if (id.data)
        buffer_printf(&name, "event \"%.*s\"", (int)MIN(id.size, MAX_LOGGED_ID_BYTES), id.data);
    else
        buffer_append_string(&name, "an event with no id");
    if (row->position.lsn != 0)
        buffer_printf(&name, " at " POSITION_FORMAT, POSITION_ARGS(row->position));
    return buffer_take_string(&name);
}

static void stop_after_prefix(struct delivery *delivery, const struct row *bad_row,
                              const struct error *err, int64_t now_us)
{
    if (watermarks_is_inside_transaction(delivery->watermarks))
        delivery->stop_prefix =
            (struct transaction_prefix){.end_position = delivery->watermarks->received,
                                        .commit_time_us = bad_row->commit_time_us};
    stop_at_bad_event(delivery, err, now_us);
}

/* Returns whether the row was accepted, as a dead letter or for `on_bad_event`. */
static bool handle_bad_event(struct delivery *delivery, const struct row *row,
                             struct position position, bool fits_dead_letter, struct error *err,
                             int64_t now_us)
{
    const char *topic_name = delivery->config->delivery.dead_letter_topic;
    struct bytes id = router_get_event_id(delivery->router, row);
    AUTO(string) char *event_name = format_event_name(row, id);
    if (!topic_name || !fits_dead_letter) {
        error_write_prefix(err, "cannot send %s", event_name);
        if (delivery->options.on_bad_event) {
            delivery->options.on_bad_event(delivery->options.context, position, err);
            ack_tracker_add_boundary(delivery->tracker, position);
            return true;
        }
        if (fits_dead_letter)
            error_write_hint(err,
                             "%s%sNothing is lost. Fix the cause, or pass --dead-letter-topic to "
                             "dead-letter such events, and restart walpost.",
                             err->hint, err->hint[0] ? " " : "");
        if (delivery->options.exactly_once)
            step_transaction(delivery,
                             (struct transaction_event){.type = TRANSACTION_EVENT_ROW_REJECTED,
                                                        .now_us = now_us,
                                                        .commit_lsn = position.lsn,
                                                        .error = err});
        else
            stop_after_prefix(delivery, row, err, now_us);
        return false;
    }
    LOG(delivery, WARNING, "%s goes to dead-letter topic \"%s\": %s", event_name, topic_name,
        err->message);
    const struct dead_letter dead_letter = {
        .row = row, .event_id = id, .reason = err->message, .relay_id = delivery->source.relay_id};
    struct dead_letter_context context = {
        .delivery = delivery,
        .tracked = {.position = position, .commit_time_us = row->commit_time_us},
        .now_us = now_us};
    dead_letter_encode(&dead_letter, topic_name, delivery->max_dead_letter_bytes,
                       send_dead_letter_chunk, &context);
    delivery->counters.dead_letters++;
    return true;
}

static void send_event(struct delivery *delivery, const struct admission_result *admitted,
                       const struct row *row, struct position position, int64_t now_us)
{
    struct topic *topic = admitted->topic;
    if (!topic->metrics && delivery->options.metrics)
        topic->metrics = metrics_get_topic_counters(delivery->options.metrics, topic->name);
    const struct tracked_record tracked = {.position = position,
                                           .commit_time_us = row->commit_time_us,
                                           .topic = topic,
                                           .is_event = true};
    add_record(delivery, &admitted->record, tracked, true, now_us);
}

/* Returns whether the row may be added to the current Kafka transaction. */
static bool offer_row_to_transaction(struct delivery *delivery, lsn_t commit_lsn, int64_t now_us)
{
    const struct transaction_event event = {
        .type = TRANSACTION_EVENT_ROW_OFFERED,
        .now_us = now_us,
        .commit_lsn = commit_lsn,
        .has_failed_before =
            recovery_needs_isolation_in_transaction(delivery->recovery, commit_lsn),
    };
    return step_transaction(delivery, event) == TRANSACTION_ACTION_ADMIT_ROW &&
           send_window_has_capacity(&delivery->send_window, now_us);
}

/* Returns whether the row was accepted. */
static bool classify_and_send_row(struct delivery *delivery, const struct row *row,
                                  struct position position, int64_t now_us)
{
    struct admission_result result;
    struct error err;
    enum admission_decision decision =
        admission_classify_row(delivery->admission, row, position, &result, &err);
    switch (decision) {
    case ADMISSION_SEND:
        send_event(delivery, &result, row, position, now_us);
        break;
    case ADMISSION_REJECT:
    case ADMISSION_STOP:
        if (!handle_bad_event(delivery, row, position, decision == ADMISSION_REJECT, &err, now_us))
            return false;
        break;
    case ADMISSION_REFRESH_METADATA:
        async_producer_request_metadata(delivery->producer, result.topic);
        return false;
    case ADMISSION_FETCH_LIMITS:
        async_producer_request_topic_limits(delivery->producer, result.topic);
        return false;
    case ADMISSION_WAIT:
        return false;
    }
    if (result.is_isolated && !ack_tracker_is_empty(delivery->tracker))
        admission_start_isolation(delivery->admission);
    return true;
}

/* Returns whether the row, which is no repeat, was accepted. */
static bool admit_row(struct delivery *delivery, const struct row *row, struct position position,
                      int64_t now_us)
{
    bool is_transactional = delivery->options.exactly_once;
    if (admission_is_isolating(delivery->admission) ||
        !async_producer_is_open(delivery->producer) ||
        (is_transactional && !offer_row_to_transaction(delivery, position.lsn, now_us)))
        return false;

    if (recovery_should_skip_event(delivery->recovery, position, row->commit_time_us)) {
        ack_tracker_add_boundary(delivery->tracker, position);
        delivery->is_dry_run = is_transactional;
    } else if (!classify_and_send_row(delivery, row, position, now_us)) {
        return false;
    }
    delivery->last_event_lsn = MAX(delivery->last_event_lsn, position.lsn);
    if (is_transactional)
        notify_transaction(delivery, (struct transaction_event){.type = TRANSACTION_EVENT_ROW_SENT,
                                                                .now_us = now_us,
                                                                .commit_lsn = position.lsn});
    return true;
}

static void queue_row_for_cleanup(struct delivery *delivery, const struct row *row,
                                  struct position position)
{
    size_t previous_bytes = get_cleanup_bytes(delivery);
    delivery->environment.cleanup.add_row(delivery->cleanup, row, position);
    if (delivery->options.exactly_once)
        notify_transaction(delivery,
                           (struct transaction_event){.type = TRANSACTION_EVENT_CLEANUP_QUEUED,
                                                      .cleanup_bytes = get_cleanup_bytes(delivery) -
                                                                       previous_bytes});
}

static void handle_full_buffer(struct delivery *delivery)
{
    int64_t now_us = read_clock_us(delivery);
    checkpoint_verifier_release_slot(delivery->verifier);
    delivery_step(delivery, now_us);
    if (delivery->options.exactly_once)
        step_transaction(delivery, (struct transaction_event){.type = TRANSACTION_EVENT_BUFFER_FULL,
                                                              .now_us = now_us});
}

/* Aborts the dry run once Kafka has responded to all of its records. */
static void finish_dry_run(struct delivery *delivery)
{
    int64_t now_us = read_clock_us(delivery);
    batch_scheduler_expire_batches(delivery->scheduler, now_us);
    delivery_step(delivery, now_us);
    if (ack_tracker_is_empty(delivery->tracker))
        perform_transaction_action(
            delivery, (struct transaction_action){.type = TRANSACTION_ACTION_ABORT}, now_us);
}

/* Returns whether the source may proceed to `position`. Resets the delivery at a mismatch. */
static bool check_source_position(struct delivery *delivery, struct position position)
{
    if (delivery->source.state != SOURCE_ATTACHED || delivery->stop_error.kind != ERROR_NONE)
        return false;
    if (!delivery->options.exactly_once)
        return true;
    if (!transaction_state_is_active(delivery->transaction))
        return false;
    if (delivery->is_dry_run && position.lsn > delivery->watermarks->received.lsn) {
        finish_dry_run(delivery);
        return false;
    }
    if (checkpoint_verifier_verify_position(delivery->verifier, position))
        return true;
    discard_unverified_checkpoint(delivery);
    reset_to_committed(delivery);
    return false;
}

bool delivery_offer_row(struct delivery *delivery, const struct row *row, struct position position,
                        bool is_stored)
{
    if (!check_source_position(delivery, position))
        return false;
    if (get_buffer_bytes(delivery) >= batch_scheduler_get_buffer_limit_bytes(delivery->scheduler)) {
        handle_full_buffer(delivery);
        return false;
    }
    if (!watermarks_has_received(delivery->watermarks, position)) {
        /* The source has resent all that was received, even if this row is never accepted. */
        delivery->source.position = delivery->watermarks->received;
        int64_t now_us = read_clock_us(delivery);
        if (!admit_row(delivery, row, position, now_us)) {
            /* The row may be waiting for records that are in open batches. */
            batch_scheduler_expire_batches(delivery->scheduler, now_us);
            delivery_step(delivery, now_us);
            return false;
        }
    }
    if (is_stored && delivery->cleanup)
        queue_row_for_cleanup(delivery, row, position);
    delivery->source.position = position_max(delivery->source.position, position);
    return true;
}

bool delivery_offer_boundary(struct delivery *delivery, lsn_t lsn)
{
    const struct position position = position_from_boundary(lsn);
    if (!check_source_position(delivery, position))
        return false;
    ack_tracker_add_boundary(delivery->tracker, position);
    delivery->source.position = position_max(delivery->source.position, position);
    return true;
}

void delivery_handle_source_idle(struct delivery *delivery, bool has_backlog)
{
    int64_t now_us = read_clock_us(delivery);
    batch_scheduler_set_mode(delivery->scheduler,
                             has_backlog ? BATCH_MODE_BACKLOG : BATCH_MODE_LIVE, now_us);
    delivery_step(delivery, now_us);
    bool may_defer =
        !has_backlog && !delivery->options.exactly_once && !ack_tracker_is_empty(delivery->tracker);
    async_producer_update_report_polling(delivery->producer, may_defer, now_us);
}

void delivery_follow_slot(struct delivery *delivery, const struct source_attachment *attachment)
{
    struct source_info *source = &delivery->source;
    free(source->relay_id);
    free(source->identity.timeline_history);
    source->relay_id = string_copy(attachment->relay_id);
    source->identity = attachment->identity;
    source->identity.timeline_history = string_copy(attachment->identity.timeline_history);
    source->confirmed_lsn = attachment->confirmed_lsn;
    source->generation = attachment->generation;

    if (position_is_before(attachment->limit, delivery->watermarks->received)) {
        ack_tracker_clamp_watermarks(delivery->tracker, attachment->limit);
        rewind_source(delivery, attachment->limit);
    }
    const struct position slot_position = position_from_boundary(attachment->confirmed_lsn);
    if (position_is_before(delivery->watermarks->committed, slot_position)) {
        /* Another relay has advanced the slot, so the queued records are obsolete. */
        if (!ack_tracker_is_empty(delivery->tracker))
            reset_to_committed(delivery);
        skip_to(delivery, slot_position);
    }
    source->position = position_max(source->position, slot_position);
    ack_tracker_advance_confirmable(delivery->tracker, slot_position);
}

void delivery_attach_source(struct delivery *delivery, const struct source_attachment *attachment)
{
    change_source_state(delivery, SOURCE_TRIGGER_LEAVE_STANDBY);
    delivery_follow_slot(delivery, attachment);
    change_source_state(delivery, SOURCE_TRIGGER_ATTACH);
    if (delivery->options.exactly_once)
        open_producer(delivery);
}

void delivery_skip_prefix(struct delivery *delivery, struct transaction_prefix prefix)
{
    recovery_skip_prefix(delivery->recovery, prefix);
}

void delivery_detach_source(struct delivery *delivery)
{
    if (delivery->options.exactly_once && delivery->source.state == SOURCE_ATTACHED)
        reset_to_committed(delivery);
    change_source_state(delivery, SOURCE_TRIGGER_DETACH);
}

void delivery_enter_standby(struct delivery *delivery)
{
    bool was_standby = delivery->source.state == SOURCE_STANDBY;
    change_source_state(delivery, SOURCE_TRIGGER_ENTER_STANDBY);
    if (was_standby)
        return;
    if (delivery->options.exactly_once || !ack_tracker_is_empty(delivery->tracker))
        reset_to_committed(delivery);
    if (recovery_has_uncommitted_failure(delivery->recovery))
        delivery->last_failure.kind = ERROR_NONE;
}

void delivery_start_drain(struct delivery *delivery)
{
    int64_t now_us = read_clock_us(delivery);
    batch_scheduler_set_mode(delivery->scheduler, BATCH_MODE_DRAINING, now_us);
    delivery_step(delivery, now_us);
}

bool delivery_delete_checkpoint(struct delivery *delivery)
{
    if (transaction_state_has_sent_tombstone(delivery->transaction))
        return true;
    step_transaction(delivery,
                     (struct transaction_event){.type = TRANSACTION_EVENT_DELETE_CHECKPOINT,
                                                .now_us = read_clock_us(delivery)});
    return false;
}

/* Events from the producer. step_and_notify_owner() follows each group of them. */

/* Returns false if the producer must not be used, because the checkpoint shows a gap. */
static bool resume_from_checkpoint(struct delivery *delivery, const struct resume_point *checkpoint)
{
    const struct slot_description slot = {.name = delivery->config->postgres.slot,
                                          .identity = &delivery->source.identity,
                                          .confirmed_lsn = delivery->source.confirmed_lsn,
                                          .stream_start = delivery->watermarks->confirmable};
    struct position position;
    struct error err;
    enum checkpoint_validity validity =
        checkpoint_verifier_start(delivery->verifier, checkpoint, &slot, &position, &err);
    if (validity == CHECKPOINT_VALID) {
        delivery->last_event_lsn = delivery->committed_last_event_lsn = checkpoint->last_event_lsn;
        skip_to(delivery, position);
    } else if (validity == CHECKPOINT_NEEDS_RECHECK) {
        LOG(delivery, INFO,
            "checkpoint " POSITION_FORMAT
            " does not match slot \"%s\": reconnecting to compare them again",
            POSITION_ARGS(checkpoint->position), slot.name);
        reset_to_committed(delivery);
        return false;
    } else if (delivery->config->command.retire_checkpoint) {
        LOG(delivery, WARNING, "%s", err.message);
    } else {
        delivery->stop_error = err;
        return false;
    }
    return true;
}

static void start_transactions(struct delivery *delivery, const struct producer_init_result *result)
{
    bool has_checkpoint =
        resume_point_applies_exactly_once(&result->checkpoint, delivery->source.generation);
    if (!has_checkpoint)
        LOG(delivery, INFO,
            "topic \"%s\" has no checkpoint for slot \"%s\": starting from "
            "confirmed_flush_lsn " LSN_FORMAT,
            delivery->config->delivery.checkpoint_topic, delivery->config->postgres.slot,
            LSN_ARGS(delivery->source.confirmed_lsn));
    else if (!resume_from_checkpoint(delivery, &result->checkpoint))
        return;
    notify_transaction(
        delivery, (struct transaction_event){.type = TRANSACTION_EVENT_FENCED,
                                             .has_checkpoint = has_checkpoint,
                                             .now_us = read_clock_us(delivery),
                                             .timeout_us = result->transaction_timeout_ms * 1000});
    delivery->send_window = send_window_create(result->transaction_timeout_ms * 1000);
    resolve_checkpoint_topic(delivery); /* so that the first commit need not wait for metadata */
}

static enum startup_stage get_required_startup_stage(const struct delivery *delivery)
{
    return needs_transactional_producer(delivery) ? STARTUP_FENCED : STARTUP_CONNECTED;
}

static void on_producer_open(void *context, const struct producer_init_result *result)
{
    struct delivery *delivery = context;
    if (delivery->startup_stage < get_required_startup_stage(delivery))
        delivery->startup_stage = get_required_startup_stage(delivery);
    delivery->max_dead_letter_bytes = result->max_dead_letter_bytes;
    admission_set_producer_limits(delivery->admission, result->max_batch_bytes,
                                  result->is_compressed);
    /* If no record will show that the failure is over, an open producer is sufficient evidence. */
    if (!recovery_has_uncommitted_failure(delivery->recovery) ||
        delivery->source.state == SOURCE_STANDBY)
        delivery->last_failure.kind = ERROR_NONE;
    if (needs_transactional_producer(delivery))
        start_transactions(delivery, result);
}

static void on_metadata(void *context, struct topic *topic, int32_t partition_count)
{
    struct delivery *delivery = context;
    if (topic->partition_count > 0 && partition_count > topic->partition_count)
        LOG(delivery, WARNING,
            "topic \"%s\" has grown from %d to %d partitions: keys move to other partitions, so "
            "their order is not guaranteed across this change",
            topic->name, topic->partition_count, partition_count);
    partition_queues_set_partition_count(delivery->queues, topic, partition_count,
                                         read_clock_us(delivery));
    admission_handle_metadata(delivery->admission, topic);
}

static void on_topic_limits(void *context, struct topic_limits limits)
{
    const struct delivery *delivery = context;
    admission_handle_limits(delivery->admission, limits);
}

/* The clocks are read once for each group of acknowledgements. */
static void record_progress_time(struct delivery *delivery)
{
    if (delivery->progress_us != 0)
        return;
    delivery->progress_us = read_clock_us(delivery);
    delivery->progress_wall_us = delivery->environment.clock.get_wall_us();
}

static void handle_oldest_record_ack(struct delivery *delivery)
{
    stall_detector_restart_timeout(delivery->stall_detector, delivery->progress_us);
    if (stall_detector_is_stalled(delivery->stall_detector)) {
        stall_detector_clear_stall(delivery->stall_detector);
        LOG(delivery, INFO, "Kafka acknowledges events again");
    }
}

static void accept_ack(void *context, const struct record_ack *ack)
{
    struct delivery *delivery = context;
    record_progress_time(delivery);
    const struct tracked_record *record =
        ack_tracker_get_record(delivery->tracker, ack->sequence_number);
    struct topic *topic = record->topic;
    partition_queues_handle_record_ack(delivery->queues, record->size_bytes);
    if (delivery->options.exactly_once)
        send_window_handle_ack(&delivery->send_window, record->size_bytes, delivery->progress_us);
    admission_handle_record_ack(delivery->admission, topic, record->size_bytes);
    if (topic->metrics) {
        topic->metrics->events++;
        topic->metrics->bytes += record->size_bytes;
        metrics_observe_latency(delivery->options.metrics,
                                delivery->progress_wall_us - record->commit_time_us);
    }
    if (ack_tracker_acknowledge_record(delivery->tracker, ack->sequence_number))
        handle_oldest_record_ack(delivery);
    if (topic->max_batch_bytes != 0)
        partition_queues_handle_limited_ack(delivery->queues, topic, ack->partition,
                                            ack->sequence_number);
    if (ack->is_last_in_batch &&
        !partition_queues_handle_batch_ack(delivery->queues, topic, ack->partition, ack->offset,
                                           delivery->progress_us))
        LOG(delivery, WARNING,
            "the offsets of topic \"%s\", partition %d, went back to %" PRId64 ": it was recreated "
            "or truncated, and acknowledged events may be lost",
            topic->name, ack->partition, ack->offset);
}

/* A reused offset can mean that the topic was recreated, and the key belongs in another partition.
 */
static void on_ack(void *context, const struct record_ack *ack)
{
    struct delivery *delivery = context;
    struct topic *topic = ack_tracker_get_record(delivery->tracker, ack->sequence_number)->topic;
    if (topic == delivery->dead_letter_topic || topic->deferred_acks.size > 0 ||
        partition_queues_is_offset_reused(topic, ack->partition, ack->offset))
        async_producer_defer_ack(delivery->producer, topic, ack);
    else
        accept_ack(delivery, ack);
}

static void describe_throttling(struct error *err)
{
    error_write(err, ERROR_UNAVAILABLE, "Kafka throttles writes, because they exceed a quota");
    error_write_hint(err, "Delivery continues at the allowed rate. To raise it, change "
                          "producer_byte_rate or request_percentage for this user or client.id.");
}

static void on_throttle(void *context, int throttle_ms)
{
    struct delivery *delivery = context;
    if (!stall_detector_record_throttling(delivery->stall_detector, throttle_ms * INT64_C(1000),
                                          read_clock_us(delivery)))
        return;
    struct error err;
    describe_throttling(&err);
    delivery->environment.log.write_error(LOG_LEVEL_WARNING, &err);
}

static void on_commit(void *context)
{
    struct delivery *delivery = context;
    const struct transaction_end *end = transaction_state_get_pending_commit(delivery->transaction);
    ack_tracker_advance_committed(delivery->tracker, end->position);
    delivery->committed_last_event_lsn = end->last_event_lsn;
    notify_transaction(delivery, (struct transaction_event){.type = TRANSACTION_EVENT_COMMITTED});
    checkpoint_verifier_clear_mismatch(delivery->verifier);
    stall_detector_clear_stall(delivery->stall_detector);
    record_progress_time(delivery);
    delivery->counters.kafka_transactions++;
}

static struct delivery_failure locate_failure(const struct delivery *delivery,
                                              const struct producer_failure *cause)
{
    struct delivery_failure failure = {.reason = cause->err.message,
                                       .is_topic_change = cause->is_topic_change};
    const struct tracked_record *oldest = ack_tracker_get_oldest_record(delivery->tracker);
    const struct transaction_end *end = transaction_state_get_pending_commit(delivery->transaction);
    if (cause->has_batch) {
        const struct tracked_record *first =
            ack_tracker_get_record(delivery->tracker, cause->batch.first_sequence_number);
        failure.position = first->position;
        failure.batch = cause->batch;
        /* The dead-letter topic's limit is known, so one halving suffices. */
        if (!first->is_event)
            failure.batch.batch_bytes =
                MIN(failure.batch.batch_bytes, 2 * delivery->max_dead_letter_bytes);
    } else if (oldest) {
        failure.position = oldest->position;
    } else if (end) {
        failure.position = end->position;
    }
    return failure;
}

static void log_failure_cause(struct delivery *delivery, const struct delivery_failure *failure,
                              const struct error *cause)
{
    struct error *err = &delivery->last_failure;
    *err = *cause;
    bool is_single_record =
        failure->batch.first_sequence_number == failure->batch.last_sequence_number;
    bool is_from_wal = delivery->source.identity.system_id != 0;
    if (failure->batch.error_code != PRODUCE_ERROR_OTHER && is_from_wal)
        error_write_prefix(err, "Kafka refused the %s at " POSITION_FORMAT,
                           is_single_record ? "event" : "batch", POSITION_ARGS(failure->position));
    else if (failure->batch.error_code != PRODUCE_ERROR_OTHER)
        error_write_prefix(err, "Kafka refused %s", is_single_record ? "an event" : "a batch");
    if (!err->hint[0])
        error_write_hint(err, "Nothing is lost: undelivered events are read again.");
    delivery->environment.log.write_error(LOG_LEVEL_WARNING, err);
}

static void on_producer_failure(void *context, const struct producer_failure *cause)
{
    struct delivery *delivery = context;
    if (cause->is_init_failure && cause->err.kind != ERROR_UNAVAILABLE &&
        delivery->startup_stage < get_required_startup_stage(delivery)) {
        delivery->stop_error = cause->err;
        return;
    }
    const struct delivery_failure failure = locate_failure(delivery, cause);
    recovery_record_failure(delivery->recovery, &failure);
    log_failure_cause(delivery, &failure, &cause->err);
    delivery->counters.kafka_recoveries++;
    reset_to_committed(delivery);
}

/* Events from timers */

static void report_stall(struct delivery *delivery, int64_t now_us)
{
    const struct tracked_record *oldest = ack_tracker_get_oldest_record(delivery->tracker);
    bool has_pending_write = oldest || transaction_state_get_pending_commit(delivery->transaction);
    int64_t stall_s =
        stall_detector_check_progress(delivery->stall_detector, has_pending_write, now_us) /
        1'000'000;
    if (stall_s == 0)
        return;
    struct error *err = &delivery->stall_error;
    if (stall_detector_is_throttled(delivery->stall_detector, now_us)) {
        describe_throttling(err);
        return;
    }
    async_producer_refresh_metadata(delivery->producer); /* the topic may have been deleted */
    if (oldest)
        error_write(err, ERROR_UNAVAILABLE,
                    "Kafka has not acknowledged a write to topic \"%s\" for %" PRId64 "s",
                    oldest->topic->name, stall_s);
    else
        error_write(err, ERROR_UNAVAILABLE, "Kafka has not acknowledged a commit for %" PRId64 "s",
                    stall_s);
    error_write_hint(err, "Check the topic's leaders and in-sync replicas, and the network to "
                          "them. The slot retains the events, and walpost keeps retrying.");
    if (!async_producer_get_error(delivery->producer))
        delivery->environment.log.write_error(LOG_LEVEL_WARNING, err);
}

/* An open transaction that waited for a missing topic would block the consumers of all topics. */
static void abort_if_topic_is_missing(struct delivery *delivery, const struct error *err)
{
    struct blocked_event blocked = {};
    const struct tracked_record *oldest = ack_tracker_get_oldest_record(delivery->tracker);
    if (oldest)
        blocked = (struct blocked_event){.position = oldest->position, .topic = oldest->topic};
    else if (transaction_state_has_events(delivery->transaction))
        blocked = admission_get_blocked_event(delivery->admission);
    if (!blocked.topic || blocked.topic->partition_count > 0)
        return;
    admission_require_topic(delivery->admission, blocked.topic);
    delivery->last_failure = *err;
    recovery_record_failure(delivery->recovery,
                            &(struct delivery_failure){.position = blocked.position});
    reset_to_committed(delivery);
}

static void cancel_isolation_if_topic_is_missing(struct delivery *delivery)
{
    const struct tracked_record *oldest = ack_tracker_get_oldest_record(delivery->tracker);
    if (!admission_is_isolating(delivery->admission) || !oldest || !oldest->topic->is_missing)
        return;
    admission_cancel_isolation(delivery->admission);
    recovery_cancel_isolation(delivery->recovery);
    notify_owner(delivery);
}

static void on_tick(void *context)
{
    struct delivery *delivery = context;
    int64_t now_us = read_clock_us(delivery);
    delivery->environment.timer.start(delivery->tick_timer, STALL_CHECK_INTERVAL_US);
    report_stall(delivery, now_us);
    const struct error *err = async_producer_get_error(delivery->producer);
    bool is_throttled = stall_detector_is_throttled(delivery->stall_detector, now_us);
    if (stall_detector_check_producer(delivery->stall_detector, err || is_throttled))
        async_producer_fail(delivery->producer, &delivery->stall_error);
    if (transaction_state_is_active(delivery->transaction)) {
        /* A throttled transaction would be as slow after an abort, so it must be split. */
        if (!is_throttled && (err || stall_detector_is_stalled(delivery->stall_detector)))
            notify_transaction(delivery,
                               (struct transaction_event){.type = TRANSACTION_EVENT_KAFKA_STALLED});
        if (err)
            abort_if_topic_is_missing(delivery, err);
    } else {
        cancel_isolation_if_topic_is_missing(delivery);
    }
    delivery_step(delivery, now_us);
}

static void on_flush_timer(void *context)
{
    struct delivery *delivery = context;
    int64_t now_us = read_clock_us(delivery);
    if (batch_scheduler_handle_timer(delivery->scheduler, now_us))
        delivery->environment.timer.start(delivery->flush_timer, BATCH_FLUSH_INTERVAL_US);
    else
        delivery_step(delivery, now_us);
}

static void on_transaction_timer(void *context)
{
    struct delivery *delivery = context;
    delivery->transaction_deadline_us = 0;
    delivery_step(delivery, read_clock_us(delivery));
}

/* Construction */

static void request_topic_metadata(void *context, struct topic *topic)
{
    const struct delivery *delivery = context;
    async_producer_request_metadata(delivery->producer, topic);
}

static void send_to_producer(void *context, struct topic *topic, int32_t partition,
                             const struct record *record, uint64_t sequence_number)
{
    const struct delivery *delivery = context;
    async_producer_send_record(delivery->producer, topic, partition, record, sequence_number);
}

static void create_policy_modules(struct delivery *delivery)
{
    const struct config *config = delivery->config;
    delivery->tracker = ack_tracker_new();
    delivery->watermarks = ack_tracker_get_watermarks(delivery->tracker);
    delivery->queues = partition_queues_new(&(struct partition_queues_output){
        .request_metadata = request_topic_metadata,
        .send_record = send_to_producer,
        .partition_key = delivery->environment.producer.get_partitioner(config->kafka.partitioner),
        .context = delivery,
    });
    delivery->scheduler =
        batch_scheduler_new(delivery->queues, (size_t)config->delivery.max_buffer_bytes);
    delivery->recovery = recovery_new(delivery->tracker, delivery->options.exactly_once);
    delivery->admission = admission_new(&(struct admission_dependencies){
        .router = delivery->router,
        .queues = delivery->queues,
        .tracker = delivery->tracker,
        .recovery = delivery->recovery,
        .max_event_bytes = (size_t)config->delivery.max_event_bytes,
    });
    delivery->stall_detector = stall_detector_new();
    delivery->verifier = checkpoint_verifier_new();
    delivery->transaction = transaction_state_new();
}

static struct timer *create_timer(struct delivery *delivery, void (*function)(void *context))
{
    return delivery->environment.timer.create(
        delivery->environment.loop, (struct callback){.function = function, .context = delivery});
}

struct delivery *delivery_new(struct delivery_environment environment, const struct config *config,
                              const struct delivery_options *options)
{
    struct delivery *delivery = memory_new(1, sizeof(*delivery));
    delivery->environment = environment;
    delivery->config = config;
    delivery->options = *options;
    delivery->router = router_new(config->record_template);
    const struct callback on_cleanup = {.function = step_and_notify_owner, .context = delivery};
    delivery->cleanup = environment.cleanup.create(environment.loop, config, on_cleanup);
    create_policy_modules(delivery);
    const struct async_producer_handlers handlers = {
        .on_open = on_producer_open,
        .on_metadata = on_metadata,
        .on_topic_limits = on_topic_limits,
        .on_ack = on_ack,
        .on_verified_ack = accept_ack,
        .on_throttle = on_throttle,
        .on_commit = on_commit,
        .on_failure = on_producer_failure,
        .on_events_handled = step_and_notify_owner,
        .context = delivery,
    };
    delivery->producer = async_producer_new(&delivery->environment, config, &handlers);
    delivery->flush_timer = create_timer(delivery, on_flush_timer);
    delivery->transaction_timer = create_timer(delivery, on_transaction_timer);
    delivery->tick_timer = create_timer(delivery, on_tick);
    environment.timer.start(delivery->tick_timer, STALL_CHECK_INTERVAL_US);
    if (!needs_transactional_producer(delivery))
        open_producer(delivery);
    return delivery;
}

void delivery_close(struct delivery *delivery)
{
    change_source_state(delivery, SOURCE_TRIGGER_DETACH);
    delivery->environment.timer.stop(delivery->tick_timer);
    close_producer(delivery);
}

void delivery_free(struct delivery *delivery)
{
    const struct delivery_environment *environment = &delivery->environment;
    async_producer_free(delivery->producer);
    if (delivery->cleanup)
        environment->cleanup.destroy(delivery->cleanup);
    environment->timer.destroy(delivery->tick_timer);
    environment->timer.destroy(delivery->flush_timer);
    environment->timer.destroy(delivery->transaction_timer);
    transaction_state_free(delivery->transaction);
    checkpoint_verifier_free(delivery->verifier);
    stall_detector_free(delivery->stall_detector);
    admission_free(delivery->admission);
    recovery_free(delivery->recovery);
    batch_scheduler_free(delivery->scheduler);
    partition_queues_free(delivery->queues);
    ack_tracker_free(delivery->tracker);
    router_free(delivery->router);
    free(delivery->source.relay_id);
    free(delivery->source.identity.timeline_history);
    free(delivery);
}

/* Queries */

bool delivery_is_busy(const struct delivery *delivery)
{
    return async_producer_is_busy(delivery->producer) ||
           (delivery->cleanup && delivery->environment.cleanup.is_busy(delivery->cleanup));
}

bool delivery_is_detached(const struct delivery *delivery)
{
    return delivery->source.state != SOURCE_ATTACHED;
}

bool delivery_is_drained(const struct delivery *delivery)
{
    if (delivery->options.exactly_once && !transaction_state_is_idle(delivery->transaction))
        return false;
    return ack_tracker_is_empty(delivery->tracker) &&
           position_equal(delivery->watermarks->confirmable, delivery->watermarks->received);
}

const struct error *delivery_get_stop_error(const struct delivery *delivery)
{
    return delivery->stop_error.kind == ERROR_NONE ? nullptr : &delivery->stop_error;
}

const char *delivery_get_not_ready_reason(const struct delivery *delivery)
{
    const struct error *producer_error = async_producer_get_error(delivery->producer);
    if (producer_error)
        return producer_error->message;
    if (stall_detector_is_stalled(delivery->stall_detector))
        return delivery->stall_error.message;
    if (delivery->last_failure.kind != ERROR_NONE &&
        recovery_get_failure_count(delivery->recovery) > 0)
        return delivery->last_failure.message;
    if (!async_producer_is_open(delivery->producer))
        return "connecting to Kafka";
    return delivery->cleanup ? delivery->environment.cleanup.get_not_ready_reason(delivery->cleanup)
                             : nullptr;
}

bool delivery_is_keeping_up(const struct delivery *delivery)
{
    return !delivery_get_not_ready_reason(delivery) &&
           partition_queues_get_in_flight_bytes(delivery->queues) <
               batch_scheduler_get_buffer_limit_bytes(delivery->scheduler) / 2;
}

bool delivery_has_connected(const struct delivery *delivery)
{
    return delivery->startup_stage != STARTUP_NOT_CONNECTED;
}

struct router *delivery_get_router(const struct delivery *delivery)
{
    return delivery->router;
}

const struct watermarks *delivery_get_watermarks(const struct delivery *delivery)
{
    return delivery->watermarks;
}

struct resume_point delivery_get_resume_point(const struct delivery *delivery)
{
    bool is_prefix_delivered =
        position_equal(delivery->watermarks->committed, delivery->stop_prefix.end_position);
    return (struct resume_point){.system_id = delivery->source.identity.system_id,
                                 .timeline = delivery->source.identity.timeline,
                                 .position = delivery->watermarks->received,
                                 .last_event_lsn = delivery->last_event_lsn,
                                 .generation = delivery->source.generation,
                                 .delivered_prefix = is_prefix_delivered
                                                         ? delivery->stop_prefix
                                                         : (struct transaction_prefix){}};
}

void delivery_fill_gauges(const struct delivery *delivery, struct relay_gauges *gauges)
{
    const struct tracked_record *oldest = ack_tracker_get_oldest_record(delivery->tracker);
    int64_t age_us = oldest && oldest->commit_time_us
                         ? delivery->environment.clock.get_wall_us() - oldest->commit_time_us
                         : 0;
    gauges->oldest_undelivered_age_us = MAX(age_us, 0);
    gauges->buffer_bytes = (int64_t)get_buffer_bytes(delivery);
    gauges->buffer_limit_bytes =
        (int64_t)batch_scheduler_get_buffer_limit_bytes(delivery->scheduler);
    gauges->counters = delivery->counters;
}
