/* Fuzzes the parsers of replication messages, LSNs, snapshots, timeline histories and COPY rows. */
#include "fuzz.h"
#include "walpost/policy/timeline.h"
#include "walpost/protocol/copy_text.h"
#include "walpost/protocol/pgoutput.h"
#include "walpost/protocol/replication_message.h"
#include "walpost/protocol/snapshot.h"

#include <endian.h>
#include <strings.h>

/* Re-encoding the row must reproduce `message` exactly. */
static void check_insert(const struct pgoutput_message *decoded, struct bytes message)
{
    const struct row *row = &decoded->row;
    assert(row->relation == decoded->table->relation && decoded->table->role != TABLE_OTHER);
    if (row->invalid_reason)
        return;
    AUTO(buffer) struct buffer encoded = {};
    buffer_append_string(&encoded, "I");
    buffer_append(&encoded, &(uint32_t){htobe32(decoded->table->oid)}, 4);
    buffer_append_string(&encoded, "N");
    buffer_append(&encoded, &(uint16_t){htobe16((uint16_t)row->relation->column_count)}, 2);
    for (size_t i = 0; i < row->relation->column_count; i++) {
        struct bytes value = row->values[i];
        buffer_append_string(&encoded, value.data ? "t" : "n");
        if (!value.data)
            continue;
        buffer_append(&encoded, &(uint32_t){htobe32((uint32_t)value.size)}, 4);
        buffer_append(&encoded, value.data, value.size);
    }
    assert(bytes_equal((struct bytes){encoded.data, encoded.size}, message));
}

struct decoder_state {
    struct pgoutput *decoder;
    bool in_transaction;
    struct position position;
};

/* A position depends only on the message tags, not on which tables are skipped. */
static void check_message(struct decoder_state *stream, struct bytes message,
                          const struct pgoutput_message *out)
{
    char tag = message.data[0];
    bool has_ordinal = tag == 'I' || (tag == 'M' && message.data[1] != 0);
    assert(stream->in_transaction ? tag != 'B' : tag != 'C' && !has_ordinal);
    stream->position.ordinal += has_ordinal;
    if (tag == 'B') {
        assert(out->kind == PGOUTPUT_BEGIN);
        stream->position = position_from_boundary(out->row.position.lsn);
    } else if (tag == 'C') {
        assert(out->kind == PGOUTPUT_COMMIT && out->end_lsn > stream->position.lsn);
    } else if (tag == 'M') {
        assert(out->kind ==
               (has_ordinal ? PGOUTPUT_LOGICAL_MESSAGE : PGOUTPUT_NON_TRANSACTIONAL_MESSAGE));
        assert(is_within(out->content, message) &&
               is_within(bytes_from_string(out->prefix), message));
    } else if (out->kind != PGOUTPUT_NONE) {
        assert(tag == 'I' && out->kind == PGOUTPUT_INSERT);
        check_insert(out, message);
        out->table->role = out->table->oid % 2 ? TABLE_OUTBOX : TABLE_OTHER;
    }
    if (has_ordinal && out->kind != PGOUTPUT_NONE)
        assert(position_equal(out->row.position, stream->position));
    stream->in_transaction = tag == 'B' || (stream->in_transaction && tag != 'C');
    assert(pgoutput_is_in_transaction(stream->decoder) == stream->in_transaction);
}

static void fuzz_pgoutput(const struct input *input)
{
    struct decoder_state stream = {.decoder = pgoutput_new()};
    for (size_t i = 0; i < input->count; i++) {
        struct pgoutput_message decoded;
        struct error err;
        if (!pgoutput_decode(stream.decoder, input->fields[i], &decoded, &err)) {
            expect_error(&err, ERROR_UNAVAILABLE);
            break;
        }
        check_message(&stream, input->fields[i], &decoded);
    }
    pgoutput_free(stream.decoder);
}

static void fuzz_replication_message(const struct input *input)
{
    struct bytes bytes = input->fields[0];
    bool data = bytes.size >= 25 && bytes.data[0] == 'w';
    bool is_keepalive = bytes.size == 18 && bytes.data[0] == 'k';
    struct replication_message frame;
    struct error err;
    bool is_decoded = replication_message_decode(bytes, &frame, &err);
    assert(is_decoded == (data || is_keepalive));
    if (!is_decoded)
        expect_error(&err, ERROR_UNAVAILABLE);
    else if (is_keepalive)
        assert(!frame.payload.data);
    else
        assert(frame.payload.data == bytes.data + 25 && frame.payload.size == bytes.size - 25 &&
               frame.wal_end == 0);
}

