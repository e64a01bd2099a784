/* The bounds of exponential backoff. */
#include "unit.h"
#include "walpost/system/backoff.h"

#include <limits.h>

static void the_value_doubles_up_to_the_maximum(void **)
{
    assert_int_equal(backoff_compute(10, 100, 0), 10);
    assert_int_equal(backoff_compute(10, 100, 3), 80);
    assert_int_equal(backoff_compute(10, 100, 4), 100);
    assert_int_equal(backoff_compute(10, 100, UINT_MAX), 100);
}

static void the_reconnect_delay_is_zero_at_first_and_then_jittered(void **)
{
    assert_int_equal(backoff_get_delay_us(0), 0);
    int64_t first_us = backoff_get_delay_us(1);
    assert_true(first_us >= 12'500 && first_us <= 25'000);
    int64_t last_us = backoff_get_delay_us(UINT_MAX);
    assert_true(last_us >= 1'600'000 && last_us <= 3'200'000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_value_doubles_up_to_the_maximum),
        cmocka_unit_test(the_reconnect_delay_is_zero_at_first_and_then_jittered),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
