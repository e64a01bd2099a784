/* The progress messages of a catch-up. */
#include "unit.h"
#include "walpost/policy/catch_up_progress.h"
#include "walpost/util/string.h"

#define MB(count) ((lsn_t)(count) << 20)

static void expect_message(struct catch_up_progress *progress, int position_mb, int end_mb,
                           int seconds, const char *expected)
{
    AUTO(string)
    char *news =
        catch_up_progress_update(progress, MB(position_mb), MB(end_mb), seconds * INT64_C(1000000));
    assert_string_equal(news ? news : "", expected);
}

static void a_long_catch_up_is_logged_every_ten_seconds_and_at_its_end(void **)
{
    struct catch_up_progress progress = {};
    expect_message(&progress, 0, 1000, 1, "");
    expect_message(&progress, 100, 1000, 10, "");
    expect_message(&progress, 200, 1100, 11,
                   "catching up: 900 MB of WAL behind, reading 20.0 MB/s, about 90s left");
    expect_message(
        &progress, 300, 1200, 21,
        "catching up: 900 MB of WAL behind, reading 10.0 MB/s, which is no faster than it "
        "is written");
    expect_message(&progress, 1190, 1200, 22, "caught up");
    expect_message(&progress, 1200, 1200, 40, "");
}

static void a_short_lag_or_an_outage_is_no_catch_up(void **)
{
    struct catch_up_progress progress = {};
    expect_message(&progress, 0, 32, 1, "");
    expect_message(&progress, 10, 42, 20, "");
    expect_message(&progress, 10, 500, 30, "");
    expect_message(&progress, 10, 600, 45, "");
    expect_message(&progress, 20, 400, 60, ""); /* another server, with less WAL */
    expect_message(&progress, 401, 400, 61, "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_catch_up_is_logged_every_ten_seconds_and_at_its_end),
        cmocka_unit_test(a_short_lag_or_an_outage_is_no_catch_up),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
