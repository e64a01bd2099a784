#include "walpost/policy/transaction_state.h"

#include <assert.h>
#include <sys/param.h>

/* The ages at which a transaction ends. librdkafka sends nothing of one for its first 1 ms. */
static constexpr int64_t LIVE_AGE_US = 850;
static constexpr int64_t MIN_BACKLOG_AGE_US = 250'000;
static constexpr int64_t EMPTY_AGE_US = 2'000'000; /* its checkpoint only lets Postgres free WAL */

/* Two transactions can exist: the current one, and the previous one while it commits. */
enum transaction_phase {
    PHASE_INVALID,
    PHASE_INACTIVE,
    PHASE_OPEN, /* accepts events */
    PHASE_OPEN_WHILE_COMMITTING,
    PHASE_FLUSHING, /* its checkpoint is sent, and acknowledgements are outstanding */
    PHASE_FLUSHING_WHILE_COMMITTING,
};

enum phase_trigger {
    TRIGGER_FENCED,
    TRIGGER_CHECKPOINT_SENT,
    TRIGGER_COMMIT_STARTED,
    TRIGGER_COMMIT_FINISHED,
    TRIGGER_PRODUCER_CLOSED,
};

enum checkpoint_status {
    CHECKPOINT_PRESENT,
    CHECKPOINT_ABSENT, /* the first one is due at once */
    CHECKPOINT_DELETED,
};

struct current_transaction {
    size_t event_count;
    lsn_t first_commit_lsn;
    size_t cleanup_bytes;
    int64_t start_us; /* of its first event, or else the end of the previous transaction */
    bool was_stalled; /* Kafka delayed it, so its age does not indicate its size */
    struct transaction_end end;
};

struct transaction_state {
    enum transaction_phase phase;
    enum checkpoint_status checkpoint_status;
    int64_t timeout_us;
    struct current_transaction current;
    struct transaction_end pending_commit;

    /* These describe Postgres transactions, and outlast the producer. */
    lsn_t oversized_commit_lsn; /* it needs the whole buffer */
    lsn_t failed_commit_lsn;    /* it has a bad event, so none of it may be sent */
    struct error deferred_error;
};

static void change_phase(struct transaction_state *state, enum phase_trigger trigger)
{
    static constexpr enum transaction_phase next_phases[][TRIGGER_PRODUCER_CLOSED] = {
        [PHASE_INACTIVE][TRIGGER_FENCED] = PHASE_OPEN,
        [PHASE_OPEN][TRIGGER_CHECKPOINT_SENT] = PHASE_FLUSHING,
        [PHASE_FLUSHING][TRIGGER_COMMIT_STARTED] = PHASE_OPEN_WHILE_COMMITTING,
        [PHASE_OPEN_WHILE_COMMITTING][TRIGGER_COMMIT_FINISHED] = PHASE_OPEN,
        [PHASE_OPEN_WHILE_COMMITTING][TRIGGER_CHECKPOINT_SENT] = PHASE_FLUSHING_WHILE_COMMITTING,
        [PHASE_FLUSHING_WHILE_COMMITTING][TRIGGER_COMMIT_FINISHED] = PHASE_FLUSHING,
    };
    state->phase =
        trigger == TRIGGER_PRODUCER_CLOSED ? PHASE_INACTIVE : next_phases[state->phase][trigger];
    assert(state->phase != PHASE_INVALID);
}

static bool is_open(const struct transaction_state *state)
{
    return state->phase == PHASE_OPEN || state->phase == PHASE_OPEN_WHILE_COMMITTING;
}

static bool is_committing(const struct transaction_state *state)
{
    return state->phase == PHASE_OPEN_WHILE_COMMITTING ||
           state->phase == PHASE_FLUSHING_WHILE_COMMITTING;
}

static struct transaction_action make_action(enum transaction_action_type type)
{
    return (struct transaction_action){.type = type};
}

static void begin_transaction(struct transaction_state *state, enum phase_trigger trigger,
                              int64_t now_us)
{
    change_phase(state, trigger);
    state->current = (struct current_transaction){.start_us = now_us};
}

/* `type` is one of the actions that send a checkpoint record. */
static struct transaction_action end_transaction(struct transaction_state *state,
                                                 const struct transaction_inputs *inputs,
                                                 enum transaction_action_type type)
{
    change_phase(state, TRIGGER_CHECKPOINT_SENT);
    state->current.end = (struct transaction_end){.position = inputs->watermarks->received,
                                                  .last_event_lsn = inputs->last_event_lsn};
    state->checkpoint_status =
        type == TRANSACTION_ACTION_SEND_TOMBSTONE ? CHECKPOINT_DELETED : CHECKPOINT_PRESENT;
    return make_action(type);
}

