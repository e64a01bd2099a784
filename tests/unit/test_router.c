#include "walpost/record/field.h"
#include "walpost/record/logical_message.h"
#include "walpost/record/router.h"
#include "walpost/record/template.h"

#include <setjmp.h>
#include <stdint.h>

#include <cmocka.h>

static char id[] = "id";
static char key[] = "aggregate_id";
static char payload[] = "payload";
static char topic[] = "e.{aggregate_type}";
static const struct record_options defaults = {
    .topic = topic, .id_column = id, .key_column = key, .payload_column = payload};

static void assert_bytes(struct bytes bytes, const char *expected)
{
    AUTO(string) char *text = string_format("%.*s", (int)bytes.size, bytes.data);
    assert_string_equal(text, expected);
}

static struct relation *create_outbox_relation(uint32_t key_type, int32_t modifier,
                                               const char *default_sql)
{
    struct relation *relation = relation_new("Shop", "outbox");
    relation_add_column(relation, "id", PG_TYPE_BIGINT, -1);
    relation_add_column(relation, "AggregateType", PG_TYPE_TEXT, -1);
    relation_add_column(relation, "aggregateid", key_type, modifier)->default_sql =
        string_copy(default_sql);
    relation_add_column(relation, "payload", PG_TYPE_JSON, -1);
    return relation;
}

/* Takes ownership of `relation`. Returns "topic key", or the error's message. */
static char *route_row(const struct record_options *options, struct relation *relation,
                       const char *type, const char *key_text)
{
    struct error err;
    struct record record;
    AUTO(relation) struct relation *owned_relation = relation;
    AUTO(diagnostics) struct diagnostics usage_errors = {};
    AUTO(record_template)
    struct record_template *template = record_template_new(options, &usage_errors);
    if (!template)
        return string_copy(usage_errors.items[0].message);
    AUTO(router) struct router *router = router_new(template);
    const struct bytes values[] = {bytes_from_string("1"),
                                   bytes_from_string(type),
                                   bytes_from_string(key_text),
                                   bytes_from_string("{}"),
                                   {}};
    if (!router_route_row(router, &(struct row){.relation = owned_relation, .values = values},
                          &record, &err))
        return string_copy(err.message);
    assert_ptr_equal(record.value.data, values[3].data);
    return string_format("%.*s %.*s", (int)record.topic.size, record.topic.data,
                         (int)record.key.size, record.key.data);
}

/* Takes ownership of `text`. */
static void assert_contains(char *text, const char *expected_substring)
{
    if (!strstr(text, expected_substring))
        fail_msg("\"%s\" lacks \"%s\"", text, expected_substring);
    free(text);
}

static void keys_are_formatted_as_debezium_formats_them(void **)
{
    static const struct {
        uint32_t type;
        int32_t modifier;
        const char *text;
        const char *formatted;
    } cases[] = {
        {PG_TYPE_BOOLEAN, -1, "t", "true"},
        {PG_TYPE_BYTEA, -1, "\\x4a4b4c4d4e4f505152", "JKLMNOPQR"},
        {PG_TYPE_TIMESTAMP, -1, "1969-12-31 23:59:59.5", "-500000"},
        {PG_TYPE_TIMESTAMP, 3, "2025-03-04 05:06:07.12", "1741064767120"},
        {PG_TYPE_TIMESTAMP, -1, "-infinity", "-9223372036854775808"},
        {PG_TYPE_TIMESTAMP, 3, "infinity", "9223372036825200000"},
        {PG_TYPE_TIMESTAMP, 0, "-infinity", "-9223372036832400000"},
        {PG_TYPE_TIMESTAMPTZ, 0, "2024-03-01 00:30:00+01", "2024-02-29T23:30:00Z"},
        {PG_TYPE_TIMESTAMPTZ, -1, "0002-01-01 00:00:00+00 BC", "-0001-01-01T00:00:00.000000Z"},
        {PG_TYPE_TIMESTAMPTZ, 0, "0001-02-29 00:00:00+00 BC", "0000-02-29T00:00:00Z"},
        {PG_TYPE_TIMESTAMPTZ, 0, "4714-11-24 00:00:00+00 BC", "-4713-11-24T00:00:00Z"},
        {PG_TYPE_TIMESTAMPTZ, 0, "294276-12-31 23:59:59+00", "+294276-12-31T23:59:59Z"},
        {PG_TYPE_TIMESTAMPTZ, 0, "-infinity", "-infinity"},
        {PG_TYPE_DATE, -1, "5874897-12-31", "2145042905"},
        {PG_TYPE_DATE, -1, "1969-12-31", "-1"},
        {PG_TYPE_TIME, -1, "00:00:01.5", "1500000"},
        {PG_TYPE_TIMETZ, -1, "00:30:00.25+01", "23:30:00.25Z"},
        {PG_TYPE_DOUBLE, -1, "1e+20", "1.0E20"},
        {PG_TYPE_DOUBLE, -1, "0.001", "0.001"},
        {PG_TYPE_DOUBLE, -1, "-120", "-120.0"},
        {PG_TYPE_DOUBLE, -1, "NaN", "NaN"},
        {PG_TYPE_TEXT, -1, "\xE9", "\xE9"},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        AUTO(string)
        char *actual =
            route_row(&defaults, create_outbox_relation(cases[i].type, cases[i].modifier, nullptr),
                      "o", cases[i].text);
        assert_string_equal(actual + strlen("e.o "), cases[i].formatted);
    }
    assert_contains(route_row(&defaults, create_outbox_relation(PG_TYPE_TIMESTAMP, -1, nullptr),
                              "o", "294276-01-01 00:00:00"),
                    "64 bits");
}

