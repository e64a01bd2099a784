#include "walpost/policy/recovery.h"

#include "walpost/policy/partition_queues.h"
#include "walpost/policy/position_list.h"
#include "walpost/util/memory.h"
#include "walpost/util/string.h"

#include <sys/param.h>

/* Into how many groups a rejected batch is divided. */
static constexpr uint64_t GROUP_COUNT = 32;

/* Limits the memory for events to skip. Further ones are sent again. */
static constexpr size_t MAX_ACKNOWLEDGED_EVENT_COUNT = 200'000;

/* A dry run costs one more recovery, which does not pay for fewer events than this. */
static constexpr uint64_t MIN_DRY_RUN_EVENT_COUNT = 16;

struct recovery {
    const struct ack_tracker *tracker;
    bool is_exactly_once;

    struct position isolation_position; /* kept until it is acknowledged; zeros if there is none */
    struct position failed_position;    /* the same position, kept until it is committed */
    struct position dry_run_position;   /* its Postgres transaction is skipped up to it */
    struct transaction_prefix delivered_prefix;
    unsigned failure_count;

    struct position_list barriers;            /* kept until they are acknowledged */
    struct position_list rejected_events;     /* kept until they are committed */
    struct position_list acknowledged_events; /* likewise */
};

struct recovery *recovery_new(const struct ack_tracker *tracker, bool is_exactly_once)
{
    struct recovery *recovery = memory_new(1, sizeof(*recovery));
    recovery->tracker = tracker;
    recovery->is_exactly_once = is_exactly_once;
    return recovery;
}

void recovery_free(struct recovery *recovery)
{
    if (!recovery)
        return;
    position_list_deinit(&recovery->barriers);
    position_list_deinit(&recovery->rejected_events);
    position_list_deinit(&recovery->acknowledged_events);
    free(recovery);
}

static struct position get_next_position(struct position position)
{
    return (struct position){.lsn = position.lsn, .ordinal = position.ordinal + 1};
}

static void add_barriers(struct recovery *recovery, const struct batch_failure *batch)
{
    uint64_t step = (batch->last_sequence_number - batch->first_sequence_number) / GROUP_COUNT + 1;
    for (uint64_t i = batch->first_sequence_number; i <= batch->last_sequence_number; i += step)
        position_list_append(
            &recovery->barriers,
            (struct position_entry){.position =
                                        ack_tracker_get_record(recovery->tracker, i)->position});
    const struct tracked_record *last =
        ack_tracker_get_record(recovery->tracker, batch->last_sequence_number);
    position_list_append(&recovery->barriers,
                         (struct position_entry){.position = get_next_position(last->position)});
    position_list_sort(&recovery->barriers);
}

/* Returns whether the next attempt will differ from the one that failed. */
static bool record_rejection(struct recovery *recovery, const struct delivery_failure *failure)
{
    const struct batch_failure *batch = &failure->batch;
    const struct tracked_record *first =
        ack_tracker_get_record(recovery->tracker, batch->first_sequence_number);
    bool is_single_record = batch->first_sequence_number == batch->last_sequence_number;
    if (!is_single_record && batch->error_code == PRODUCE_ERROR_TOO_LARGE) {
        size_t *limit_bytes = &first->topic->max_batch_bytes;
        *limit_bytes = MIN(batch->batch_bytes, *limit_bytes ? *limit_bytes : SIZE_MAX) / 2;
        *limit_bytes = MAX(*limit_bytes, 1);
        return true;
    }
    if (!first->is_event)
        return false;
    if (is_single_record) {
        position_list_append(&recovery->rejected_events,
                             (struct position_entry){.position = first->position,
                                                     .reason = string_copy(failure->reason)});
        position_list_sort(&recovery->rejected_events);
    } else {
        add_barriers(recovery, batch);
    }
    return true;
}

static void add_acknowledged_event(void *context, const struct tracked_record *record)
{
    struct position_list *list = context;
    if (list->end_index - list->start_index < MAX_ACKNOWLEDGED_EVENT_COUNT)
        position_list_append(list,
                             (struct position_entry){.position = record->position,
                                                     .commit_time_us = record->commit_time_us});
}

