#include "unit.h"
#include "walpost/policy/partition_queues.h"
#include "walpost/util/buffer.h"

static constexpr int64_t MINUTE_US = 60'000'000;
static constexpr size_t RECORD_OVERHEAD_BYTES = 400;

struct fixture {
    struct partition_queues *queues;
    struct topic *topic;
    struct buffer calls;
    struct buffer contents; /* of the last record sent */
    const char *value_address;
};

static void log_metadata_request(void *context, struct topic *topic)
{
    buffer_printf(&((struct fixture *)context)->calls, "%s? ", topic->name);
}

static void append_bytes(struct buffer *out, struct bytes bytes)
{
    buffer_printf(out, bytes.data ? "<%.*s>" : "null", (int)bytes.size, bytes.data);
}

static void log_sent_record(void *context, struct topic *topic, int32_t partition,
                            const struct record *record, uint64_t sequence_number)
{
    struct fixture *fixture = context;
    buffer_printf(&fixture->calls, "%" PRIu64 ">%s/%d ", sequence_number, topic->name, partition);
    fixture->value_address = record->value.data;
    fixture->contents.size = 0;
    buffer_printf(&fixture->contents, "%" PRId64, record->timestamp_ms);
    append_bytes(&fixture->contents, record->key);
    append_bytes(&fixture->contents, record->value);
    for (size_t i = 0; i < record->header_count; i++) {
        append_bytes(&fixture->contents, record->headers[i].name);
        append_bytes(&fixture->contents, record->headers[i].value);
    }
}

static int32_t partition_by_digit(struct bytes key, int32_t partition_count)
{
    return key.data ? (key.data[0] - '0') % partition_count : -1;
}

#define assert_calls(fixture, expected)                                                            \
    do {                                                                                           \
        assert_string_equal(buffer_get_string(&(fixture)->calls), expected);                       \
        (fixture)->calls.size = 0;                                                                 \
    } while (0)

static int create_fixture(void **state)
{
    struct fixture *fixture = *state = memory_new(1, sizeof(*fixture));
    fixture->queues = partition_queues_new(
        &(struct partition_queues_output){.request_metadata = log_metadata_request,
                                          .send_record = log_sent_record,
                                          .partition_key = partition_by_digit,
                                          .context = fixture});
    fixture->topic = partition_queues_resolve_topic(fixture->queues, bytes_from_string("a"));
    assert_calls(fixture, "a? ");
    return 0;
}

static int free_fixture(void **state)
{
    struct fixture *fixture = *state;
    partition_queues_free(fixture->queues);
    partition_queues_free(nullptr);
    buffer_deinit(&fixture->calls);
    buffer_deinit(&fixture->contents);
    free(fixture);
    return 0;
}

static void add_record(struct fixture *fixture, const char *key, uint64_t sequence_number,
                       int64_t now_us)
{
    const struct record record = {.partition = -1, .key = bytes_from_string(key)};
    partition_queues_add_record(fixture->queues, fixture->topic, &record, sequence_number, now_us);
}

static size_t get_queued_bytes(const struct fixture *fixture)
{
    return partition_queues_get_memory_bytes(fixture->queues) -
           partition_queues_get_in_flight_bytes(fixture->queues);
}

static void acknowledge_all_partitions(struct fixture *fixture, int32_t partition_count)
{
    partition_queues_set_partition_count(fixture->queues, fixture->topic, partition_count, 0);
    for (int32_t i = 0; i < partition_count; i++)
        assert_true(partition_queues_handle_batch_ack(fixture->queues, fixture->topic, i, 0, 0));
}

static void metadata_is_requested_once_for_each_topic(void **state)
{
    struct fixture *fixture = *state;
    assert_ptr_equal(partition_queues_resolve_topic(fixture->queues, (struct bytes){"ab", 1}),
                     fixture->topic);
    assert_ptr_not_equal(partition_queues_resolve_topic(fixture->queues, bytes_from_string("ab")),
                         fixture->topic);
    assert_calls(fixture, "ab? ");
}

static void each_partition_sends_one_record_until_its_first_ack(void **state)
{
    struct fixture *fixture = *state;
    for (uint64_t sequence_number = 0; sequence_number < 5; sequence_number++)
        add_record(fixture, sequence_number % 2 ? "1" : "0", sequence_number, 0);
    assert_calls(fixture, "");
    partition_queues_set_partition_count(fixture->queues, fixture->topic, 2, 0);
    add_record(fixture, "0", 5, 0);
    assert_calls(fixture, "0>a/0 1>a/1 ");
    assert_in_range(get_queued_bytes(fixture), 4 * RECORD_OVERHEAD_BYTES,
                    5 * RECORD_OVERHEAD_BYTES);
    assert_true(partition_queues_handle_batch_ack(fixture->queues, fixture->topic, 0, 0, 0));
    add_record(fixture, "1", 6, 0);
    add_record(fixture, "0", 7, 0);
    assert_calls(fixture, "2>a/0 4>a/0 5>a/0 7>a/0 ");
    assert_true(partition_queues_handle_batch_ack(fixture->queues, fixture->topic, 1, 0, 0));
    assert_calls(fixture, "3>a/1 6>a/1 ");
    assert_int_equal(get_queued_bytes(fixture), 0);
}

