/* The replication protocol: its frames, and pgoutput's messages within them. */
#include "unit.h"
#include "walpost/protocol/pg_type.h"
#include "walpost/protocol/pgoutput.h"
#include "walpost/protocol/replication_message.h"
#include "walpost/util/buffer.h"

#include <endian.h>

/* Numbers are big-endian. These take one byte, as a string. */
#define U16(low) "\0" low
#define U32(low) "\0\0\0" low
#define U64(low) "\0\0\0\0\0\0\0" low

#define BEGIN(lsn) "B" U64(lsn) U64("\5") U32("\7")
#define COMMIT(lsn, end) "C\0" U64(lsn) U64(end) U64("\5")
#define COLUMN(name, type) "\0" name "\0" U32(type) "\xff\xff\xff\xff"
#define RELATION(oid, count, columns) "R" U32(oid) "shop\0outbox\0d" U16(count) columns
#define OUTBOX(oid) RELATION(oid, "\2", COLUMN("id", "\x14") COLUMN("payload", "\x19"))
#define INSERT(oid, count, values) "I" U32(oid) "N" U16(count) values
#define TEXT(size, text) "t" U32(size) text
#define EVENT(oid) INSERT(oid, "\2", TEXT("\1", "7") TEXT("\3", "a\0b"))
#define MESSAGE(transactional) "M" transactional U64("\1") "app\0" U32("\2") "{}"
#define TYPE(oid, schema, name) "Y" U32(oid) schema "\0" name "\0"

#define take(decoder, text) decode_bytes(decoder, LITERAL(text))

DEFINE_AUTO(decoder, struct pgoutput *, pgoutput_free)

static struct pgoutput_message decode_bytes(struct pgoutput *decoder, struct bytes message)
{
    struct pgoutput_message out;
    struct error err;
    assert_true(pgoutput_decode(decoder, message, &out, &err));
    return out;
}

/* Returns a decoder that has table 1 and, if `in_transaction`, a Begin at LSN 0x10. */
static struct pgoutput *create_decoder(bool in_transaction)
{
    struct pgoutput *decoder = pgoutput_new();
    assert_int_equal(take(decoder, OUTBOX("\1")).kind, PGOUTPUT_NONE);
    if (in_transaction)
        take(decoder, BEGIN("\x10"));
    return decoder;
}

/* The copy has the exact size, so AddressSanitizer detects any read past its end. */
static void expect_decode_error(bool in_transaction, struct bytes message)
{
    AUTO(decoder) struct pgoutput *decoder = create_decoder(in_transaction);
    AUTO(string) char *copy = memcpy(memory_new(message.size, 1), message.data, message.size);
    struct pgoutput_message out;
    struct error err;
    assert_false(pgoutput_decode(decoder, (struct bytes){copy, message.size}, &out, &err));
    assert_int_equal(err.kind, ERROR_UNAVAILABLE);
    AUTO(string)
    char *expected =
        string_format("Postgres sent a malformed or misplaced pgoutput message of type 0x%02x",
                      message.size ? copy[0] : 0);
    assert_string_equal(err.message, expected);
}

static void a_transaction_becomes_rows_with_positions(void **)
{
    AUTO(decoder) struct pgoutput *decoder = create_decoder(false);
    assert_false(pgoutput_is_in_transaction(decoder));
    struct pgoutput_message begin = take(decoder, BEGIN("\x10"));
    assert_int_equal(begin.kind, PGOUTPUT_BEGIN);
    assert_position(begin.row.position, 0x10, 0);
    assert_true(pgoutput_is_in_transaction(decoder));

    struct bytes message = LITERAL(EVENT("\1"));
    struct pgoutput_message insert = decode_bytes(decoder, message);
    assert_int_equal(insert.kind, PGOUTPUT_INSERT);
    assert_position(insert.row.position, 0x10, 1);
    assert_int_equal(insert.row.xid, 7);
    assert_int_equal(insert.row.commit_time_us, 946684800000005);
    assert_string_equal(insert.row.relation->schema, "shop");
    assert_string_equal(insert.row.relation->name, "outbox");
    assert_string_equal(insert.row.relation->columns[1].name, "payload");
    assert_int_equal(insert.row.relation->columns[1].type_oid, PG_TYPE_TEXT);
    assert_int_equal(insert.row.relation->columns[1].type_modifier, -1);
    assert_bytes(insert.row.values[0], "7");
    assert_true(bytes_equal(insert.row.values[1], LITERAL("a\0b")));
    assert_ptr_equal(insert.row.values[1].data, message.data + message.size - 3);

    struct pgoutput_message commit = take(decoder, COMMIT("\x10", "\x18"));
    assert_int_equal(commit.kind, PGOUTPUT_COMMIT);
    assert_int_equal(commit.end_lsn, 0x18);
    assert_false(pgoutput_is_in_transaction(decoder));
    take(decoder, BEGIN("\x18"));
    insert = take(decoder, EVENT("\1"));
    assert_position(insert.row.position, 0x18, 1);
}

