/* The tracker's rules in isolation. tests/simulation combines them. */
#include "unit.h"
#include "walpost/policy/ack_tracker.h"
#include "walpost/util/memory.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

DEFINE_AUTO(ack_tracker, struct ack_tracker *, ack_tracker_free)

static uint64_t add_event(struct ack_tracker *tracker, lsn_t lsn, uint64_t ordinal)
{
    return ack_tracker_add_record(tracker, &(struct tracked_record){.position = {lsn, ordinal}},
                                  true);
}

static uint64_t add_chunk(struct ack_tracker *tracker, lsn_t lsn, uint64_t ordinal)
{
    return ack_tracker_add_record(tracker, &(struct tracked_record){.position = {lsn, ordinal}},
                                  false);
}

/* The memory that each unacknowledged record counts for. */
static constexpr size_t ENTRY_BYTES = 144;

static void only_the_contiguous_prefix_is_acknowledged(void **)
{
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    const struct watermarks *watermarks = ack_tracker_get_watermarks(tracker);
    uint64_t first = add_event(tracker, 100, 1), second = add_event(tracker, 100, 2);
    ack_tracker_add_boundary(tracker, position_from_boundary(110));
    uint64_t third = add_event(tracker, 200, 1);
    ack_tracker_acknowledge_record(tracker, second);
    assert_position(watermarks->acknowledged, 0, 0);
    assert_int_equal(ack_tracker_get_memory_bytes(tracker), 3 * ENTRY_BYTES);
    ack_tracker_acknowledge_record(tracker, first);
    assert_position(watermarks->acknowledged, 110, 0);
    assert_int_equal(ack_tracker_get_memory_bytes(tracker), ENTRY_BYTES);
    ack_tracker_acknowledge_record(tracker, third);
    assert_position(watermarks->acknowledged, 200, 1);
    assert_true(ack_tracker_is_empty(tracker));
}

static void a_boundary_follows_pending_records_and_never_decreases(void **)
{
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    const struct watermarks *watermarks = ack_tracker_get_watermarks(tracker);
    ack_tracker_add_boundary(tracker, position_from_boundary(50));
    ack_tracker_add_boundary(tracker, position_from_boundary(40));
    assert_position(watermarks->acknowledged, 50, 0);
    uint64_t sequence_number = add_event(tracker, 100, 1);
    for (lsn_t lsn = 101; lsn <= 1000; lsn++)
        ack_tracker_add_boundary(tracker, position_from_boundary(lsn));
    assert_position(watermarks->acknowledged, 50, 0);
    assert_int_equal(ack_tracker_get_memory_bytes(tracker), ENTRY_BYTES);
    ack_tracker_acknowledge_record(tracker, sequence_number);
    assert_position(watermarks->acknowledged, 1000, 0);
}

static void a_commit_may_start_where_the_last_one_ended(void **)
{
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    const struct watermarks *watermarks = ack_tracker_get_watermarks(tracker);
    add_event(tracker, 100, 1);
    ack_tracker_add_boundary(tracker, position_from_boundary(110));
    assert_true(watermarks_has_received(watermarks, (struct position){100, 1}));
    assert_false(watermarks_has_received(watermarks, (struct position){110, 1}));
}

static void a_chunked_event_is_acknowledged_with_its_last_chunk(void **)
{
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    const struct watermarks *watermarks = ack_tracker_get_watermarks(tracker);
    uint64_t first = add_chunk(tracker, 100, 1), second = add_chunk(tracker, 100, 1);
    assert_false(watermarks_has_received(watermarks, (struct position){100, 1}));
    ack_tracker_acknowledge_record(tracker, add_event(tracker, 100, 1));
    ack_tracker_acknowledge_record(tracker, first);
    assert_position(watermarks->acknowledged, 0, 0);
    ack_tracker_acknowledge_record(tracker, second);
    assert_position(watermarks->acknowledged, 100, 1);
}

static void sequence_numbers_stay_valid_as_the_ring_wraps_and_grows(void **)
{
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    for (uint64_t sequence_number = 0; sequence_number < 1000; sequence_number++) {
        assert_int_equal(add_event(tracker, 100, sequence_number + 1), sequence_number);
        if (sequence_number < 90)
            ack_tracker_acknowledge_record(tracker, sequence_number);
    }
    for (uint64_t sequence_number = 90; sequence_number < 1000; sequence_number++)
        assert_position(ack_tracker_get_record(tracker, sequence_number)->position, 100,
                        sequence_number + 1);
}

