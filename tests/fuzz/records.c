/* Fuzzes the conversion of rows and logical messages to records, and its JSON and time parsers. */
#include "fuzz.h"
#include "walpost/record/datetime.h"
#include "walpost/record/field.h"
#include "walpost/record/json_members.h"
#include "walpost/record/json_text.h"
#include "walpost/record/logical_message.h"
#include "walpost/record/router.h"
#include "walpost/record/template.h"
#include "walpost/util/utf8.h"

#include <errno.h>
#include <jansson.h>
#include <time.h>

DEFINE_AUTO(json, json_t *, json_decref)

/* Jansson is the reference parser. Sets `*is_inconclusive` for JSON that it cannot represent. */
static json_t *parse_reference_json(struct bytes text, bool *is_inconclusive)
{
    json_error_t error;
    json_t *json = json_loadb(text.data, text.size,
                              JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error);
    *is_inconclusive = !json && (json_error_code(&error) == json_error_numeric_overflow ||
                                 json_error_code(&error) == json_error_null_byte_in_key ||
                                 json_error_code(&error) == json_error_stack_overflow ||
                                 strstr(error.text, "invalid Unicode"));
    /* Jansson ignores a NUL after a number or a literal. */
    if (json && memchr(text.data, '\0', text.size)) {
        json_decref(json);
        return nullptr;
    }
    return json;
}

static void expect_json(struct bytes text, const json_t *expected)
{
    bool is_inconclusive;
    AUTO(json) json_t *json = parse_reference_json(text, &is_inconclusive);
    assert(expected ? json_equal(json, expected) : json || is_inconclusive);
}

static void check_strings(struct bytes text)
{
    AUTO(json) json_t *string = json_stringn(text.data, text.size);
    AUTO(buffer) struct buffer quoted = {};
    AUTO(buffer) struct buffer storage = {};
    assert(utf8_is_valid(text) == (string != nullptr));
    assert(json_text_quote(&quoted, text) == (string != nullptr));
    if (!string)
        return;
    expect_json((struct bytes){quoted.data, quoted.size}, string);
    assert(
        bytes_equal(json_text_unquote(&storage, (struct bytes){quoted.data, quoted.size}), text));
}

static void fuzz_json(const struct input *input)
{
    struct bytes text = input->fields[0], name, value;
    check_strings(text);
    struct json_member_iterator members = json_members_begin(text);
    while (json_members_read_next(&members, &name, &value)) {
        assert(is_within(name, text) && is_within(value, text));
        expect_json(name, nullptr);
        expect_json(value, nullptr);
    }
    bool is_inconclusive;
    AUTO(json) json_t *json = parse_reference_json(text, &is_inconclusive);
    if (!is_inconclusive && !(members.invalid_reason && strstr(members.invalid_reason, "nested")))
        assert(json_is_object(json) == !members.invalid_reason);

    AUTO(buffer) struct buffer compact = {};
    bool compacted = json_text_compact(&compact, text);
    if (json) {
        assert(compacted);
        expect_json((struct bytes){compact.data, compact.size}, json);
    }
}

static void fuzz_scalars(const struct input *input)
{
    struct bytes text = input->fields[0];
    int64_t number;
    if (integer_parse(text, &number)) {
        char *end;
        errno = 0;
        assert(strtoll(input->strings[0], &end, 10) == number && errno == 0);
        assert(end == input->strings[0] + text.size);
    }
    AUTO(buffer) struct buffer out = {};
    struct instant instant, reparsed;
    int64_t time_us, reparsed_us;
    if (time_of_day_parse(text, &time_us)) {
        time_of_day_format(&out, time_us);
        assert(time_of_day_parse((struct bytes){out.data, out.size}, &reparsed_us));
        assert((time_us - reparsed_us) % DAY_US == 0);
    } else if (instant_parse(text, &instant)) {
        assert(instant.time_us >= 0 && instant.time_us < DAY_US);
        instant_format(&out, instant, 6);
        struct tm date;
        gmtime_r(&(time_t){instant.days * 86400}, &date);
        if (date.tm_year < -1900 || date.tm_year > 9999 - 1900)
            return;
        AUTO(string)
        char *day =
            string_format("%04d-%02d-%02d", date.tm_year + 1900, date.tm_mon + 1, date.tm_mday);
        assert(strncmp(buffer_get_string(&out), day, strlen(day)) == 0);
        assert(instant_parse((struct bytes){out.data, out.size}, &reparsed));
        assert(reparsed.days == instant.days && reparsed.time_us == instant.time_us);
    }
}