static void null_empty_and_unchanged_toast_values_differ(void **)
{
    AUTO(decoder) struct pgoutput *decoder = create_decoder(true);
    assert_non_null(take(decoder, INSERT("\1", "\2", TEXT("\1", "7") "u")).row.invalid_reason);
    struct row row = take(decoder, INSERT("\1", "\2", "n" TEXT("\0", ""))).row;
    assert_null(row.invalid_reason);
    assert_bytes(row.values[0], nullptr);
    assert_bytes(row.values[1], "");
}

static void ordinals_count_skipped_inserts_and_messages_too(void **)
{
    AUTO(decoder) struct pgoutput *decoder = create_decoder(true);
    take(decoder, OUTBOX("\2"));
    take(decoder, EVENT("\2")).table->role = TABLE_OTHER;
    assert_int_equal(take(decoder, "I" U32("\2") "never read").kind, PGOUTPUT_NONE);
    struct pgoutput_message message = take(decoder, MESSAGE("\1"));
    assert_int_equal(message.kind, PGOUTPUT_LOGICAL_MESSAGE);
    assert_position(message.row.position, 0x10, 3);
    assert_string_equal(message.prefix, "app");
    assert_bytes(message.content, "{}");

    assert_int_equal(take(decoder, MESSAGE("\0")).kind, PGOUTPUT_NON_TRANSACTIONAL_MESSAGE);
    for (const char *tag = "UDTO"; *tag; tag++)
        assert_int_equal(decode_bytes(decoder, bytes_from_string(tag)).kind, PGOUTPUT_NONE);
    assert_int_equal(take(decoder, EVENT("\1")).row.position.ordinal, 4);
}

static void a_relation_message_replaces_its_own_table_only(void **)
{
    AUTO(decoder) struct pgoutput *decoder = create_decoder(true);
    take(decoder, EVENT("\1")).table->role = TABLE_OUTBOX;
    take(decoder, "R" U32("\2") "\0leaf\0d" U16("\0"));
    assert_int_equal(take(decoder, EVENT("\1")).table->role, TABLE_OUTBOX);
    assert_string_equal(take(decoder, INSERT("\2", "\0", "")).row.relation->schema, "pg_catalog");

    take(decoder, RELATION("\1", "\1", COLUMN("body", "\x11")));
    struct pgoutput_message insert = take(decoder, INSERT("\1", "\1", "n"));
    assert_int_equal(insert.table->role, TABLE_UNRESOLVED);
    assert_string_equal(insert.row.relation->columns[0].name, "body");
}

static void a_domain_resolves_to_its_base_type(void **)
{
    AUTO(decoder) struct pgoutput *decoder = create_decoder(true);
    assert_false(take(decoder, EVENT("\1")).table->has_domains);
    take(decoder, TYPE("\x80", "", "text"));
    take(decoder, TYPE("\x80", "", "bytea"));
    take(decoder, TYPE("\x81", "shop", "bytea"));
    take(decoder, TYPE("\x82", "", "circle"));
    take(decoder,
         RELATION("\1", "\3", COLUMN("a", "\x80") COLUMN("b", "\x81") COLUMN("c", "\x82")));
    const struct pgoutput_table *table = take(decoder, INSERT("\1", "\3", "nnn")).table;
    assert_true(table->has_domains);
    assert_int_equal(table->relation->columns[0].type_oid, PG_TYPE_BYTEA);
    assert_int_equal(table->relation->columns[1].type_oid, 0x81);
    assert_int_equal(table->relation->columns[2].type_oid, 0x82);
}

