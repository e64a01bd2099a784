#include "walpost/policy/read_pacer.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static constexpr int64_t HOUR_US = 2'000'000'000;
static constexpr int64_t STEP_US = 10;
static constexpr int MESSAGE_BYTES = 400;

/* A walsender `lag_us` behind its commits, whose socket holds `room_us` of what it sends. */
static int64_t get_steady_delay_us(int64_t lag_us, int64_t room_us)
{
    struct read_pacer pacer = {};
    int64_t now_us = HOUR_US;
    int64_t nap_us = 0;
    for (int cycle = 0; cycle < 100; cycle++) {
        int64_t length_us = nap_us ? nap_us : 10000;
        for (int64_t at_us = STEP_US; at_us <= length_us && at_us <= room_us; at_us += STEP_US)
            read_pacer_record_message(&pacer, MESSAGE_BYTES, now_us + at_us,
                                      now_us + at_us - lag_us);
        now_us += length_us + STEP_US;
        read_pacer_record_message(&pacer, MESSAGE_BYTES, now_us, now_us - lag_us);
        nap_us = read_pacer_next_delay_us(&pacer, now_us);
    }
    return nap_us;
}

static void a_live_stream_gets_no_read_delay(void **)
{
    assert_int_equal(get_steady_delay_us(5000, HOUR_US), 0);
}

static void a_lagging_walsender_gets_long_read_delays(void **)
{
    assert_int_equal(get_steady_delay_us(HOUR_US / 2, HOUR_US), 40000);
}

static void read_delays_shrink_to_the_socket_capacity(void **)
{
    assert_in_range(get_steady_delay_us(HOUR_US / 2, 5000), 5000, 10000);
}

static void a_low_rate_stream_gets_no_read_delay_at_any_lag(void **)
{
    assert_int_equal(get_steady_delay_us(HOUR_US / 2, 5 * STEP_US / 2), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_live_stream_gets_no_read_delay),
        cmocka_unit_test(a_lagging_walsender_gets_long_read_delays),
        cmocka_unit_test(read_delays_shrink_to_the_socket_capacity),
        cmocka_unit_test(a_low_rate_stream_gets_no_read_delay_at_any_lag),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
