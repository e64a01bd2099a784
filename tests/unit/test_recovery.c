#include "unit.h"
#include "walpost/policy/partition_queues.h"
#include "walpost/policy/recovery.h"
#include "walpost/util/memory.h"

DEFINE_AUTO(recovery, struct recovery *, recovery_free)
DEFINE_AUTO(ack_tracker, struct ack_tracker *, ack_tracker_free)

static constexpr int64_t COMMIT_TIME_US = 77;

static struct position make_position(uint64_t ordinal)
{
    return (struct position){.lsn = 100, .ordinal = ordinal};
}

static void record_progress(struct recovery *recovery, uint64_t acknowledged, uint64_t committed)
{
    recovery_record_progress(recovery, make_position(acknowledged), make_position(committed));
}

static const char *get_reason(const struct recovery *recovery, uint64_t ordinal)
{
    return recovery_get_rejection_reason(recovery, make_position(ordinal));
}

/* Returns the sequence number of the first event. */
static uint64_t add_events(struct ack_tracker *tracker, struct topic *topic, uint64_t first_ordinal,
                           uint64_t last_ordinal)
{
    uint64_t sequence_number = 0;
    for (uint64_t ordinal = first_ordinal; ordinal <= last_ordinal; ordinal++) {
        const struct tracked_record record = {.position = make_position(ordinal),
                                              .commit_time_us = COMMIT_TIME_US,
                                              .topic = topic,
                                              .is_event = true};
        sequence_number = ack_tracker_add_record(tracker, &record, true);
    }
    return sequence_number - (last_ordinal - first_ordinal);
}

/* For the first events of a tracker, whose sequence numbers are their ordinals minus 1. */
static void fail_batch(struct recovery *recovery, enum produce_error error_code,
                       uint64_t first_ordinal, uint64_t last_ordinal)
{
    const struct delivery_failure failure = {.position = make_position(first_ordinal),
                                             .batch = {.first_sequence_number = first_ordinal - 1,
                                                       .last_sequence_number = last_ordinal - 1,
                                                       .error_code = error_code,
                                                       .batch_bytes = 4000},
                                             .reason = "reason"};
    recovery_record_failure(recovery, &failure);
}

static bool is_skipped(const struct recovery *recovery, uint64_t ordinal)
{
    return recovery_should_skip_event(recovery, make_position(ordinal), COMMIT_TIME_US);
}

static void the_first_failed_record_is_isolated_until_acknowledged(void **)
{
    AUTO(recovery) struct recovery *recovery = recovery_new(nullptr, false);
    assert_false(recovery_needs_isolation(recovery, make_position(5)));
    recovery_record_failure(recovery, &(struct delivery_failure){.position = make_position(5)});
    record_progress(recovery, 4, 4);
    assert_false(recovery_needs_isolation(recovery, make_position(4)));
    assert_true(recovery_needs_isolation(recovery, make_position(5)));
    assert_false(recovery_needs_isolation_in_transaction(recovery, 99));
    assert_true(recovery_needs_isolation_in_transaction(recovery, 100));
    record_progress(recovery, 5, 4);
    assert_false(recovery_needs_isolation(recovery, make_position(6)));
}

static void failures_count_until_the_failed_record_is_committed(void **)
{
    AUTO(recovery) struct recovery *recovery = recovery_new(nullptr, false);
    for (unsigned attempt = 1; attempt <= 3; attempt++) {
        recovery_record_failure(recovery, &(struct delivery_failure){.position = make_position(5)});
        record_progress(recovery, 9, 4);
        assert_int_equal(recovery_get_failure_count(recovery), attempt);
        assert_true(recovery_has_uncommitted_failure(recovery));
    }
    record_progress(recovery, 9, 5);
    assert_int_equal(recovery_get_failure_count(recovery), 0);
    assert_false(recovery_has_uncommitted_failure(recovery));
}

static void only_a_record_rejected_alone_is_a_bad_event(void **)
{
    for (enum produce_error code = PRODUCE_ERROR_OTHER; code <= PRODUCE_ERROR_INVALID_RECORD;
         code++) {
        struct topic topic = {};
        AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
        AUTO(recovery) struct recovery *recovery = recovery_new(tracker, false);
        add_events(tracker, &topic, 1, 100);
        fail_batch(recovery, code, 5, 6);
        assert_null(get_reason(recovery, 5));
        fail_batch(recovery, code, 5, 5);
        bool is_bad_event = code != PRODUCE_ERROR_OTHER;
        assert_bytes(bytes_from_string(get_reason(recovery, 5)), is_bad_event ? "reason" : nullptr);
        assert_int_equal(recovery_get_failure_count(recovery), is_bad_event ? 0 : 2);
        assert_int_equal(topic.max_batch_bytes, code == PRODUCE_ERROR_TOO_LARGE ? 2000 : 0);
    }
}