static void many_tables_and_domains_remain_distinct(void **)
{
    static constexpr int MANY = 2000;
    AUTO(decoder) struct pgoutput *decoder = create_decoder(true);
    char type[] = TYPE("\0", "", "uuid");
    char relation[] = RELATION("\0", "\1", COLUMN("a", "\0"));
    char insert[] = INSERT("\0", "\1", "n");
    for (uint32_t oid = 20000; oid < 20000 + MANY; oid++) {
        const uint32_t wire = htobe32(oid);
        memcpy(type + 1, &wire, 4);
        memcpy(relation + 1, &wire, 4);
        memcpy(relation + sizeof(relation) - 9, &wire, 4);
        if (oid % 2)
            take(decoder, type);
        take(decoder, relation);
    }
    for (uint32_t oid = 20000; oid < 20000 + MANY; oid++) {
        memcpy(insert + 1, &(uint32_t){htobe32(oid)}, 4);
        assert_int_equal(take(decoder, insert).row.relation->columns[0].type_oid,
                         oid % 2 ? 2950 : oid);
    }
}

static struct bytes build_repeated_message(struct buffer *out, struct bytes head, uint16_t count,
                                           struct bytes part)
{
    out->size = 0;
    buffer_append(out, head.data, head.size);
    buffer_append(out, &(uint16_t){htobe16(count)}, 2);
    while (count-- > 0)
        buffer_append(out, part.data, part.size);
    return (struct bytes){out->data, out->size};
}

static void a_row_may_be_as_wide_as_postgres_allows(void **)
{
    AUTO(decoder) struct pgoutput *decoder = create_decoder(true);
    AUTO(buffer) struct buffer out = {};
    struct bytes head = LITERAL("R" U32("\1") "s\0t\0d"), column = LITERAL(COLUMN("a", "\x19"));
    decode_bytes(decoder, build_repeated_message(&out, head, 1664, column));
    struct bytes insert =
        build_repeated_message(&out, LITERAL("I" U32("\1") "N"), 1664, LITERAL(TEXT("\1", "x")));
    assert_bytes(decode_bytes(decoder, insert).row.values[1663], "x");
    expect_decode_error(true, build_repeated_message(&out, head, 1665, column));
}

static void a_truncated_or_oversized_message_is_rejected(void **)
{
    const struct bytes messages[] = {
        LITERAL(BEGIN("\x10")), LITERAL(COMMIT("\x10", "\x18")), LITERAL(OUTBOX("\2")),
        LITERAL(EVENT("\1")),   LITERAL(MESSAGE("\1")),          LITERAL(TYPE("\x80", "", "text")),
    };
    for (size_t i = 0; i < ARRAY_LENGTH(messages); i++) {
        bool in_transaction = messages[i].data[0] != 'B';
        AUTO(decoder) struct pgoutput *decoder = create_decoder(in_transaction);
        decode_bytes(decoder, messages[i]);
        for (size_t size = 0; size < messages[i].size; size++)
            expect_decode_error(in_transaction, (struct bytes){messages[i].data, size});
        expect_decode_error(in_transaction, (struct bytes){messages[i].data, messages[i].size + 1});
    }
}

static void an_unexpected_or_unknown_message_is_rejected(void **)
{
    expect_decode_error(false, LITERAL(COMMIT("\0", "\x18")));
    expect_decode_error(false, LITERAL(EVENT("\1")));
    expect_decode_error(false, LITERAL(MESSAGE("\1")));
    expect_decode_error(true, LITERAL(BEGIN("\x20")));
    expect_decode_error(true, LITERAL(COMMIT("\x11", "\x18")));
    expect_decode_error(true, LITERAL(COMMIT("\x10", "\x10")));
    expect_decode_error(true, LITERAL("C\1" U64("\x10") U64("\x18") U64("\5")));
    expect_decode_error(true, LITERAL(EVENT("\2")));
    expect_decode_error(true, LITERAL(INSERT("\1", "\1", "n")));
    expect_decode_error(true, LITERAL(INSERT("\1", "\2", "nb")));
    expect_decode_error(true, LITERAL("I" U32("\1") "K" U16("\2") "nn"));
    expect_decode_error(true, LITERAL(MESSAGE("\2")));
    expect_decode_error(true, LITERAL("S"));
    pgoutput_free(nullptr);
}

