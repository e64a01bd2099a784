/* Visibility of transactions in a snapshot. */
#include "unit.h"
#include "walpost/protocol/snapshot.h"

/* `expected` has a character for each xid from `first_xid`: 's' if it is visible. */
static void expect_visibility(const char *text, uint32_t first_xid, const char *expected)
{
    struct snapshot snapshot = {};
    snapshot_parse(&snapshot, "1:99:5,6");
    snapshot_parse(&snapshot, text);
    for (uint32_t i = 0; expected[i]; i++)
        assert_int_equal(snapshot_is_xid_visible(&snapshot, first_xid + i), expected[i] == 's');
    snapshot_deinit(&snapshot);
}

static void completed_transactions_are_visible(void **)
{
    expect_visibility("10:15:10,13", 9, "s-ss-s--");
    expect_visibility("7:7:", 5, "ss--");
    expect_visibility("4294967294:4294967302:4294967294,4294967300", 4294967293, "s-sssss-s--");
    expect_visibility("12884901898:12884901900:12884901898", 9, "s-s-");
}

static void nothing_is_visible_in_a_malformed_snapshot(void **)
{
    assert_false(snapshot_is_xid_visible(&(struct snapshot){}, UINT32_MAX));
    expect_visibility("", 1, "--");
    expect_visibility("10:15", 1, "--");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(completed_transactions_are_visible),
        cmocka_unit_test(nothing_is_visible_in_a_malformed_snapshot),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