static void an_idle_partition_needs_a_first_ack_again(void **state)
{
    struct fixture *fixture = *state;
    acknowledge_all_partitions(fixture, 1);
    for (uint64_t sequence_number = 0; sequence_number < 4; sequence_number++)
        add_record(fixture, "0", sequence_number, MINUTE_US - (sequence_number < 2));
    assert_calls(fixture, "0>a/0 1>a/0 2>a/0 ");
}

static void a_record_is_copied_only_if_it_is_queued(void **state)
{
    struct fixture *fixture = *state;
    char text[] = "0name";
    struct header headers[] = {{{text + 1, 4}, {text, 1}}, {{text + 1, 1}, {}}};
    const struct record record = {.partition = -1,
                                  .timestamp_ms = 9,
                                  .key = {text, 2},
                                  .value = {text, 0},
                                  .headers = headers,
                                  .header_count = 2};
    partition_queues_add_record(fixture->queues, fixture->topic, &record, 0, 0);
    memset(text, '1', sizeof(text));
    headers[1] = headers[0];
    acknowledge_all_partitions(fixture, 1);
    assert_string_equal(buffer_get_string(&fixture->contents), "9<0n><><name><0><n>null");
    partition_queues_add_record(fixture->queues, fixture->topic, &record, 1, 0);
    assert_ptr_equal(fixture->value_address, text);
}

static void an_explicit_partition_overrides_the_key(void **state)
{
    struct fixture *fixture = *state;
    partition_queues_add_record(fixture->queues, fixture->topic,
                                &(struct record){.partition = 2, .key = bytes_from_string("1")}, 0,
                                0);
    acknowledge_all_partitions(fixture, 3);
    assert_calls(fixture, "0>a/2 ");
}

static void keyless_records_use_a_sticky_partition(void **state)
{
    struct fixture *fixture = *state;
    static const char value[6000];
    const struct record record = {.partition = -1, .value = {value, sizeof(value)}};
    acknowledge_all_partitions(fixture, 2);
    for (uint64_t sequence_number = 0; sequence_number < 6; sequence_number++)
        partition_queues_add_record(fixture->queues, fixture->topic, &record, sequence_number, 0);
    assert_calls(fixture, "0>a/0 1>a/0 2>a/1 3>a/1 4>a/1 5>a/0 ");
}

static void the_partition_count_never_decreases(void **state)
{
    struct fixture *fixture = *state;
    acknowledge_all_partitions(fixture, 1);
    partition_queues_set_partition_count(fixture->queues, fixture->topic, 2, 0);
    partition_queues_set_partition_count(fixture->queues, fixture->topic, 1, 0);
    for (uint64_t sequence_number = 0; sequence_number < 4; sequence_number++)
        add_record(fixture, sequence_number < 2 ? "0" : "1", sequence_number, 0);
    assert_calls(fixture, "0>a/0 1>a/0 2>a/1 ");
}

static void a_decreased_offset_is_reported_once(void **state)
{
    struct fixture *fixture = *state;
    acknowledge_all_partitions(fixture, 1);
    assert_true(partition_queues_handle_batch_ack(fixture->queues, fixture->topic, 0, 50, 0));
    assert_false(partition_queues_handle_batch_ack(fixture->queues, fixture->topic, 0, 3, 0));
    assert_true(partition_queues_handle_batch_ack(fixture->queues, fixture->topic, 0, 4, 0));
}

static void a_reset_discards_metadata_and_blocked_records(void **state)
{
    struct fixture *fixture = *state;
    acknowledge_all_partitions(fixture, 1);
    partition_queues_set_partition_count(fixture->queues, fixture->topic, 2, 0);
    add_record(fixture, "1", 0, 0);
    add_record(fixture, "1", 1, 0);
    fixture->topic->producer_handle = fixture;
    partition_queues_reset(fixture->queues);
    assert_null(fixture->topic->producer_handle);
    assert_ptr_equal(partition_queues_resolve_topic(fixture->queues, bytes_from_string("a")),
                     fixture->topic);
    add_record(fixture, "0", 2, 0);
    add_record(fixture, "0", 3, 0);
    assert_calls(fixture, "0>a/1 a? ");
    partition_queues_set_partition_count(fixture->queues, fixture->topic, 2, 0);
    assert_true(partition_queues_handle_batch_ack(fixture->queues, fixture->topic, 1, 0, 0));
    assert_calls(fixture, "2>a/0 ");
}