static void a_reset_returns_to_the_committed_watermark(void **)
{
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    const struct watermarks *watermarks = ack_tracker_get_watermarks(tracker);
    for (uint64_t ordinal = 1; ordinal <= 3; ordinal++)
        ack_tracker_acknowledge_record(tracker, add_event(tracker, 100, ordinal));
    uint64_t stale = add_event(tracker, 100, 4);
    ack_tracker_advance_committed(tracker, (struct position){100, 2});
    ack_tracker_advance_committed(tracker, position_from_boundary(100));
    ack_tracker_advance_confirmable(tracker, (struct position){100, 1});
    ack_tracker_advance_confirmable(tracker, position_from_boundary(100));
    ack_tracker_reset_to_committed(tracker);
    assert_true(ack_tracker_is_empty(tracker));
    assert_int_equal(ack_tracker_get_memory_bytes(tracker), 0);
    assert_position(watermarks->received, 100, 2);
    assert_position(watermarks->acknowledged, 100, 2);
    assert_position(watermarks->confirmable, 100, 1);
    assert_true(add_event(tracker, 100, 3) > stale);
}

static void clamping_lowers_boundaries_beyond_a_timeline_switch(void **)
{
    AUTO(ack_tracker) struct ack_tracker *tracker = ack_tracker_new();
    const struct watermarks *watermarks = ack_tracker_get_watermarks(tracker);
    uint64_t sequence_number = add_event(tracker, 100, 1);
    ack_tracker_add_boundary(tracker, position_from_boundary(900));
    ack_tracker_clamp_watermarks(tracker, position_from_boundary(500));
    assert_false(watermarks_has_received(watermarks, (struct position){500, 1}));
    ack_tracker_acknowledge_record(tracker, sequence_number);
    assert_position(watermarks->acknowledged, 500, 0);

    ack_tracker_advance_committed(tracker, watermarks->acknowledged);
    ack_tracker_advance_confirmable(tracker, watermarks->acknowledged);
    ack_tracker_clamp_watermarks(tracker, position_from_boundary(300));
    assert_position(watermarks->acknowledged, 300, 0);
    assert_position(watermarks->committed, 300, 0);
    assert_position(watermarks->confirmable, 300, 0);
}

enum misuse {
    REPEAT_EVENT,
    EXPIRED_SEQUENCE_NUMBER,
    FUTURE_SEQUENCE_NUMBER,
    REPEAT_ACK,
    EARLY_COMMIT,
    EARLY_CONFIRM
};

static void perform_misuse(enum misuse misuse)
{
    struct ack_tracker *tracker = ack_tracker_new();
    const struct watermarks *watermarks = ack_tracker_get_watermarks(tracker);
    ack_tracker_acknowledge_record(tracker, add_event(tracker, 100, 1));
    add_event(tracker, 100, 2);
    ack_tracker_acknowledge_record(tracker, add_event(tracker, 100, 3));
    if (misuse == REPEAT_EVENT)
        add_event(tracker, 100, 3);
    else if (misuse == EARLY_COMMIT)
        ack_tracker_advance_committed(tracker, watermarks->received);
    else if (misuse == EARLY_CONFIRM)
        ack_tracker_advance_confirmable(tracker, watermarks->acknowledged);
    else
        ack_tracker_acknowledge_record(tracker, misuse == EXPIRED_SEQUENCE_NUMBER ? 0
                                                : misuse == REPEAT_ACK            ? 2
                                                                                  : 3);
}

static void a_misuse_that_could_lose_events_aborts(void **)
{
    for (enum misuse misuse = REPEAT_EVENT; misuse <= EARLY_CONFIRM; misuse++) {
        pid_t child = fork();
        if (child == 0) {
            prctl(PR_SET_DUMPABLE, 0);
            close(STDERR_FILENO);
            perform_misuse(misuse);
            _exit(0);
        }
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_contiguous_prefix_is_acknowledged),
        cmocka_unit_test(a_boundary_follows_pending_records_and_never_decreases),
        cmocka_unit_test(a_commit_may_start_where_the_last_one_ended),
        cmocka_unit_test(a_chunked_event_is_acknowledged_with_its_last_chunk),
        cmocka_unit_test(sequence_numbers_stay_valid_as_the_ring_wraps_and_grows),
        cmocka_unit_test(a_reset_returns_to_the_committed_watermark),
        cmocka_unit_test(clamping_lowers_boundaries_beyond_a_timeline_switch),
        cmocka_unit_test(a_misuse_that_could_lose_events_aborts),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