static void record_events_to_skip(struct recovery *recovery, struct position failed_position)
{
    struct position acknowledged = ack_tracker_get_watermarks(recovery->tracker)->acknowledged;
    if (!recovery->is_exactly_once) {
        ack_tracker_visit_acknowledged_events(recovery->tracker, add_acknowledged_event,
                                              &recovery->acknowledged_events);
        position_list_sort(&recovery->acknowledged_events);
    } else if (acknowledged.lsn == failed_position.lsn &&
               acknowledged.ordinal >= MIN_DRY_RUN_EVENT_COUNT) {
        recovery->dry_run_position = acknowledged;
    }
}

void recovery_record_failure(struct recovery *recovery, const struct delivery_failure *failure)
{
    bool has_progress =
        failure->batch.error_code != PRODUCE_ERROR_OTHER && record_rejection(recovery, failure);
    recovery_end_dry_run(recovery);
    if (has_progress || (failure->is_topic_change && !recovery->is_exactly_once))
        record_events_to_skip(recovery, failure->position);
    recovery->failure_count = has_progress ? 0 : recovery->failure_count + 1;
    recovery->isolation_position = recovery->failed_position = failure->position;
}

void recovery_record_progress(struct recovery *recovery, struct position acknowledged,
                              struct position committed)
{
    if (recovery_needs_isolation(recovery, acknowledged))
        recovery->isolation_position = (struct position){};
    if (!position_is_before(committed, recovery->failed_position)) {
        recovery->failed_position = (struct position){};
        recovery->failure_count = 0;
    }
    position_list_remove_up_to(&recovery->barriers, acknowledged);
    position_list_remove_up_to(&recovery->rejected_events, committed);
    position_list_remove_up_to(&recovery->acknowledged_events, committed);
}

void recovery_cancel_isolation(struct recovery *recovery)
{
    recovery->isolation_position = (struct position){};
}

bool recovery_needs_isolation(const struct recovery *recovery, struct position position)
{
    return recovery->isolation_position.lsn != 0 &&
           !position_is_before(position, recovery->isolation_position);
}

bool recovery_needs_isolation_in_transaction(const struct recovery *recovery, lsn_t commit_lsn)
{
    return recovery_needs_isolation(recovery,
                                    (struct position){.lsn = commit_lsn, .ordinal = UINT64_MAX});
}

bool recovery_has_barrier(const struct recovery *recovery, struct position position)
{
    if (!recovery->barriers.entries)
        return false;
    /* A barrier may be at an event that was skipped, or between two events. */
    const struct tracked_record *newest = ack_tracker_get_newest_record(recovery->tracker);
    const struct position_entry *barrier =
        newest ? position_list_find_next(&recovery->barriers, get_next_position(newest->position))
               : nullptr;
    return barrier && !position_is_before(position, barrier->position);
}

bool recovery_should_skip_event(const struct recovery *recovery, struct position position,
                                int64_t commit_time_us)
{
    const struct transaction_prefix *prefix = &recovery->delivered_prefix;
    if (position.lsn == prefix->end_position.lsn &&
        position.ordinal <= prefix->end_position.ordinal &&
        commit_time_us == prefix->commit_time_us)
        return true;
    if (!recovery->acknowledged_events.entries)
        return position.lsn == recovery->dry_run_position.lsn &&
               position.ordinal <= recovery->dry_run_position.ordinal;
    /* After a failover, another transaction can have the same LSN. */
    const struct position_entry *event =
        position_list_find(&recovery->acknowledged_events, position);
    return event && event->commit_time_us == commit_time_us;
}

void recovery_skip_prefix(struct recovery *recovery, struct transaction_prefix prefix)
{
    recovery->delivered_prefix = prefix;
}

void recovery_end_dry_run(struct recovery *recovery)
{
    recovery->dry_run_position = (struct position){};
}

const char *recovery_get_rejection_reason(const struct recovery *recovery, struct position position)
{
    if (!recovery->rejected_events.entries)
        return nullptr;
    const struct position_entry *event = position_list_find(&recovery->rejected_events, position);
    return event ? event->reason : nullptr;
}

bool recovery_has_uncommitted_failure(const struct recovery *recovery)
{
    return recovery->failed_position.lsn != 0;
}

unsigned recovery_get_failure_count(const struct recovery *recovery)
{
    return recovery->failure_count;
}