/* Each partition costs a transaction several requests, so more partitions justify a longer one. */
static int64_t get_backlog_age_us(const struct transaction_state *state,
                                  const struct transaction_inputs *inputs)
{
    return MIN(MAX(inputs->max_batch_delay_us, MIN_BACKLOG_AGE_US), state->timeout_us / 4);
}

static struct transaction_action end_transaction_if_due(struct transaction_state *state,
                                                        const struct transaction_event *event)
{
    const struct transaction_inputs *inputs = event->inputs;
    const struct watermarks *watermarks = inputs->watermarks;
    bool is_empty = state->current.event_count == 0;
    bool is_checkpoint_absent = state->checkpoint_status == CHECKPOINT_ABSENT;
    if (state->checkpoint_status == CHECKPOINT_DELETED ||
        watermarks_is_inside_transaction(watermarks) || (is_empty && is_committing(state)) ||
        (!is_checkpoint_absent && !position_is_before(watermarks->committed, watermarks->received)))
        return make_action(TRANSACTION_ACTION_NONE);

    int64_t max_age_us = inputs->has_backlog ? get_backlog_age_us(state, inputs) : LIVE_AGE_US;
    int64_t deadline_us = state->current.start_us + (is_empty ? EMPTY_AGE_US : max_age_us);
    if (event->now_us >= deadline_us || is_checkpoint_absent || inputs->is_draining)
        return end_transaction(state, inputs, TRANSACTION_ACTION_SEND_CHECKPOINT);
    /* The longer deadlines are met closely enough by the steps that occur anyway. */
    if (is_empty || inputs->has_backlog)
        return make_action(TRANSACTION_ACTION_NONE);
    return (struct transaction_action){.type = TRANSACTION_ACTION_STEP_AT,
                                       .deadline_us = deadline_us};
}

static struct transaction_action handle_step(struct transaction_state *state,
                                             const struct transaction_event *event)
{
    if (is_open(state))
        return end_transaction_if_due(state, event);
    if (state->phase != PHASE_FLUSHING || event->inputs->has_unacknowledged_records)
        return make_action(TRANSACTION_ACTION_NONE);
    state->pending_commit = state->current.end;
    begin_transaction(state, TRIGGER_COMMIT_STARTED, event->now_us);
    return make_action(TRANSACTION_ACTION_COMMIT);
}

/* A Postgres transaction that may fail starts a Kafka transaction, so that it undoes no other. */
static struct transaction_action handle_first_row(struct transaction_state *state,
                                                  const struct transaction_event *event)
{
    const struct transaction_inputs *inputs = event->inputs;
    const struct current_transaction *current = &state->current;
    /* Cleanup entries stay until the commit, and must leave memory for the next transaction's. */
    bool needs_memory = event->commit_lsn == state->oversized_commit_lsn ||
                        current->cleanup_bytes > inputs->buffer_limit_bytes / 4;
    if (current->event_count > 0 &&
        (event->has_failed_before || needs_memory ||
         event->now_us - current->start_us > get_backlog_age_us(state, inputs)))
        return end_transaction(state, inputs, TRANSACTION_ACTION_SEND_CHECKPOINT);
    if (event->has_failed_before && is_committing(state))
        return make_action(TRANSACTION_ACTION_NONE);
    return make_action(TRANSACTION_ACTION_ADMIT_ROW);
}

static struct transaction_action handle_row_offered(struct transaction_state *state,
                                                    const struct transaction_event *event)
{
    if (!is_open(state))
        return make_action(TRANSACTION_ACTION_NONE);
    if (state->failed_commit_lsn != 0 && event->commit_lsn >= state->failed_commit_lsn)
        return (struct transaction_action){.type = TRANSACTION_ACTION_STOP,
                                           .error = &state->deferred_error};
    if (!watermarks_is_inside_transaction(event->inputs->watermarks))
        return handle_first_row(state, event);

    const struct current_transaction *current = &state->current;
    if (current->event_count == 0 || event->now_us - current->start_us < state->timeout_us / 2)
        return make_action(TRANSACTION_ACTION_ADMIT_ROW);
    if (current->was_stalled)
        return make_action(TRANSACTION_ACTION_ABORT);
    return end_transaction(state, event->inputs, TRANSACTION_ACTION_SPLIT_FOR_TIMEOUT);
}

