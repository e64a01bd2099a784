#include "checker.h"

#include "support.h"

/* What librdkafka needs for a record besides its bytes. */
static constexpr size_t PRODUCER_OVERHEAD_BYTES = 400;

struct chunk_set {
    uint64_t id;
    uint64_t visible_chunk_bits;
    struct chunk_set *next;
};

struct event_status {
    unsigned copy_count; /* in its topic, or as a complete dead letter */
    bool is_cleaned_up;
    struct chunk_set *chunk_sets;
};

struct key_status {
    bool has_event;
    size_t last_event_index; /* of the latest first appearance */
    int32_t partition;
};

static struct checker {
    struct event_status events[MAX_EVENT_COUNT + 1];
    struct key_status keys[EVENT_TOPIC_COUNT][KEY_COUNT];
    bool is_split_logged[MAX_EVENT_COUNT + 1];
    bool are_duplicates_allowed;
    bool are_deferred_acks_allowed;
    bool was_topic_missing[TOPIC_COUNT];
    size_t delivered_prefix_count;
    size_t delivered_count;
    size_t committed_count; /* the delivered count at the last Kafka commit */
} checker;

void checker_reset(void)
{
    checker = (struct checker){};
}

void checker_allow_duplicates(void)
{
    checker.are_duplicates_allowed = true;
}

void checker_allow_deferred_acks(void)
{
    checker.are_deferred_acks_allowed = true;
}

void checker_handle_missing_topic(size_t topic_index)
{
    checker.was_topic_missing[topic_index] = true;
    checker_allow_duplicates(); /* the relay may replace its producer */
}

void checker_allow_split(lsn_t commit_lsn)
{
    for (size_t i = 0; i < scenario->transaction_count; i++)
        checker.is_split_logged[i] |= scenario->transactions[i].commit_lsn == commit_lsn;
}

static void mark_acknowledged(struct process_history *identity, size_t event_index)
{
    identity->is_acknowledged[event_index] = true;
    while (identity->acknowledged_prefix_count < scenario->event_count &&
           identity->is_acknowledged[identity->acknowledged_prefix_count])
        identity->acknowledged_prefix_count++;
}

void checker_handle_attach(struct process_history *identity, lsn_t confirmed_lsn)
{
    for (size_t i = identity->acknowledged_prefix_count; i < scenario->event_count; i++) {
        const struct event_spec *event = &scenario->events[i];
        /* Before a failover, the slot can pass the LSNs of the next timeline's events. */
        if (event->position.lsn >= confirmed_lsn ||
            scenario->transactions[event->transaction_index].commit_us >= get_time_us())
            return;
        mark_acknowledged(identity, i);
    }
}

size_t checker_get_buffer_bytes(const struct process_history *identity)
{
    return (size_t)identity->queued_bytes + identity->producer_bytes + identity->cleanup_bytes;
}

void checker_handle_accepted_row(struct process_history *identity, size_t event_index,
                                 size_t previous_buffer_bytes)
{
    REQUIRE(scenario->max_buffer_bytes == 0 || previous_buffer_bytes < scenario->max_buffer_bytes,
            "memory", "event %zu was accepted with %zu bytes in a buffer of %zu bytes", event_index,
            previous_buffer_bytes, scenario->max_buffer_bytes);
    if (identity->first_row_us == 0)
        identity->first_row_us = get_time_us();
    if (!scenario->events[event_index].is_bad && !identity->may_be_skipped[event_index])
        identity->queued_bytes += (int64_t)scenario->events[event_index].record_bytes;
}

/* A checkpoint inside a Postgres transaction needs one of the two documented reasons. */
static void verify_split_reason(const struct process_history *identity, struct position position)
{
    int64_t age_us = identity->first_row_us ? get_time_us() - identity->first_row_us : 0;
    bool is_buffer_full =
        scenario->max_buffer_bytes > 0 && identity->cleanup_bytes >= scenario->max_buffer_bytes;
    REQUIRE(position.ordinal == 0 || is_buffer_full ||
                age_us >= scenario->transaction_timeout_us / 2,
            "atomicity",
            "a transaction is split at " POSITION_FORMAT " after %" PRId64
            " ms, with %zu bytes of cleanup entries",
            POSITION_ARGS(position), age_us / MS, identity->cleanup_bytes);
}