static constexpr int PAYLOAD = 3;

static const char *const column_names[] = {"id",      "aggregate_type", "aggregate_id",
                                           "payload", "type",           "headers",
                                           "trace",   "part",           "moment"};

/* Flags and one row. Each input field sets one part, selected by its first byte. */
struct record_scenario {
    struct record_options options;
    uint32_t types[ARRAY_LENGTH(column_names)];
    struct bytes values[ARRAY_LENGTH(column_names)];
    bool has_invalid_value; /* Postgres cannot output one of the values for its type */
};

/* `field` is the column index as a digit, a type code and the value; the digit alone is NULL. */
static void set_column(struct record_scenario *scenario, struct bytes field)
{
    static const char letters[] = "tjbusilBTZdmzfn";
    static const uint32_t types[] = {
        PG_TYPE_TEXT,    PG_TYPE_JSONB,  PG_TYPE_BYTEA,   PG_TYPE_UUID,      PG_TYPE_SMALLINT,
        PG_TYPE_INTEGER, PG_TYPE_BIGINT, PG_TYPE_BOOLEAN, PG_TYPE_TIMESTAMP, PG_TYPE_TIMESTAMPTZ,
        PG_TYPE_DATE,    PG_TYPE_TIME,   PG_TYPE_TIMETZ,  PG_TYPE_DOUBLE,    PG_TYPE_NUMERIC};
    size_t index = (size_t)(field.data[0] - '0');
    scenario->values[index] = (struct bytes){};
    if (field.size < 2)
        return;
    const char *letter = memchr(letters, field.data[1], sizeof(letters) - 1);
    scenario->types[index] = letter ? types[letter - letters] : PG_TYPE_TEXT;
    scenario->values[index] = (struct bytes){field.data + 2, field.size - 2};
    bool is_inconclusive;
    AUTO(json) json_t *json = parse_reference_json(scenario->values[index], &is_inconclusive);
    if (letter && strchr("jsilfn", *letter))
        scenario->has_invalid_value |= *letter == 'j' ? !json : !json_is_number(json);
}

static void set_boolean_options(struct record_options *options, const char *letters)
{
    options->format = strchr(letters, 'p')   ? FORMAT_PROTOBUF
                      : strchr(letters, 'c') ? FORMAT_CLOUDEVENTS
                                             : FORMAT_RAW;
    options->key_converter = strchr(letters, 'k')   ? CONVERTER_JSON
                             : strchr(letters, 'K') ? CONVERTER_JSON_SCHEMA
                                                    : CONVERTER_STRING;
    options->value_converter = strchr(letters, 'v')   ? CONVERTER_JSON
                               : strchr(letters, 'V') ? CONVERTER_JSON_SCHEMA
                                                      : CONVERTER_STRING;
    options->tombstones = strchr(letters, 't');
    options->expand_json = strchr(letters, 'e');
}

static void set_option(struct record_options *options, char letter, char *value)
{
    static const char letters[] = "txyikHrpsCS";
    char **const fields[] = {
        &options->topic,        &options->topic_regex,      &options->topic_replacement,
        &options->id_column,    &options->key_column,       &options->headers_column,
        &options->trace_column, &options->partition_column, &options->timestamp,
        &options->content_type, &options->event_source,
    };
    const char *found = strchr(letters, letter);
    if (found)
        *fields[found - letters] = value;
    else if (letter == 'h')
        string_list_add(&options->headers, value);
    else if (letter == 'n')
        string_list_add(&options->omitted_headers, value);
    else if (letter == 'e')
        string_list_add(&options->envelope, value);
    else if (letter == 'o')
        set_boolean_options(options, value);
}

static void build_scenario(struct record_scenario *scenario, const struct input *input)
{
    static char topic[] = "events.{aggregate_type}", id[] = "id", key[] = "aggregate_id",
                payload[] = "payload", timestamp[] = "send";
    *scenario = (struct record_scenario){.options = {.topic = topic,
                                                     .id_column = id,
                                                     .key_column = key,
                                                     .payload_column = payload,
                                                     .timestamp = timestamp}};
    for (size_t i = 0; i < ARRAY_LENGTH(column_names); i++) {
        scenario->types[i] = PG_TYPE_TEXT;
        scenario->values[i] = bytes_from_string("1");
    }
    for (size_t i = 0; i < input->count; i++) {
        char *text = input->strings[i];
        if (*text >= '0' && *text < '0' + (int)ARRAY_LENGTH(column_names))
            set_column(scenario, input->fields[i]);
        else if (*text && text[1])
            set_option(&scenario->options, *text, text + 1);
    }
}

