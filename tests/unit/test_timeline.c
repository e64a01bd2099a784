/* Validation of a resume point against the server's timeline history. */
#include "unit.h"
#include "walpost/policy/timeline.h"

static char timeline_history[] =
    "1\t0/200\tno recovery target specified\n\n# note\n3\t0/500\tbefore 2\n";
static const struct server_identity identity = {
    .system_id = 7, .timeline = 4, .wal_end = 0x900, timeline_history};

static lsn_t get_valid_limit(struct resume_point resume_point)
{
    struct position limit;
    struct error err;
    assert_true(timeline_find_valid_limit(&identity, &resume_point, &limit, &err));
    assert_int_equal(limit.ordinal, 0);
    return limit.lsn;
}

static void expect_gap(const struct server_identity *server, struct resume_point resume_point,
                       const char *words)
{
    struct position limit;
    struct error err;
    assert_false(timeline_find_valid_limit(server, &resume_point, &limit, &err));
    assert_int_equal(err.kind, ERROR_GAP);
    assert_non_null(strstr(err.message, words));
}

static struct resume_point make_resume_point(uint64_t system_id, uint32_t timeline, lsn_t lsn,
                                             lsn_t last_event_lsn)
{
    return (struct resume_point){.system_id = system_id,
                                 .timeline = timeline,
                                 .position = position_from_boundary(lsn),
                                 .last_event_lsn = last_event_lsn};
}

static void a_resume_point_is_valid_on_its_timeline_unless_the_wal_is_shorter(void **)
{
    assert_int_equal(get_valid_limit((struct resume_point){}), UINT64_MAX);
    assert_int_equal(get_valid_limit(make_resume_point(7, 4, 0x900, 0x8F0)), UINT64_MAX);
    expect_gap(&identity, make_resume_point(7, 4, 0x901, 0),
               "ends at 0/900, but walpost had reached 0/901");
    expect_gap(&identity, make_resume_point(7, 4, 0x100, 0x910), "had reached 0/910");
    expect_gap(&identity, make_resume_point(8, 4, 0x100, 0), "another cluster");
}

static void only_an_event_beyond_a_timeline_switch_is_a_gap(void **)
{
    assert_int_equal(get_valid_limit(make_resume_point(7, 1, 0x100, 0xF0)), 0x200);
    assert_int_equal(get_valid_limit(make_resume_point(7, 3, 0xA00, 0x4FF)), 0x500);
    expect_gap(&identity, make_resume_point(7, 3, 0xA00, 0x500),
               "rewound to 0/500 (timeline 4), but events up to 0/500 were sent");
}

static void a_timeline_that_is_no_ancestor_is_a_gap(void **)
{
    expect_gap(&identity, make_resume_point(7, 2, 0x100, 0),
               "timeline 4 does not descend from timeline 2");
    expect_gap(&identity, make_resume_point(7, 5, 0x100, 0), "does not descend");
    expect_gap(&(struct server_identity){7, 2, 0x900, nullptr}, make_resume_point(7, 1, 0x100, 0),
               "does not descend");
}

static void a_slot_may_be_at_its_checkpoint_but_not_past_it_or_a_timeline_switch(void **)
{
    const struct resume_point checkpoint = make_resume_point(7, 3, 0xA00, 0x4FF);
    struct slot_state slot = {.name = "s", .confirmed_lsn = 0x500};
    struct position resume;
    struct error err;
    assert_true(timeline_find_resume_position(&identity, &checkpoint, &slot, &resume, &err));
    assert_int_equal(resume.lsn, 0x500);

    slot.confirmed_lsn++;
    assert_false(timeline_find_resume_position(&identity, &checkpoint, &slot, &resume, &err));
    assert_non_null(strstr(err.message, "is at 0/501, but Kafka's checkpoint is at 0/500"));
    slot.has_diverged = true;
    assert_false(timeline_find_resume_position(&identity, &checkpoint, &slot, &resume, &err));
    assert_non_null(strstr(err.message, "has other events"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_resume_point_is_valid_on_its_timeline_unless_the_wal_is_shorter),
        cmocka_unit_test(only_an_event_beyond_a_timeline_switch_is_a_gap),
        cmocka_unit_test(a_timeline_that_is_no_ancestor_is_a_gap),
        cmocka_unit_test(a_slot_may_be_at_its_checkpoint_but_not_past_it_or_a_timeline_switch),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