static struct transaction_action handle_row_rejected(struct transaction_state *state,
                                                     const struct transaction_event *event)
{
    if (!watermarks_is_inside_transaction(event->inputs->watermarks) ||
        state->current.event_count == 0)
        return (struct transaction_action){.type = TRANSACTION_ACTION_STOP, .error = event->error};
    /* Part of its Postgres transaction is sent. Abort, resend the earlier ones, and stop then. */
    state->failed_commit_lsn = event->commit_lsn;
    state->deferred_error = *event->error;
    return make_action(TRANSACTION_ACTION_ABORT);
}

/* Waiting frees no memory if the buffer holds only cleanup entries of the current transaction. */
static struct transaction_action handle_buffer_full(struct transaction_state *state,
                                                    const struct transaction_inputs *inputs)
{
    const struct watermarks *watermarks = inputs->watermarks;
    if (!is_open(state) || state->current.event_count == 0)
        return make_action(TRANSACTION_ACTION_NONE);
    if (!watermarks_is_inside_transaction(watermarks))
        return end_transaction(state, inputs, TRANSACTION_ACTION_SEND_CHECKPOINT);
    if (inputs->has_unacknowledged_records || is_committing(state) ||
        !position_equal(watermarks->confirmable, watermarks->committed))
        return make_action(TRANSACTION_ACTION_NONE);
    if (state->current.first_commit_lsn == watermarks->received.lsn)
        return end_transaction(state, inputs, TRANSACTION_ACTION_SPLIT_FOR_MEMORY);
    /* It may fit in a Kafka transaction of its own. */
    state->oversized_commit_lsn = watermarks->received.lsn;
    return make_action(TRANSACTION_ACTION_ABORT);
}

struct transaction_action transaction_state_handle_event(struct transaction_state *state,
                                                         const struct transaction_event *event)
{
    switch (event->type) {
    case TRANSACTION_EVENT_STEP:
        return handle_step(state, event);
    case TRANSACTION_EVENT_ROW_OFFERED:
        return handle_row_offered(state, event);
    case TRANSACTION_EVENT_ROW_REJECTED:
        return handle_row_rejected(state, event);
    case TRANSACTION_EVENT_BUFFER_FULL:
        return handle_buffer_full(state, event->inputs);
    case TRANSACTION_EVENT_DELETE_CHECKPOINT:
        return end_transaction(state, event->inputs, TRANSACTION_ACTION_SEND_TOMBSTONE);
    case TRANSACTION_EVENT_FENCED:
        state->timeout_us = event->timeout_us;
        state->checkpoint_status = event->has_checkpoint ? CHECKPOINT_PRESENT : CHECKPOINT_ABSENT;
        begin_transaction(state, TRIGGER_FENCED, event->now_us);
        break;
    case TRANSACTION_EVENT_ROW_SENT:
        if (state->current.event_count++ == 0) {
            state->current.first_commit_lsn = event->commit_lsn;
            state->current.start_us = event->now_us;
        }
        break;
    case TRANSACTION_EVENT_CLEANUP_QUEUED:
        state->current.cleanup_bytes += event->cleanup_bytes;
        break;
    case TRANSACTION_EVENT_KAFKA_STALLED:
        state->current.was_stalled = true;
        break;
    case TRANSACTION_EVENT_COMMITTED:
        change_phase(state, TRIGGER_COMMIT_FINISHED);
        break;
    case TRANSACTION_EVENT_PRODUCER_CLOSED:
        change_phase(state, TRIGGER_PRODUCER_CLOSED);
        break;
    }
    return make_action(TRANSACTION_ACTION_NONE);
}

struct transaction_state *transaction_state_new(void)
{
    struct transaction_state *state = memory_new(1, sizeof(*state));
    state->phase = PHASE_INACTIVE;
    return state;
}

void transaction_state_free(struct transaction_state *state)
{
    free(state);
}

bool transaction_state_is_active(const struct transaction_state *state)
{
    return state->phase != PHASE_INACTIVE;
}

bool transaction_state_is_idle(const struct transaction_state *state)
{
    return state->phase == PHASE_OPEN && state->checkpoint_status != CHECKPOINT_ABSENT;
}

bool transaction_state_has_events(const struct transaction_state *state)
{
    return transaction_state_is_active(state) && state->current.event_count > 0;
}

bool transaction_state_has_sent_tombstone(const struct transaction_state *state)
{
    return transaction_state_is_active(state) && state->checkpoint_status == CHECKPOINT_DELETED;
}

const struct transaction_end *
transaction_state_get_pending_commit(const struct transaction_state *state)
{
    return is_committing(state) ? &state->pending_commit : nullptr;
}