static void batches_are_sent_oldest_first(void **state)
{
    struct fixture *fixture = *state;
    acknowledge_all_partitions(fixture, 2);
    partition_queues_set_batching(fixture->queues, true);
    for (uint64_t sequence_number = 0; sequence_number < 4; sequence_number++)
        add_record(fixture, sequence_number % 2 ? "0" : "1", sequence_number,
                   10 + (int64_t)sequence_number);
    assert_true(partition_queues_handle_batch_ack(fixture->queues, fixture->topic, 1, 1, 20));
    assert_false(partition_queues_send_oldest_batch(fixture->queues, 9));
    assert_calls(fixture, "");
    assert_true(partition_queues_has_open_batch(fixture->queues) && get_queued_bytes(fixture) > 0);
    assert_true(partition_queues_send_oldest_batch(fixture->queues, 10));
    assert_false(partition_queues_send_oldest_batch(fixture->queues, 10));
    add_record(fixture, "1", 4, 30);
    while (partition_queues_send_oldest_batch(fixture->queues, INT64_MAX))
        continue;
    assert_calls(fixture, "0>a/1 2>a/1 1>a/0 3>a/0 4>a/1 ");
    assert_false(partition_queues_has_open_batch(fixture->queues));
    assert_int_equal(get_queued_bytes(fixture), 0);
}

static void no_record_is_sent_before_an_earlier_batched_one(void **state)
{
    struct fixture *fixture = *state;
    static const char large[100000];
    acknowledge_all_partitions(fixture, 1);
    partition_queues_set_batching(fixture->queues, true);
    add_record(fixture, "0", 0, 0);
    partition_queues_add_record(fixture->queues, fixture->topic,
                                &(struct record){.value = {large, sizeof(large)}}, 1, 0);
    assert_ptr_equal(fixture->value_address, large);
    add_record(fixture, "0", 2, 0);
    partition_queues_set_batching(fixture->queues, false);
    add_record(fixture, "0", 3, 0);
    partition_queues_set_batching(fixture->queues, true);
    add_record(fixture, "0", 4, 0);
    partition_queues_set_partition_count(fixture->queues, fixture->topic, 2, 0);
    assert_calls(fixture, "0>a/0 1>a/0 2>a/0 3>a/0 4>a/0 ");
    assert_false(partition_queues_has_open_batch(fixture->queues));
}

static void the_first_record_of_a_partition_is_not_batched(void **state)
{
    struct fixture *fixture = *state;
    partition_queues_set_batching(fixture->queues, true);
    partition_queues_set_partition_count(fixture->queues, fixture->topic, 1, 0);
    add_record(fixture, "0", 0, 0);
    add_record(fixture, "0", 1, 0);
    assert_false(partition_queues_send_oldest_batch(fixture->queues, INT64_MAX));
    assert_calls(fixture, "0>a/0 ");
}

static void a_full_batch_is_sent_in_order(void **state)
{
    struct fixture *fixture = *state;
    static const char value[1000];
    AUTO(buffer) struct buffer expected = {};
    acknowledge_all_partitions(fixture, 1);
    partition_queues_set_batching(fixture->queues, true);
    for (uint64_t sequence_number = 0; fixture->calls.size == 0; sequence_number++) {
        assert_in_range(get_queued_bytes(fixture), sequence_number * 300, 200000);
        const struct record record = {.value = {value, 300 + sequence_number * 37 % 700}};
        partition_queues_add_record(fixture->queues, fixture->topic, &record, sequence_number, 0);
        buffer_printf(&expected, "%" PRIu64 ">a/0 ", sequence_number);
    }
    assert_calls(fixture, buffer_get_string(&expected));
    assert_int_equal(get_queued_bytes(fixture), 0);
}

static void a_reset_discards_open_batches(void **state)
{
    struct fixture *fixture = *state;
    acknowledge_all_partitions(fixture, 3);
    assert_int_equal(partition_queues_get_partition_count(fixture->queues), 3);
    partition_queues_set_batching(fixture->queues, true);
    add_record(fixture, "0", 0, 0);
    partition_queues_reset(fixture->queues);
    assert_false(partition_queues_send_oldest_batch(fixture->queues, INT64_MAX));
    assert_int_equal(
        get_queued_bytes(fixture) + partition_queues_get_partition_count(fixture->queues), 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, create_fixture, free_fixture)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(metadata_is_requested_once_for_each_topic),
        TEST(each_partition_sends_one_record_until_its_first_ack),
        TEST(an_idle_partition_needs_a_first_ack_again),
        TEST(a_record_is_copied_only_if_it_is_queued),
        TEST(an_explicit_partition_overrides_the_key),
        TEST(keyless_records_use_a_sticky_partition),
        TEST(the_partition_count_never_decreases),
        TEST(a_decreased_offset_is_reported_once),
        TEST(a_reset_discards_metadata_and_blocked_records),
        TEST(batches_are_sent_oldest_first),
        TEST(no_record_is_sent_before_an_earlier_batched_one),
        TEST(the_first_record_of_a_partition_is_not_batched),
        TEST(a_full_batch_is_sent_in_order),
        TEST(a_reset_discards_open_batches),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
