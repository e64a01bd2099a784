#include "walpost/record/dead_letter.h"
#include "walpost/record/dead_letter_index.h"
#include "walpost/util/buffer.h"

#include "unit.h"

static constexpr int MAX_CHUNKS = 512;
static constexpr int KAFKA_FRAMING_BYTES = 96 + 2 * 10;

struct emitted_records {
    struct buffer keys[MAX_CHUNKS];
    struct buffer values[MAX_CHUNKS];
    struct bytes chunks[MAX_CHUNKS];
    size_t count;
    size_t limit;
    bool ended;
};

static void auto_emitted_records(struct emitted_records *records)
{
    for (size_t i = 0; i < records->count; i++) {
        buffer_deinit(&records->keys[i]);
        buffer_deinit(&records->values[i]);
    }
}

static void store_record(void *context, const struct record *record, bool last)
{
    struct emitted_records *records = context;
    size_t i = records->count++;
    assert_false(records->ended);
    assert_true(i < MAX_CHUNKS && record->partition == 0);
    assert_true(record_get_size(record) + KAFKA_FRAMING_BYTES <= records->limit);
    buffer_append(&records->keys[i], record->key.data, record->key.size);
    buffer_append(&records->values[i], record->value.data, record->value.size);
    records->chunks[i] = (struct bytes){records->values[i].data, records->values[i].size};
    records->ended = last;
}

static void encode_dead_letter(struct bytes payload, const char *reason, size_t limit,
                               struct emitted_records *records)
{
    AUTO(relation) struct relation *relation = relation_new("app", "outbox");
    struct column *kind = relation_add_column(relation, "kind", 70000, -1);
    kind->not_null = true;
    kind->default_sql = string_copy("'a'::kind");
    string_list_add(&kind->enum_labels, "a");
    string_list_add(&kind->enum_labels, "b");
    relation_add_column(relation, "payload", 1043, 259);
    const struct bytes values[] = {bytes_from_string("b"), payload};
    const struct row row = {.relation = relation,
                            .values = values,
                            .position = {0x100000002, 3},
                            .commit_time_us = 1700000000000000,
                            .xid = 42};
    const struct dead_letter dead_letter = {&row, bytes_from_string("7"), reason,
                                            "walpost/1/a#b@c/slot"};
    records->limit = limit;
    dead_letter_encode(&dead_letter, "letters", limit, store_record, records);
    assert_true(records->ended);
}

static void assert_round_trip(const struct emitted_records *records, struct bytes payload,
                              const char *reason)
{
    struct error err;
    AUTO(dead_letter)
    struct dead_letter *dead_letter = dead_letter_decode(records->chunks, records->count, &err);
    assert_non_null(dead_letter);
    const struct row *row = dead_letter->row;
    const struct column *columns = row->relation->columns;
    assert_true(bytes_equal(row->values[1], payload));
    assert_true(bytes_equal(dead_letter->event_id, bytes_from_string("7")));
    assert_string_equal(dead_letter->reason, reason);
    assert_string_equal(row->relation->schema, "app");
    assert_true(position_equal(row->position, (struct position){0x100000002, 3}));
    assert_true(row->commit_time_us == 1700000000000000 && row->xid == 42 && !row->invalid_reason);
    assert_true(columns[0].not_null && columns[0].type_modifier == -1 &&
                columns[0].type_oid == 70000);
    assert_string_equal(columns[0].default_sql, "'a'::kind");
    assert_string_equal(columns[0].enum_labels.items[1], "b");
    assert_true(columns[1].type_modifier == 259 && !columns[1].default_sql);
}

static char large_payload[20000];

static void any_row_round_trips_under_any_limit(void **)
{
    char reason[1024] = {};
    memset(reason, 'r', sizeof(reason) - 1);
    for (size_t i = 0; i < sizeof(large_payload); i++)
        large_payload[i] = (char)(i * i >> 3);
    for (size_t limit = 512; limit < 30000; limit += limit / 3) {
        for (size_t size = 0; size < sizeof(large_payload); size += 1 + size / 5) {
            AUTO(emitted_records) struct emitted_records records = {};
            encode_dead_letter((struct bytes){large_payload, size}, reason, limit, &records);
            assert_round_trip(&records, (struct bytes){large_payload, size}, reason);
        }
    }
}

