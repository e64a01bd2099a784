/* Fuzzes input from peers: the dead-letter topic, HTTP requests, and text for the log. */
#include "fuzz.h"
#include "walpost/observability/http_endpoints.h"
#include "walpost/observability/http_server.h"
#include "walpost/observability/log.h"
#include "walpost/observability/printable.h"
#include "walpost/record/dead_letter.h"
#include "walpost/record/dead_letter_index.h"
#include "walpost/util/utf8.h"

struct chunk_list {
    struct buffer *values;
    size_t count;
    size_t limit_bytes;
    bool has_last_chunk;
};

static void store_chunk(void *context, const struct record *record, bool last)
{
    struct chunk_list *chunks = context;
    struct dead_letter_key key = dead_letter_parse_key(record->key);
    assert(!chunks->has_last_chunk && key.chunk_number == chunks->count + 1 &&
           last == (key.chunk_number == key.chunk_count));
    assert(record_get_size(record) < chunks->limit_bytes);
    chunks->has_last_chunk = last;
    chunks->values = memory_resize(chunks->values, chunks->count + 1, sizeof(struct buffer));
    chunks->values[chunks->count] = (struct buffer){};
    buffer_append(&chunks->values[chunks->count++], record->value.data, record->value.size);
}

static void expect_same_row(const struct row *a, const struct row *b)
{
    assert(position_equal(a->position, b->position) && a->xid == b->xid);
    assert(a->commit_time_us == b->commit_time_us);
    assert(bytes_equal(bytes_from_string(a->invalid_reason), bytes_from_string(b->invalid_reason)));
    assert(strcmp(a->relation->name, b->relation->name) == 0);
    assert(a->relation->column_count == b->relation->column_count);
    for (size_t i = 0; i < a->relation->column_count; i++) {
        const struct column *left = &a->relation->columns[i], *right = &b->relation->columns[i];
        assert(strcmp(left->name, right->name) == 0 && left->type_oid == right->type_oid);
        assert(bytes_equal(a->values[i], b->values[i]));
    }
}

/* Every encoded row must decode unchanged, for any chunk size. */
static void check_round_trip(const struct row *row, struct bytes id, const char *reason)
{
    const struct dead_letter dead_letter = {row, id, reason, "7/shop/walpost"};
    struct chunk_list chunks = {.limit_bytes = 512 + id.size * 16};
    dead_letter_encode(&dead_letter, "letters", chunks.limit_bytes, store_chunk, &chunks);
    struct bytes *values = memory_new(chunks.count, sizeof(*values));
    for (size_t i = 0; i < chunks.count; i++)
        values[i] = (struct bytes){chunks.values[i].data, chunks.values[i].size};
    struct error err;
    AUTO(dead_letter) struct dead_letter *decoded = dead_letter_decode(values, chunks.count, &err);
    assert(chunks.has_last_chunk && decoded && strcmp(decoded->reason, reason) == 0);
    expect_same_row(decoded->row, row);
    for (size_t i = 0; i < chunks.count; i++)
        buffer_deinit(&chunks.values[i]);
    free(chunks.values);
    free(values);
}

static void fuzz_dead_letter_decode(const struct input *input)
{
    struct error err;
    AUTO(dead_letter)
    struct dead_letter *decoded = dead_letter_decode(input->fields, input->count, &err);
    if (decoded)
        check_round_trip(decoded->row, decoded->event_id, decoded->reason);
    else
        expect_error(&err, ERROR_BAD_EVENT);
}

static void fuzz_dead_letter_round_trip(const struct input *input)
{
    AUTO(relation) struct relation *relation = relation_new("shop", input->strings[0]);
    for (size_t i = 0; i < input->count; i++)
        relation_add_column(relation, input_get_string(input, i + 1), (uint32_t)i, -1);
    const struct row row = {.relation = relation, .values = input->fields, .position = {8, 1}};
    check_round_trip(&row, input->fields[0], input_get_string(input, 1));
}