void checker_handle_send(struct process_history *identity, const struct model_record *record)
{
    identity->producer_bytes += record->size_bytes + PRODUCER_OVERHEAD_BYTES;
    if (record->kind == RECORD_CHECKPOINT) {
        verify_split_reason(identity, record->checkpoint.position);
        identity->first_row_us = 0;
        return;
    }
    size_t index = record->event_index;
    REQUIRE(scenario->is_exactly_once || index >= identity->acknowledged_prefix_count, "duplicates",
            "event %zu was sent again, although it and all earlier events were acknowledged",
            index);
    if (record->kind == RECORD_DEAD_LETTER) {
        const struct event_spec *event = &scenario->events[index];
        REQUIRE(event->is_bad || (scenario->missing_topic_timeout_ms > 0 &&
                                  checker.was_topic_missing[event->topic_index]),
                "loss", "valid event %zu was dead-lettered", index);
        if (!event->is_bad && !identity->may_be_skipped[index] && record->chunk_number == 1)
            identity->queued_bytes -= (int64_t)event->record_bytes;
        return;
    }
    REQUIRE(!identity->is_sent[index], "duplicates", "one producer was given event %zu twice",
            index);
    identity->is_sent[index] = true;
    if (!scenario->events[index].is_bad && !identity->may_be_skipped[index])
        identity->queued_bytes -= (int64_t)record->size_bytes;
}

void checker_handle_ack(struct process_history *identity, const struct model_record *record)
{
    identity->producer_bytes -= record->size_bytes + PRODUCER_OVERHEAD_BYTES;
    /* A deferred acknowledgement, as that of a dead letter is, is discarded at a failure. */
    if (record->kind == RECORD_EVENT && !checker.are_deferred_acks_allowed)
        mark_acknowledged(identity, record->event_index);
    else if (record->kind != RECORD_CHECKPOINT)
        identity->may_be_skipped[record->event_index] = true;
}

void checker_handle_producer_close(struct process_history *identity)
{
    memset(identity->is_sent, 0, sizeof(identity->is_sent));
    for (size_t i = 0; i < scenario->event_count; i++)
        identity->may_be_skipped[i] |= identity->is_acknowledged[i];
    /* Acknowledgements after a gap are forgotten, since those events may be sent again. */
    for (size_t i = identity->acknowledged_prefix_count; i < scenario->event_count; i++)
        identity->is_acknowledged[i] = false;
    identity->queued_bytes = identity->first_row_us = 0;
    identity->producer_bytes = 0;
}

void checker_handle_bad_event_exit(void)
{
    size_t index = 0;
    while (index < scenario->event_count && !scenario->events[index].is_bad)
        index++;
    REQUIRE(index < scenario->event_count, "progress", "the relay stopped, but no event is bad");
    if (scenario->is_exactly_once)
        index = scenario->transactions[scenario->events[index].transaction_index].first_event_index;
    REQUIRE(checker.delivered_prefix_count >= index, "progress",
            "the relay stopped at a bad event before it delivered event %zu",
            checker.delivered_prefix_count);
}

/* Returns whether the chunk completes a dead letter. */
static bool add_chunk(struct event_status *status, const struct model_record *record)
{
    struct chunk_set *set = status->chunk_sets;
    while (set && set->id != record->chunk_set_id)
        set = set->next;
    if (!set) {
        set = allocate_for_run(sizeof(*set));
        *set = (struct chunk_set){.id = record->chunk_set_id, .next = status->chunk_sets};
        status->chunk_sets = set;
    }
    set->visible_chunk_bits |= UINT64_C(1) << (record->chunk_number - 1);
    if (set->visible_chunk_bits != (UINT64_C(1) << record->chunk_count) - 1)
        return false;
    set->visible_chunk_bits = 0;
    return true;
}