static void null_and_empty_are_different_rows(void **)
{
    AUTO(emitted_records) struct emitted_records null = {};
    AUTO(emitted_records) struct emitted_records empty = {};
    encode_dead_letter(bytes_from_string(nullptr), "why", 1000, &null);
    encode_dead_letter(bytes_from_string(""), "why", 1000, &empty);
    assert_round_trip(&null, bytes_from_string(nullptr), "why");
    assert_string_not_equal(buffer_get_string(&null.keys[0]), buffer_get_string(&empty.keys[0]));
}

static void a_later_version_is_distinguished_from_corruption(void **)
{
    struct error err;
    assert_null(dead_letter_decode(&(struct bytes){"\x08\x02", 2}, 1, &err));
    assert_string_equal(err.message, "it has format version 2");
    assert_null(dead_letter_decode(&(struct bytes){"", 0}, 1, &err));
    assert_string_equal(err.message, "the record is corrupt, or is not a dead letter");
}

static void only_a_well_formed_suffix_identifies_a_chunk(void **)
{
    struct dead_letter_key key =
        dead_letter_parse_key(bytes_from_string("a#b#00000000000000ff:2/3"));
    assert_true(key.name.size == 3 && key.chunk_set_id == 255 && key.chunk_number == 2 &&
                key.chunk_count == 3);
    const char *others[] = {"",
                            "a#",
                            "a#ff:2/3",
                            "a#00000000000000ff:0/3",
                            "a#00000000000000ff:4/3",
                            "a#00000000000000ff:02/3",
                            "a#0000000000000000:1/1"};
    for (size_t i = 0; i < ARRAY_LENGTH(others); i++)
        assert_int_equal(dead_letter_parse_key(bytes_from_string(others[i])).name.size,
                         strlen(others[i]));
}

static void add_keys(struct dead_letter_index *index, const struct emitted_records *records,
                     size_t count, int64_t *offset, bool tombstone)
{
    for (size_t i = 0; i < count; i++)
        dead_letter_index_add_record(index,
                                     (struct bytes){records->keys[i].data, records->keys[i].size},
                                     (*offset)++, tombstone);
}

static void an_incomplete_chunk_set_never_hides_a_complete_one(void **)
{
    const struct bytes payload = {large_payload, 5000};
    AUTO(emitted_records) struct emitted_records whole = {};
    encode_dead_letter(payload, "one reason", 2000, &whole);
    for (size_t limit = 1000; limit < 4000; limit += 500) {
        AUTO(emitted_records) struct emitted_records other = {};
        encode_dead_letter(payload, "another one", limit, &other);
        struct dead_letter_index *index = dead_letter_index_new();
        int64_t offset = 0;
        add_keys(index, &whole, whole.count, &offset, false);
        add_keys(index, &other, other.count - 1, &offset, false);
        size_t count;
        const struct dead_letter_entry *letter = dead_letter_index_finish(index, &count);
        assert_int_equal(count, 1);
        assert_int_equal(letter->complete_chunk_count, whole.count);
        assert_int_equal(letter->chunk_count, whole.count + other.count - 1);
        for (size_t i = 0; i < whole.count; i++)
            assert_true(letter->chunks[i].offset == (int64_t)i &&
                        letter->chunks[i].number == i + 1);
        dead_letter_index_free(index);
    }
}

static void a_dead_letter_that_is_being_rewritten_is_not_reported_as_deleted(void **)
{
    AUTO(emitted_records) struct emitted_records records = {};
    encode_dead_letter((struct bytes){large_payload, 5000}, "why", 2000, &records);
    for (size_t rewritten = 0; rewritten <= records.count; rewritten++) {
        struct dead_letter_index *index = dead_letter_index_new();
        int64_t offset = 0;
        add_keys(index, &records, records.count, &offset, false);
        add_keys(index, &records, records.count, &offset, true);
        add_keys(index, &records, rewritten, &offset, false);
        size_t count;
        const struct dead_letter_entry *letter = dead_letter_index_finish(index, &count);
        assert_int_equal(count, rewritten > 0);
        assert_true(count == 0 || !letter->is_partially_deleted);
        assert_true(count == 0 ||
                    (letter->complete_chunk_count > 0) == (rewritten == records.count));
        dead_letter_index_free(index);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_row_round_trips_under_any_limit),
        cmocka_unit_test(null_and_empty_are_different_rows),
        cmocka_unit_test(a_later_version_is_distinguished_from_corruption),
        cmocka_unit_test(only_a_well_formed_suffix_identifies_a_chunk),
        cmocka_unit_test(an_incomplete_chunk_set_never_hides_a_complete_one),
        cmocka_unit_test(a_dead_letter_that_is_being_rewritten_is_not_reported_as_deleted),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