static void fuzz_binary_copy(const struct input *input)
{
    for (size_t i = 0; i < input->count; i++) {
        struct bytes bytes = input->fields[i], value;
        struct error err;
        if (!replication_message_decode_copy_row(bytes, i == 0, &value, &err))
            expect_error(&err, ERROR_UNAVAILABLE);
        else if (value.data)
            assert(is_within(value, bytes) && value.data + value.size == bytes.data + bytes.size);
        else
            assert(memcmp(bytes.data + bytes.size - 2, "\xff\xff", 2) == 0);
    }
}

static void fuzz_lsn(const struct input *input)
{
    const char *text = input->strings[0];
    lsn_t lsn = lsn_parse(text);
    if (lsn == 0)
        return;
    int high = (int)strcspn(text, "/");
    AUTO(string)
    char *encoded = string_format("%0*" PRIX32 "/%0*" PRIX32, high, (uint32_t)(lsn >> 32),
                                  (int)strlen(text) - high - 1, (uint32_t)lsn);
    assert(strcasecmp(encoded, text) == 0);
}

static void fuzz_snapshot(const struct input *input)
{
    struct snapshot snapshot = {};
    for (size_t i = 0; i < input->count; i++) {
        snapshot_parse(&snapshot, input->strings[i]);
        assert(!snapshot_is_xid_visible(&snapshot, snapshot.xmax));
        for (size_t k = 0; k < snapshot.active_xid_count; k++)
            assert(!snapshot_is_xid_visible(&snapshot, snapshot.active_xids[k]));
    }
    snapshot_deinit(&snapshot);
}

/* For any history file, the last event sent is below the limit. */
static void fuzz_timeline_history(const struct input *input)
{
    const struct server_identity identity = {1, 9, UINT32_MAX, input->strings[0]};
    for (uint32_t timeline = 1; timeline <= 3; timeline++) {
        const struct resume_point resume_point = {.system_id = 1,
                                                  .timeline = timeline,
                                                  .position = position_from_boundary(0x3000100),
                                                  .last_event_lsn = 0x3000000};
        struct position limit;
        struct error err;
        if (timeline_find_valid_limit(&identity, &resume_point, &limit, &err))
            assert(limit.lsn > resume_point.last_event_lsn && limit.ordinal == 0);
        else
            expect_error(&err, ERROR_GAP);
    }
}

static void add_escaped(struct buffer *line, struct bytes value)
{
    static const char special[] = "\\\b\f\n\r\t\v";
    for (size_t i = 0; i < value.size; i++) {
        const char *found = memchr(special, value.data[i], sizeof(special) - 1);
        if (found)
            buffer_printf(line, "\\%c", "\\bfnrtv"[found - special]);
        else
            buffer_append(line, &value.data[i], 1);
    }
}

static void fuzz_copy_text(const struct input *input)
{
    struct bytes *values = memory_new(input->count, sizeof(*values));
    AUTO(buffer) struct buffer line = {};
    for (size_t i = 0; i < input->count; i++) {
        add_escaped(&line, input->fields[i]);
        buffer_append_string(&line, i + 1 < input->count ? "\t" : "\n");
    }
    assert(copy_text_split_line(line.data, line.size, values, input->count));
    for (size_t i = 0; i < input->count; i++)
        assert(bytes_equal(values[i], input->fields[i]));

    struct bytes raw = {input->strings[0], input->fields[0].size};
    if (copy_text_split_line(input->strings[0], raw.size, values, input->count))
        for (size_t i = 0; i < input->count; i++)
            assert(!values[i].data || is_within(values[i], raw));
    free(values);
}

const struct parser parsers[] = {
    {'p', fuzz_pgoutput},    {'f', fuzz_replication_message}, {'l', fuzz_lsn},
    {'s', fuzz_snapshot},    {'h', fuzz_timeline_history},    {'c', fuzz_copy_text},
    {'b', fuzz_binary_copy},
};
const size_t parser_count = ARRAY_LENGTH(parsers);
