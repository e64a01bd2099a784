/* When a Kafka transaction ends. tests/simulation checks that any such schedule is safe. */
#include "unit.h"
#include "walpost/policy/transaction_state.h"

static constexpr int64_t START_US = 1'000'000;
static constexpr int64_t TIMEOUT_US = 60'000'000;

struct fixture {
    struct transaction_state *state;
    struct watermarks watermarks;
    struct transaction_inputs inputs;
};

static struct transaction_action send_event(struct fixture *fixture,
                                            enum transaction_event_type type, int64_t age_us)
{
    const struct transaction_event event = {.type = type,
                                            .has_checkpoint = true,
                                            .now_us = START_US + age_us,
                                            .inputs = &fixture->inputs,
                                            .commit_lsn = 100,
                                            .timeout_us = TIMEOUT_US};
    return transaction_state_handle_event(fixture->state, &event);
}

#define assert_action(fixture, event, age_us, action)                                              \
    assert_int_equal(send_event(fixture, TRANSACTION_EVENT_##event, age_us).type,                  \
                     TRANSACTION_ACTION_##action)

static void send_first_row(struct fixture *fixture)
{
    assert_action(fixture, ROW_OFFERED, 0, ADMIT_ROW);
    send_event(fixture, TRANSACTION_EVENT_ROW_SENT, 0);
    fixture->watermarks.received = (struct position){.lsn = 100, .ordinal = 1};
}

static void receive_boundary(struct fixture *fixture)
{
    fixture->watermarks.received = (struct position){.lsn = 116};
}

static int create_fixture(void **state)
{
    struct fixture *fixture = *state = memory_new(1, sizeof(*fixture));
    fixture->state = transaction_state_new();
    fixture->inputs =
        (struct transaction_inputs){.watermarks = &fixture->watermarks, .buffer_limit_bytes = 1000};
    send_event(fixture, TRANSACTION_EVENT_FENCED, 0);
    return 0;
}

static int free_fixture(void **state)
{
    struct fixture *fixture = *state;
    transaction_state_free(fixture->state);
    free(fixture);
    return 0;
}

static void with_an_idle_source_it_ends_after_850_us(void **state)
{
    send_first_row(*state);
    receive_boundary(*state);
    struct transaction_action action = send_event(*state, TRANSACTION_EVENT_STEP, 849);
    assert_int_equal(action.type, TRANSACTION_ACTION_STEP_AT);
    assert_int_equal(action.deadline_us, START_US + 850);
    assert_action(*state, STEP, 850, SEND_CHECKPOINT);
}

static void with_a_backlog_it_lasts_for_the_batch_delay_or_250_ms(void **state)
{
    struct fixture *fixture = *state;
    fixture->inputs.has_backlog = true;
    send_first_row(fixture);
    receive_boundary(fixture);
    assert_action(fixture, STEP, 249'999, NONE);
    fixture->inputs.max_batch_delay_us = 600'000;
    assert_action(fixture, STEP, 599'999, NONE);
    assert_action(fixture, STEP, 600'000, SEND_CHECKPOINT);
}

static void with_no_event_it_ends_after_2_s_if_the_wal_has_advanced(void **state)
{
    assert_action(*state, STEP, 2'000'000, NONE);
    receive_boundary(*state);
    assert_action(*state, STEP, 1'999'999, NONE);
    assert_action(*state, STEP, 2'000'000, SEND_CHECKPOINT);
}

static void a_drain_ends_it_at_the_next_boundary(void **state)
{
    struct fixture *fixture = *state;
    fixture->inputs.is_draining = true;
    send_first_row(fixture);
    assert_action(fixture, STEP, 0, NONE);
    receive_boundary(fixture);
    assert_action(fixture, STEP, 0, SEND_CHECKPOINT);
}

static void a_postgres_transaction_is_split_at_half_of_the_timeout(void **state)
{
    send_first_row(*state);
    assert_action(*state, ROW_OFFERED, TIMEOUT_US / 2 - 1, ADMIT_ROW);
    assert_action(*state, ROW_OFFERED, TIMEOUT_US / 2, SPLIT_FOR_TIMEOUT);
}

static void after_a_stall_it_is_aborted_instead_of_split(void **state)
{
    send_first_row(*state);
    send_event(*state, TRANSACTION_EVENT_KAFKA_STALLED, 0);
    assert_action(*state, ROW_OFFERED, TIMEOUT_US / 2, ABORT);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, create_fixture, free_fixture)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(with_an_idle_source_it_ends_after_850_us),
        TEST(with_a_backlog_it_lasts_for_the_batch_delay_or_250_ms),
        TEST(with_no_event_it_ends_after_2_s_if_the_wal_has_advanced),
        TEST(a_drain_ends_it_at_the_next_boundary),
        TEST(a_postgres_transaction_is_split_at_half_of_the_timeout),
        TEST(after_a_stall_it_is_aborted_instead_of_split),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
