/* Verification against a checkpoint that was written without a transaction. */
#include "unit.h"
#include "walpost/policy/checkpoint_verifier.h"

static const struct server_identity identity = {.system_id = 7, .timeline = 1, .wal_end = 0x900};

/* The slot is at 0x100 and the checkpoint at 0x500. The stream has at most one event. */
static enum verifier_state verify_stream(lsn_t last_event_lsn, lsn_t observed_from_lsn,
                                         lsn_t streamed_event_lsn)
{
    const struct resume_point checkpoint = {.system_id = 7,
                                            .timeline = 1,
                                            .position = {.lsn = 0x500},
                                            .last_event_lsn = last_event_lsn,
                                            .observed_from_lsn = observed_from_lsn};
    const struct slot_description slot = {.name = "slot",
                                          .identity = &identity,
                                          .confirmed_lsn = 0x100,
                                          .stream_start = {.lsn = 0x100}};
    struct checkpoint_verifier *verifier = checkpoint_verifier_new();
    struct position position;
    struct error err;
    assert_int_equal(checkpoint_verifier_start(verifier, &checkpoint, &slot, &position, &err),
                     CHECKPOINT_VALID);
    assert_true(checkpoint_verifier_get_confirm_limit(verifier) < 0x900);
    if (streamed_event_lsn == 0 ||
        checkpoint_verifier_verify_position(verifier, (struct position){streamed_event_lsn, 1}))
        (void)checkpoint_verifier_verify_position(verifier, position_from_boundary(0x900));
    enum verifier_state state = checkpoint_verifier_get_state(verifier);
    checkpoint_verifier_free(verifier);
    return state;
}

static void a_last_event_beyond_the_position_must_be_in_the_stream(void **)
{
    assert_int_equal(verify_stream(0x600, 0x100, 0x600), VERIFIER_IDLE);
    assert_int_equal(verify_stream(0x600, 0x100, 0x580), VERIFIER_MISMATCH);
    assert_int_equal(verify_stream(0x600, 0x100, 0), VERIFIER_MISMATCH);
}

static void only_the_observed_range_must_have_no_event(void **)
{
    assert_int_equal(verify_stream(0, 0x300, 0x2FF), VERIFIER_IDLE);
    assert_int_equal(verify_stream(0, 0x300, 0x300), VERIFIER_MISMATCH);
    assert_int_equal(verify_stream(0, 0x300, 0x500), VERIFIER_IDLE);
    assert_int_equal(verify_stream(0x200, 0x300, 0x280), VERIFIER_IDLE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_last_event_beyond_the_position_must_be_in_the_stream),
        cmocka_unit_test(only_the_observed_range_must_have_no_event),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