static void base64_is_padded_only_at_the_end(void **)
{
    static const char *const suffixes[][2] = {{"", ""}, {"4d", "TQ=="}, {"4d61", "TWE="}};
    for (size_t i = 0; i < ARRAY_LENGTH(suffixes); i++) {
        AUTO(buffer) struct buffer hex = {};
        AUTO(buffer) struct buffer expected = {};
        AUTO(buffer) struct buffer actual = {};
        buffer_append_string(&hex, "\\x");
        for (int group = 0; group < 2048; group++) {
            buffer_append_string(&hex, "4d616e");
            buffer_append_string(&expected, "TWFu");
        }
        buffer_append_string(&hex, suffixes[i][0]);
        buffer_append_string(&expected, suffixes[i][1]);
        struct error err;
        assert_true(field_format_value(&(struct field){.kind = FIELD_BYTEA},
                                       (struct bytes){hex.data, hex.size}, &actual, &err));
        assert_string_equal(buffer_get_string(&actual), buffer_get_string(&expected));
    }
}

static void topics_follow_the_template_and_javas_replacement(void **)
{
    static struct {
        char topic[40];
        char regex[20];
        char replacement[20];
        const char *type;
        const char *result;
    } cases[] = {
        {"{@schema|lower}.{aggregate_type|lower}", "", "", "Order", "shop.order k"},
        {"{aggregate_type}", "", "", "..", "is reserved"},
        {"{aggregate_type}", "", "", "a\nb", "\"a\\x0Ab\" from column \"AggregateType\""},
        {"{aggregate_type", "", "", "", "unmatched brace"},
        {"{kind}", "", "", "", "has no column \"kind\""},
        {"{aggregate_type}", "a|ab", "x", "ab", "xb k"},
        {"{aggregate_type}", "(a)(b)?", "$10$2", "a", "a0 k"},
        {"{aggregate_type}", "a", "${b}", "a", "names a group"},
        {"{aggregate_type}", "[a&&b]", "x", "a", "character class"},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        struct record_options options = defaults;
        options.topic = cases[i].topic;
        options.topic_regex = cases[i].regex[0] ? cases[i].regex : nullptr;
        options.topic_replacement = cases[i].regex[0] ? cases[i].replacement : nullptr;
        assert_contains(route_row(&options, create_outbox_relation(PG_TYPE_TEXT, -1, nullptr),
                                  cases[i].type, "k"),
                        cases[i].result);
    }
}

static void two_equal_matches_are_both_named(void **)
{
    struct relation *relation = create_outbox_relation(PG_TYPE_TEXT, -1, nullptr);
    relation_add_column(relation, "AggregateId", PG_TYPE_TEXT, -1);
    assert_contains(route_row(&defaults, relation, "o", "k"),
                    "\"aggregateid\" and column \"AggregateId\"");
}