static void a_replication_message_is_data_or_a_keepalive(void **)
{
    struct replication_message frame;
    struct error err;
    assert_true(replication_message_decode(LITERAL("k" U64("\x20") U64("\5") "\1"), &frame, &err));
    assert_null(frame.payload.data);
    assert_int_equal(frame.wal_end, 0x20);
    assert_int_equal(frame.send_time_us, 946684800000005);
    assert_true(frame.reply_requested);

    assert_true(replication_message_decode(LITERAL("w" U64("\x30") U64("\x40") U64("\6") "inner"),
                                           &frame, &err));
    assert_bytes(frame.payload, "inner");
    assert_int_equal(frame.wal_end, 0); /* a change's own LSN is no measure of progress */
    assert_int_equal(frame.send_time_us, 946684800000006);
    assert_false(frame.reply_requested);

    const struct bytes wrong[] = {LITERAL(""), LITERAL("w" U64("\1") U64("\1")),
                                  LITERAL("k" U64("\1") U64("\1")),
                                  LITERAL("k" U64("\1") U64("\1") "\0\0"), LITERAL("x")};
    for (size_t i = 0; i < ARRAY_LENGTH(wrong); i++)
        assert_false(replication_message_decode(wrong[i], &frame, &err));
    assert_string_equal(err.message, "Postgres sent a malformed replication message of type 0x78");
}

#define COPY_HEADER "PGCOPY\n\xff\r\n\0" U32("\0") U32("\2") "xx"

static void a_binary_copy_has_one_value_per_row(void **)
{
    struct bytes value;
    struct error err;
    assert_true(replication_message_decode_copy_row(LITERAL(COPY_HEADER U16("\1") U32("\1") "a"),
                                                    true, &value, &err));
    assert_bytes(value, "a");
    assert_true(replication_message_decode_copy_row(LITERAL(U16("\1") U32("\2") "bc"), false,
                                                    &value, &err));
    assert_bytes(value, "bc");
    assert_true(
        replication_message_decode_copy_row(LITERAL(COPY_HEADER "\xff\xff"), true, &value, &err));
    assert_bytes(value, nullptr);
    assert_false(replication_message_decode_copy_row(LITERAL(U16("\1") "\xff\xff\xff\xff"), false,
                                                     &value, &err));
    assert_false(replication_message_decode_copy_row(LITERAL(U16("\0")), false, &value, &err));
    assert_string_equal(err.message, "Postgres sent a malformed row of a COPY");
}

static void a_status_reports_only_the_confirmed_lsn_as_flushed(void **)
{
    char status[STATUS_UPDATE_SIZE];
    replication_message_encode_status(status, 0x30, 0x20, 946684800000005, true);
    assert_memory_equal(status, "r" U64("\x30") U64("\x20") U64("\x20") U64("\5") "\1",
                        sizeof(status));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_transaction_becomes_rows_with_positions),
        cmocka_unit_test(null_empty_and_unchanged_toast_values_differ),
        cmocka_unit_test(ordinals_count_skipped_inserts_and_messages_too),
        cmocka_unit_test(a_relation_message_replaces_its_own_table_only),
        cmocka_unit_test(a_domain_resolves_to_its_base_type),
        cmocka_unit_test(many_tables_and_domains_remain_distinct),
        cmocka_unit_test(a_row_may_be_as_wide_as_postgres_allows),
        cmocka_unit_test(a_truncated_or_oversized_message_is_rejected),
        cmocka_unit_test(an_unexpected_or_unknown_message_is_rejected),
        cmocka_unit_test(a_replication_message_is_data_or_a_keepalive),
        cmocka_unit_test(a_binary_copy_has_one_value_per_row),
        cmocka_unit_test(a_status_reports_only_the_confirmed_lsn_as_flushed),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