static void a_rejected_batch_is_resent_in_at_most_32_groups(void **)
{
    struct topic topic = {};
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    AUTO(recovery) struct recovery *recovery = recovery_new(tracker, false);
    add_events(tracker, &topic, 1, 100);
    fail_batch(recovery, PRODUCE_ERROR_INVALID_RECORD, 11, 74);
    ack_tracker_reset_to_committed(tracker);
    for (uint64_t ordinal = 1; ordinal <= 100; ordinal++) {
        assert_int_equal(recovery_has_barrier(recovery, make_position(ordinal)),
                         ordinal >= 11 && ordinal <= 75 && ordinal % 2 == 1);
        add_events(tracker, &topic, ordinal, ordinal);
    }
}

static void events_acknowledged_after_a_rejected_one_are_skipped(void **)
{
    struct topic topic = {};
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    AUTO(recovery) struct recovery *recovery = recovery_new(tracker, false);
    add_events(tracker, &topic, 1, 100);
    ack_tracker_acknowledge_record(tracker, 8);
    fail_batch(recovery, PRODUCE_ERROR_OTHER, 1, 2);
    assert_false(is_skipped(recovery, 9));
    fail_batch(recovery, PRODUCE_ERROR_INVALID_RECORD, 1, 2);
    for (uint64_t ordinal = 1; ordinal <= 100; ordinal++)
        assert_int_equal(is_skipped(recovery, ordinal), ordinal == 9);
    assert_false(recovery_should_skip_event(recovery, make_position(9), COMMIT_TIME_US + 1));
    record_progress(recovery, 9, 9);
    assert_false(is_skipped(recovery, 9));
}

static void a_dry_run_skips_the_acknowledged_prefix(void **)
{
    struct topic topic = {};
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    AUTO(recovery) struct recovery *recovery = recovery_new(tracker, true);
    add_events(tracker, &topic, 1, 100);
    for (uint64_t sequence_number = 0; sequence_number < 50; sequence_number++)
        ack_tracker_acknowledge_record(tracker, sequence_number);
    fail_batch(recovery, PRODUCE_ERROR_INVALID_RECORD, 51, 51);
    for (uint64_t ordinal = 1; ordinal <= 100; ordinal++)
        assert_int_equal(is_skipped(recovery, ordinal), ordinal <= 50);
    recovery_end_dry_run(recovery);
    assert_false(is_skipped(recovery, 1));
}

static void a_rejection_is_kept_until_its_event_is_committed(void **)
{
    struct topic topic = {};
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    AUTO(recovery) struct recovery *recovery = recovery_new(tracker, false);
    add_events(tracker, &topic, 1, 100);
    for (const char *digit = "7395"; *digit; digit++)
        fail_batch(recovery, PRODUCE_ERROR_INVALID_RECORD, (uint64_t)(*digit - '0'),
                   (uint64_t)(*digit - '0'));
    record_progress(recovery, 9, 2);
    assert_non_null(get_reason(recovery, 3));
    assert_null(get_reason(recovery, 4));
    record_progress(recovery, 9, 5);
    assert_null(get_reason(recovery, 5));
    assert_non_null(get_reason(recovery, 7));
    assert_non_null(get_reason(recovery, 9));
    record_progress(recovery, 9, 9);
    assert_null(get_reason(recovery, 7));
    assert_null(get_reason(recovery, 9));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_failed_record_is_isolated_until_acknowledged),
        cmocka_unit_test(failures_count_until_the_failed_record_is_committed),
        cmocka_unit_test(only_a_record_rejected_alone_is_a_bad_event),
        cmocka_unit_test(a_rejected_batch_is_resent_in_at_most_32_groups),
        cmocka_unit_test(events_acknowledged_after_a_rejected_one_are_skipped),
        cmocka_unit_test(a_dry_run_skips_the_acknowledged_prefix),
        cmocka_unit_test(a_rejection_is_kept_until_its_event_is_committed),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
