/* Parsing of LSNs and ordering of positions. */
#include "unit.h"
#include "walpost/model/position.h"
#include "walpost/util/string.h"

static void an_lsn_is_read_as_postgres_writes_it(void **)
{
    assert_int_equal(lsn_parse("16/B374d848"), 0x16B374D848);
    assert_int_equal(lsn_parse("FFFFFFFF/FFFFFFFF"), UINT64_MAX);
    static const char *const invalid_inputs[] = {"",      "1",    "1/",          "/1",
                                                 "1/2/3", " 1/2", "1/2 ",        "-1/2",
                                                 "0x1/2", "1/G",  "100000000/1", "1/100000000"};
    for (size_t i = 0; i < ARRAY_LENGTH(invalid_inputs); i++)
        assert_int_equal(lsn_parse(invalid_inputs[i]), 0);
    AUTO(string)
    char *text =
        string_format(POSITION_FORMAT, POSITION_ARGS(((struct position){0x1600000A48, 3})));
    assert_string_equal(text, "16/A48:3");
}

static void a_commit_boundary_precedes_the_transaction_that_starts_at_it(void **)
{
    const struct position ordered[] = {
        {0, 0}, {9, 1}, {9, UINT64_MAX}, position_from_boundary(10), {10, 1}};
    for (size_t a = 0; a < ARRAY_LENGTH(ordered); a++) {
        for (size_t b = 0; b < ARRAY_LENGTH(ordered); b++) {
            assert_int_equal(position_is_before(ordered[a], ordered[b]), a < b);
            assert_int_equal(position_equal(ordered[a], ordered[b]), a == b);
            assert_true(
                position_equal(position_min(ordered[a], ordered[b]), ordered[a < b ? a : b]));
            assert_true(
                position_equal(position_max(ordered[a], ordered[b]), ordered[a < b ? b : a]));
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_lsn_is_read_as_postgres_writes_it),
        cmocka_unit_test(a_commit_boundary_precedes_the_transaction_that_starts_at_it),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