static void check_index_entry(const struct dead_letter_entry *entry, const struct input *input)
{
    uint64_t seen_chunk_mask = 0;
    assert(entry->chunk_count > 0 && entry->complete_chunk_count <= entry->chunk_count);
    for (size_t i = 0; i < entry->chunk_count; i++) {
        const struct dead_letter_chunk *chunk = &entry->chunks[i];
        struct dead_letter_key key = dead_letter_parse_key(chunk->key);
        assert(bytes_equal(key.name, entry->name) && key.chunk_number == chunk->number);
        assert(input->strings[chunk->offset][0] != '-');
        if (i < entry->complete_chunk_count) {
            assert(key.chunk_count == entry->complete_chunk_count &&
                   !(seen_chunk_mask >> (key.chunk_number - 1) & 1));
            assert(key.chunk_set_id == dead_letter_parse_key(entry->chunks[0].key).chunk_set_id);
            seen_chunk_mask |= UINT64_C(1) << (key.chunk_number - 1);
        }
    }
}

/* Each field is a record's key, after a minus for a tombstone or any other byte for a value. */
static void fuzz_dead_letter_index(const struct input *input)
{
    struct dead_letter_index *index = dead_letter_index_new();
    for (size_t i = 0; i < input->count; i++) {
        struct bytes field = input->fields[i];
        if (field.size > 0)
            dead_letter_index_add_record(index, (struct bytes){field.data + 1, field.size - 1},
                                         (int64_t)i, field.data[0] == '-');
    }
    size_t count;
    const struct dead_letter_entry *entries = dead_letter_index_finish(index, &count);
    for (size_t i = 0; i < count; i++)
        check_index_entry(&entries[i], input);
    dead_letter_index_free(index);
}

/* These three functions replace the TCP server at link time, so that no socket is opened. */
struct http_server {
    http_request_handler *handle_request;
    void *context;
};
static struct http_server stub_server;

struct http_server *http_server_new(struct event_base *, const struct listen_address *,
                                    http_request_handler *handler, void *context, struct error *)
{
    stub_server = (struct http_server){handler, context};
    return &stub_server;
}

void http_server_free(struct http_server *server)
{
    *server = (struct http_server){};
}

int http_server_get_port(const struct http_server *)
{
    return 0;
}

static void fill_gauges(void *context, struct relay_gauges *gauges)
{
    gauges->not_ready_reason = context;
}

static void fuzz_http(const struct input *input)
{
    struct error err;
    log_configure(LOG_FORMAT_TEXT, LOG_LEVEL_ERROR);
    struct metrics *metrics = metrics_new("walpost");
    metrics_get_topic_counters(metrics, input_get_string(input, 2));
    struct http_endpoints *http =
        http_endpoints_new(nullptr, nullptr, metrics, fill_gauges,
                           input->count > 1 ? input->strings[1] : nullptr, &err);
    bool head = strncmp(input->strings[0], "HEAD", 4) == 0;
    AUTO(buffer) struct buffer reply = {};
    stub_server.handle_request(stub_server.context, input->strings[0], &reply);

    const char *text = buffer_get_string(&reply);
    const char *length = strstr(text, "\r\nContent-Length: ");
    const char *body = strstr(text, "\r\n\r\n");
    assert(strncmp(text, "HTTP/1.1 ", 9) == 0 && length && body && length < body);
    size_t body_size = reply.size - (size_t)(body + 4 - text);
    assert(body_size == strtoul(length + 18, nullptr, 10) || (head && body_size == 0));
    http_endpoints_free(http);
    metrics_free(metrics);
}

static void fuzz_printable(const struct input *input)
{
    AUTO(buffer) struct buffer escaped_once = {};
    AUTO(buffer) struct buffer escaped_twice = {};
    printable_append_string(&escaped_once, input->strings[0], " ");
    printable_append_string(&escaped_twice, buffer_get_string(&escaped_once), " ");
    assert(utf8_is_valid(bytes_from_string(escaped_once.data)) &&
           !strpbrk(escaped_once.data, "\n\r\b\033"));
    assert(strcmp(escaped_once.data, buffer_get_string(&escaped_twice)) == 0);
}

const struct parser parsers[] = {
    {'s', fuzz_dead_letter_decode}, {'n', fuzz_dead_letter_round_trip},
    {'k', fuzz_dead_letter_index},  {'h', fuzz_http},
    {'p', fuzz_printable},
};
const size_t parser_count = ARRAY_LENGTH(parsers);