static void verify_key_order(const struct model_record *record)
{
    const struct event_spec *event = &scenario->events[record->event_index];
    /* Adding a partition moves keys, which the order guarantee excludes. */
    if (!event->key.data || get_time_us() >= scenario->topics[event->topic_index].growth_us)
        return;
    struct key_status *key = &checker.keys[event->topic_index][event->key_index];
    REQUIRE(!key->has_event || key->partition == record->partition, "order",
            "key %s is in partitions %d and %d", event->key.data, key->partition,
            record->partition);
    REQUIRE(!key->has_event || key->last_event_index < record->event_index, "order",
            "event %zu first appears after event %zu, which has the same key", record->event_index,
            key->last_event_index);
    *key = (struct key_status){
        .has_event = true, .last_event_index = record->event_index, .partition = record->partition};
}

void checker_handle_visible_record(const struct model_record *record)
{
    if (record->kind == RECORD_CHECKPOINT)
        return;
    struct event_status *status = &checker.events[record->event_index];
    if (record->kind == RECORD_DEAD_LETTER && !add_chunk(status, record))
        return;
    if (status->copy_count++ > 0) {
        REQUIRE(!scenario->is_exactly_once, "duplicates", "event %zu was committed twice",
                record->event_index);
        REQUIRE(checker.are_duplicates_allowed, "duplicates",
                "event %zu was written twice with no producer failure, restart or takeover",
                record->event_index);
        return;
    }
    if (record->kind == RECORD_EVENT)
        verify_key_order(record);
    checker.delivered_count++;
    while (checker.delivered_prefix_count < scenario->event_count &&
           checker.events[checker.delivered_prefix_count].copy_count > 0)
        checker.delivered_prefix_count++;
}

/* The number of events up to `position` in the first `transaction_count` transactions. */
static size_t count_events_up_to(struct position position, size_t transaction_count)
{
    size_t count = 0;
    while (count <= scenario->event_count &&
           scenario->events[count].transaction_index < transaction_count &&
           !position_is_before(position, scenario->events[count].position))
        count++;
    return count;
}

static void verify_atomicity(size_t previous_count)
{
    size_t count = checker.delivered_count;
    if (count == previous_count || scenario->events[count].position.ordinal == 1)
        return;
    size_t index = scenario->events[count].transaction_index;
    REQUIRE(checker.is_split_logged[index], "atomicity",
            "transaction %zu was committed only up to event %zu, with no warning", index,
            count - 1);
}

void checker_handle_commit(const struct resume_point *checkpoint)
{
    REQUIRE(checker.delivered_count == checker.delivered_prefix_count, "atomicity",
            "later events were committed without event %zu", checker.delivered_prefix_count);
    verify_atomicity(checker.committed_count);
    checker.committed_count = checker.delivered_count;
    if (checkpoint->system_id == 0)
        return;
    size_t transaction_count = scenario->transaction_count;
    if (checkpoint->timeline == 1 && scenario->failover_index < transaction_count)
        transaction_count = scenario->failover_index;
    size_t covered_count = count_events_up_to(checkpoint->position, transaction_count);
    REQUIRE(covered_count == checker.delivered_count,
            covered_count > checker.delivered_count ? "loss" : "duplicates",
            "checkpoint " POSITION_FORMAT " covers %zu events, but %zu are committed",
            POSITION_ARGS(checkpoint->position), covered_count, checker.delivered_count);
}

void checker_handle_confirmation(lsn_t lsn, size_t transaction_count)
{
    size_t count = count_events_up_to(position_from_boundary(lsn), transaction_count);
    REQUIRE(count <= checker.delivered_prefix_count, "loss",
            "the confirmed LSN " LSN_FORMAT " passes event %zu, which is not delivered",
            LSN_ARGS(lsn), checker.delivered_prefix_count);
    for (size_t i = 0; scenario->has_cleanup && i < count; i++)
        REQUIRE(checker.events[i].is_cleaned_up || !scenario->events[i].is_stored, "cleanup",
                "the confirmed LSN " LSN_FORMAT " passes event %zu, whose row is not cleaned up",
                LSN_ARGS(lsn), i);
}

void checker_handle_cleanup(size_t event_index)
{
    REQUIRE(checker.events[event_index].copy_count > 0, "loss",
            "the row of event %zu was cleaned up before the event was delivered", event_index);
    checker.events[event_index].is_cleaned_up = true;
}