static void a_json_converter_matches_debezium_or_rejects_the_column(void **)
{
    struct record_options options = defaults;
    options.key_converter = CONVERTER_JSON_SCHEMA;
    assert_contains(route_row(&options,
                              create_outbox_relation(PG_TYPE_BIGINT, -1, "nextval('s'::regclass)"),
                              "o", "5"),
                    "\"default\":0},\"payload\":5}");
    assert_contains(
        route_row(&options, create_outbox_relation(PG_TYPE_TEXT, -1, "'x'::text"), "o", "k"),
        "\"default\":\"x\"}");
    assert_contains(route_row(&options,
                              create_outbox_relation(PG_TYPE_TEXT, -1, "CAST('x'::text AS code)"),
                              "o", "k"),
                    "\"optional\":true}");
    assert_contains(
        route_row(&options, create_outbox_relation(PG_TYPE_TEXT, -1, "'it''s'::text"), "o", "k"),
        ":\"it's\"}");
    assert_contains(
        route_row(&options, create_outbox_relation(PG_FIRST_USER_OID, -1, "'x'::citext"), "o", "k"),
        "\"optional\":true}");
    assert_contains(
        route_row(&options,
                  create_outbox_relation(PG_TYPE_TIMESTAMPTZ, -1, "'infinity'::timestamptz"), "o",
                  "infinity"),
        "\"version\":1}");
    assert_contains(
        route_row(&options, create_outbox_relation(PG_TYPE_NUMERIC, -1, nullptr), "o", "1"),
        "its type is numeric");
    assert_contains(
        route_row(&options, create_outbox_relation(PG_TYPE_TEXT, -1, nullptr), "o", "\xE9"),
        "not valid UTF-8");
    assert_contains(
        route_row(&options,
                  create_outbox_relation(PG_TYPE_TIMESTAMPTZ, 0, "'2020-01-02 03:04:05.67+00'"),
                  "o", "infinity"),
        "03:04:05.67Z");

    options.key_converter = CONVERTER_BYTES;
    assert_contains(
        route_row(&options, create_outbox_relation(PG_TYPE_BYTEA, -1, nullptr), "o", "\\x4a4b"),
        "e.o JK");
    assert_contains(
        route_row(&options, create_outbox_relation(PG_TYPE_TEXT, -1, nullptr), "o", "k"),
        "its type is text");
}

static void messages_of_alternating_layouts_keep_their_relations(void **)
{
    static const char *const contents[] = {
        "{\"aggregate_type\":\"a\",\"aggregate_id\":1,\"payload\":[ 1 ]}",
        "{\"payload\":\"[ 1 ]\",\"id\":null,\"aggregateId\":\"\\u0031\",\"aggregateType\":\"a\"}"};
    struct error err;
    AUTO(diagnostics) struct diagnostics usage_errors = {};
    AUTO(record_template)
    struct record_template *template = record_template_new(&defaults, &usage_errors);
    AUTO(router) struct router *router = router_new(template);
    struct logical_message_parser *parser = logical_message_parser_new(&defaults, "box");
    const struct relation *previous_relations[2] = {};
    struct string_list ids = {};
    for (size_t i = 0; i < 4; i++) {
        struct row row = {.position = {7, 1 + i / 2}};
        struct record record;
        logical_message_parse(parser, bytes_from_string(contents[i % 2]), &row);
        assert_true(router_route_row(router, &row, &record, &err));
        assert_bytes(record.key, "1");
        assert_bytes(record.value, "[ 1 ]");
        assert_true(i < 2 || previous_relations[i % 2] == row.relation);
        previous_relations[i % 2] = row.relation;
        string_list_add(&ids, record.headers[0].value.data);
    }
    assert_string_equal(ids.items[0], ids.items[1]);
    assert_string_not_equal(ids.items[0], ids.items[2]);
    string_list_deinit(&ids);
    logical_message_parser_free(parser);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keys_are_formatted_as_debezium_formats_them),
        cmocka_unit_test(base64_is_padded_only_at_the_end),
        cmocka_unit_test(topics_follow_the_template_and_javas_replacement),
        cmocka_unit_test(two_equal_matches_are_both_named),
        cmocka_unit_test(a_json_converter_matches_debezium_or_rejects_the_column),
        cmocka_unit_test(messages_of_alternating_layouts_keep_their_relations),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
