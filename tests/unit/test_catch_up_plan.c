#include "unit.h"
#include "walpost/policy/catch_up_plan.h"

static constexpr uint64_t MB = UINT64_C(1) << 20;
static constexpr uint64_t START = 4096 * MB;

static const struct stream_stats one_row = {3, 420, 600};
static const struct stream_stats many_rows = {102, 37000, 56000};
static const struct stream_stats wide_rows = {102, 110000, 130000};

static struct catch_up_backlog build_backlog(struct stream_stats recent, uint64_t reread,
                                             uint64_t left)
{
    return (struct catch_up_backlog){START - reread, START, START + left, 64 * MB,
                                     recent,         false, true};
}

static void assert_range(struct catch_up_backlog backlog, uint64_t length)
{
    const char *reason;
    assert_int_equal(catch_up_plan_next_range(&backlog, &reason), START + length);
    assert_null(reason);
}

static void assert_streams(struct catch_up_backlog backlog, const char *words)
{
    const char *reason;
    assert_int_equal(catch_up_plan_next_range(&backlog, &reason), 0);
    assert_non_null(strstr(reason, words));
}

static void a_range_grows_with_the_reread_size_within_limits(void **)
{
    assert_range(build_backlog(one_row, 0, 2000 * MB), 32 * MB);
    assert_range(build_backlog(one_row, 25 * MB, 2000 * MB), 100 * MB);
    assert_range(build_backlog(one_row, 900 * MB, 2000 * MB), 256 * MB);
}

static void the_last_range_ends_at_max_readable_lsn_with_no_short_remainder(void **)
{
    assert_range(build_backlog(one_row, 0, 10 * MB), 10 * MB);
    assert_range(build_backlog(one_row, 0, 39 * MB), 39 * MB);
    const struct catch_up_backlog near = build_backlog(wide_rows, 0, MB);
    const char *reason = "";
    assert_int_equal(catch_up_plan_next_range(&near, &reason), 0);
    assert_null(reason);
}

static void the_first_range_is_shortened_so_that_the_last_has_full_length(void **)
{
    for (uint64_t left = 64 * MB; left <= 320 * MB; left += MB) {
        struct catch_up_backlog backlog = build_backlog(one_row, 2 * MB, left);
        uint64_t reread = 0;
        const char *reason;
        backlog.has_started = false;
        for (lsn_t end_lsn; (end_lsn = catch_up_plan_next_range(&backlog, &reason));
             backlog.has_started = true) {
            assert_in_range(end_lsn - backlog.confirmed_lsn, 16 * MB,
                            backlog.has_started ? 320 * MB : 110 * MB);
            reread += backlog.confirmed_lsn - backlog.restart_lsn;
            backlog.confirmed_lsn = end_lsn;
        }
        assert_int_equal(backlog.confirmed_lsn, backlog.max_readable_lsn);
        assert_in_range(reread, 0, left / 4);
    }
}

static void the_first_range_is_at_least_the_reread_size(void **)
{
    struct catch_up_backlog backlog = build_backlog(one_row, 200 * MB, 900 * MB);
    backlog.has_started = false;
    assert_range(backlog, 256 * MB);
}

static void large_events_are_streamed_unless_tls_raises_the_send_cost(void **)
{
    struct catch_up_backlog backlog = build_backlog(wide_rows, 0, 2000 * MB);
    assert_streams(backlog, "too large");
    backlog.uses_tls = true;
    assert_range(backlog, 32 * MB);
}

static void an_outbox_that_is_a_small_part_of_the_wal_is_streamed(void **)
{
    assert_streams(build_backlog((struct stream_stats){3, 420, 50000}, 0, 2000 * MB),
                   "too far apart");
}

static void fewer_messages_allow_a_smaller_reread(void **)
{
    assert_range(build_backlog(many_rows, 200 * MB, 2000 * MB), 256 * MB);
    assert_streams(build_backlog(many_rows, 500 * MB, 2000 * MB), "too far back");
    assert_streams(build_backlog(one_row, 1100 * MB, 2000 * MB), "too far back");
}

static void a_small_cost_difference_keeps_the_current_mode(void **)
{
    struct catch_up_backlog backlog =
        build_backlog((struct stream_stats){1, 550, 750}, 0, 2000 * MB);
    assert_range(backlog, 32 * MB);
    backlog.has_started = false;
    assert_streams(backlog, "too large");
}

static void the_temp_file_limit_is_bounded_however_well_payloads_compress(void **)
{
    assert_int_equal(catch_up_plan_get_temp_file_limit(&one_row, MB), 32 * MB);
    assert_int_equal(catch_up_plan_get_temp_file_limit(&one_row, 100 * MB), 150 * MB);

    const struct stream_stats compressed = {
        .message_count = 100, .output_bytes = 40000, .wal_bytes = 10000};
    assert_range(build_backlog(compressed, 100 * MB, 2000 * MB), 64 * MB);
    assert_int_equal(catch_up_plan_get_temp_file_limit(&compressed, 64 * MB), 384 * MB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_range_grows_with_the_reread_size_within_limits),
        cmocka_unit_test(the_last_range_ends_at_max_readable_lsn_with_no_short_remainder),
        cmocka_unit_test(the_first_range_is_shortened_so_that_the_last_has_full_length),
        cmocka_unit_test(the_first_range_is_at_least_the_reread_size),
        cmocka_unit_test(large_events_are_streamed_unless_tls_raises_the_send_cost),
        cmocka_unit_test(an_outbox_that_is_a_small_part_of_the_wal_is_streamed),
        cmocka_unit_test(fewer_messages_allow_a_smaller_reread),
        cmocka_unit_test(a_small_cost_difference_keeps_the_current_mode),
        cmocka_unit_test(the_temp_file_limit_is_bounded_however_well_payloads_compress),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