static void add_bytes(struct buffer *out, struct bytes bytes)
{
    buffer_append(out, &(size_t){bytes.data ? bytes.size : SIZE_MAX}, sizeof(size_t));
    buffer_append(out, bytes.data, bytes.size);
}

/* Routes the row, and copies every byte of its record to `copy`. */
static bool route_row(struct router *router, const struct row *row, struct record *record,
                      struct buffer *copy)
{
    static const char legal[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    struct error err;
    add_bytes(copy, router_get_event_id(router, row));
    if (!router_route_row(router, row, record, &err)) {
        expect_error(&err, ERROR_BAD_EVENT);
        return false;
    }
    assert(record->topic.size > 0 && record->topic.size <= 249);
    assert(!bytes_equal(record->topic, bytes_from_string(".")) &&
           !bytes_equal(record->topic, bytes_from_string("..")));
    for (size_t i = 0; i < record->topic.size; i++)
        assert(memchr(legal, record->topic.data[i], sizeof(legal) - 1));
    assert(record->partition >= -1 && record->timestamp_ms >= 0);
    add_bytes(copy, record->topic);
    add_bytes(copy, record->key);
    add_bytes(copy, record->value);
    for (size_t i = 0; i < record->header_count; i++) {
        assert(record->headers[i].name.data);
        add_bytes(copy, record->headers[i].name);
        add_bytes(copy, record->headers[i].value);
    }
    return true;
}

static void check_row(struct router *router, const struct record_scenario *scenario,
                      const struct row *row)
{
    const struct record_options *options = &scenario->options;
    struct record record;
    AUTO(buffer) struct buffer first = {};
    AUTO(buffer) struct buffer second = {};
    if (!route_row(router, row, &record, &first))
        return;
    assert(route_row(router, row, &record, &second));
    assert(first.size == second.size && memcmp(first.data, second.data, first.size) == 0);

    if (options->key_converter != CONVERTER_STRING && record.key.data &&
        !scenario->has_invalid_value)
        expect_json(record.key, nullptr);
    if (options->format == FORMAT_PROTOBUF || (options->tombstones && !record.value.data))
        return;
    if (options->value_converter != CONVERTER_STRING) {
        if (record.value.data && !scenario->has_invalid_value)
            expect_json(record.value, nullptr);
    } else if (row->values == scenario->values && scenario->types[PAYLOAD] == PG_TYPE_TEXT) {
        assert(bytes_equal(record.value, scenario->values[PAYLOAD]));
    }
}

static void check_messages(struct router *router, const struct record_scenario *scenario,
                           struct row row, const struct input *input)
{
    struct logical_message_parser *message_parser =
        logical_message_parser_new(&scenario->options, "prefix");
    for (size_t i = 0; i < input->count; i++) {
        if (input->strings[i][0] != '{' && input->strings[i][0] != ' ')
            continue;
        logical_message_parse(message_parser, input->fields[i], &row);
        if (row.invalid_reason)
            assert(bytes_equal(row.values[0], input->fields[i]));
        else
            expect_json(input->fields[i], nullptr);
        check_row(router, scenario, &row);
    }
    logical_message_parser_free(message_parser);
}

static void fuzz_router(const struct input *input)
{
    struct record_scenario scenario;
    build_scenario(&scenario, input);
    AUTO(diagnostics) struct diagnostics usage_errors = {};
    struct record_template *template = record_template_new(&scenario.options, &usage_errors);
    struct router *router = template ? router_new(template) : nullptr;
    AUTO(relation) struct relation *relation = relation_new("shop", "outbox");
    for (size_t i = 0; i < ARRAY_LENGTH(column_names); i++)
        relation_add_column(relation, column_names[i], scenario.types[i], -1);
    const struct row row = {.relation = relation,
                            .values = scenario.values,
                            .position = {0x16B374D848, 1},
                            .commit_time_us = 1'700'000'000'000'000,
                            .xid = 700,
                            .database = "shop"};
    if (router) {
        check_row(router, &scenario, &row);
        check_messages(router, &scenario, row, input);
    } else {
        expect_error(&usage_errors.items[0], ERROR_USAGE);
    }
    router_free(router);
    record_template_free(template);
    string_list_deinit(&scenario.options.headers);
    string_list_deinit(&scenario.options.omitted_headers);
    string_list_deinit(&scenario.options.envelope);
}

const struct parser parsers[] = {{'r', fuzz_router}, {'j', fuzz_json}, {'s', fuzz_scalars}};
const size_t parser_count = ARRAY_LENGTH(parsers);
