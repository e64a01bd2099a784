/* Encodes rows as dead-letter records and decodes them, without loss. */
#include "walpost/record/dead_letter.h"

#include "dead_letter.pb-c.h"
#include "walpost/util/buffer.h"
#include "walpost/util/utf8.h"

#include <endian.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <sys/param.h>

static constexpr int FORMAT_VERSION = 1;
/* A batch's header, a record's lengths, the version field and a chunk's key suffix. */
static constexpr int RECORD_OVERHEAD_BYTES = 192;
/* So that a reader's memory does not depend on the topic's limit. */
static constexpr int MAX_RECORD_BYTES = 1'000'000;
static constexpr int MIN_CHUNK_BYTES = 32;

/* protobuf-c takes mutable pointers even to what it only reads. */
static char *cast_away_const(const char *text)
{
    return (char *)(uintptr_t)text; /* NOLINT(performance-no-int-to-ptr) */
}

static ProtobufCBinaryData to_binary_data(struct bytes bytes)
{
    return (ProtobufCBinaryData){bytes.size, (uint8_t *)cast_away_const(bytes.data)};
}

static struct bytes from_binary_data(ProtobufCBinaryData binary)
{
    return (struct bytes){binary.data ? (const char *)binary.data : "", binary.len};
}

static void pack_message(const ProtobufCMessage *message, struct buffer *out)
{
    out->size = 0;
    char *destination = buffer_reserve(out, protobuf_c_message_get_packed_size(message));
    out->size = protobuf_c_message_pack(message, (uint8_t *)destination);
}

static EVP_MD_CTX *digest_new(void)
{
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    if (!digest || !EVP_DigestInit(digest, EVP_sha256()))
        abort();
    return digest;
}

static void digest_add_number(EVP_MD_CTX *digest, uint64_t number)
{
    uint64_t big_endian = htobe64(number);
    EVP_DigestUpdate(digest, &big_endian, sizeof(big_endian));
}

static void digest_add(EVP_MD_CTX *digest, struct bytes bytes)
{
    digest_add_number(digest, bytes.data ? bytes.size : UINT64_MAX);
    EVP_DigestUpdate(digest, bytes.data, bytes.size);
}

/* Frees `digest`. */
static void digest_finish(EVP_MD_CTX *digest, uint64_t words[4])
{
    EVP_DigestFinal(digest, (unsigned char *)words, nullptr);
    EVP_MD_CTX_free(digest);
    for (size_t i = 0; i < 4; i++)
        words[i] = be64toh(words[i]);
}

/*
 * The name includes a digest of the row, since a replayed row has no position, and after a failover
 * two events can have the same position.
 */
static char *build_name(const struct dead_letter *dead_letter)
{
    const struct row *row = dead_letter->row;
    EVP_MD_CTX *digest = digest_new();
    digest_add(digest, bytes_from_string(row->relation->schema));
    digest_add(digest, bytes_from_string(row->relation->name));
    for (size_t i = 0; i < row->relation->column_count; i++) {
        digest_add(digest, bytes_from_string(row->relation->columns[i].name));
        digest_add(digest, row->values[i]);
    }
    uint64_t words[4];
    digest_finish(digest, words);
    return string_format("%s@" POSITION_FORMAT "@%016" PRIx64 "%016" PRIx64, dead_letter->relay_id,
                         POSITION_ARGS(row->position), words[0], words[1]);
}

struct bytes dead_letter_get_relay_id(struct bytes name)
{
    const char *separator = memrchr(name.data, '@', name.size);
    separator = separator ? memrchr(name.data, '@', (size_t)(separator - name.data)) : nullptr;
    return (struct bytes){name.data, separator ? (size_t)(separator - name.data) : 0};
}

/* Digests a message while it is serialized, so that it is never in memory as a whole. */
struct digest_writer {
    ProtobufCBuffer base;
    EVP_MD_CTX *digest;
};

static void append_to_digest(ProtobufCBuffer *base, size_t size, const uint8_t *data)
{
    EVP_DigestUpdate(((struct digest_writer *)base)->digest, data, size);
}

static uint64_t compute_chunk_set_id(const Walpost__DeadLetter *message, size_t message_bytes,
                                     size_t chunk_bytes)
{
    struct digest_writer writer = {.base.append = append_to_digest, .digest = digest_new()};
    digest_add_number(writer.digest, chunk_bytes);
    digest_add_number(writer.digest, message_bytes);
    protobuf_c_message_pack_to_buffer(&message->base, &writer.base);
    uint64_t words[4];
    digest_finish(writer.digest, words);
    return words[0] | 1;
}

/* `message` points into `dead_letter`, and into `columns`, which has an element for each column. */
static void fill_message(const struct dead_letter *dead_letter,
                         Walpost__DeadLetter__Column *columns, Walpost__DeadLetter *message)
{
    const struct row *row = dead_letter->row;
    message->reason = cast_away_const(dead_letter->reason);
    message->origin = cast_away_const(dead_letter->relay_id);
    message->event_id = to_binary_data(dead_letter->event_id);
    message->commit_lsn = row->position.lsn;
    message->ordinal = row->position.ordinal;
    message->commit_time_us = row->commit_time_us;
    message->xid = row->xid;
    message->schema = row->relation->schema;
    message->table = row->relation->name;
    message->fault = cast_away_const(row->invalid_reason);
    for (size_t i = 0; i < message->n_columns; i++) {
        const struct column *column = &row->relation->columns[i];
        Walpost__DeadLetter__Column *out = message->columns[i] = &columns[i];
        walpost__dead_letter__column__init(out);
        out->name = column->name;
        out->value = to_binary_data(row->values[i]);
        out->is_null = !row->values[i].data;
        out->type_oid = column->type_oid;
        out->type_modifier = column->type_modifier;
        out->not_null = column->not_null;
        out->default_sql = column->default_sql;
        out->n_enum_labels = column->enum_labels.count;
        out->enum_labels = column->enum_labels.items;
    }
}

struct chunk_writer {
    struct record record; /* keyed by the dead letter's name */
    void (*emit)(void *context, const struct record *record, bool is_last);
    void *context;
};

static void emit_record(const struct chunk_writer *writer, struct bytes key,
                        Walpost__DeadLetterRecord *chunk, bool is_last)
{
    AUTO(buffer) struct buffer value = {};
    chunk->version = FORMAT_VERSION;
    pack_message(&chunk->base, &value);
    struct record record = writer->record;
    record.key = key;
    record.value = (struct bytes){value.data, value.size};
    writer->emit(writer->context, &record, is_last);
}

/* Returns the suffix that follows the name in a chunk's key. The caller frees it. */
static char *format_key_suffix(uint64_t chunk_set_id, size_t chunk_number, size_t chunk_count)
{
    return string_format("#%016" PRIx64 ":%zu/%zu", chunk_set_id, chunk_number, chunk_count);
}

/* Splits a message into chunks while it is serialized. */
struct chunk_splitter {
    ProtobufCBuffer base;
    const struct chunk_writer *writer;
    uint64_t chunk_set_id;
    size_t chunk_bytes;
    size_t chunk_count;
    size_t emitted_count;
    struct buffer chunk;
};

static void flush_chunk(struct chunk_splitter *splitter)
{
    size_t number = ++splitter->emitted_count;
    AUTO(string)
    char *suffix = format_key_suffix(splitter->chunk_set_id, number, splitter->chunk_count);
    AUTO(string) char *key = string_format("%s%s", splitter->writer->record.key.data, suffix);
    Walpost__DeadLetterRecord chunk = WALPOST__DEAD_LETTER_RECORD__INIT;
    chunk.content_case = WALPOST__DEAD_LETTER_RECORD__CONTENT_PIECE;
    chunk.piece = to_binary_data((struct bytes){splitter->chunk.data, splitter->chunk.size});
    emit_record(splitter->writer, bytes_from_string(key), &chunk, number == splitter->chunk_count);
    splitter->chunk.size = 0;
}

static void append_to_chunks(ProtobufCBuffer *base, size_t size, const uint8_t *data)
{
    struct chunk_splitter *splitter = (struct chunk_splitter *)base;
    for (size_t offset = 0, count; offset < size; offset += count) {
        if (splitter->chunk.size == splitter->chunk_bytes)
            flush_chunk(splitter);
        count = MIN(size - offset, splitter->chunk_bytes - splitter->chunk.size);
        buffer_append(&splitter->chunk, data + offset, count);
    }
}

static void emit_chunks(const struct chunk_writer *writer, const Walpost__DeadLetter *message,
                        size_t chunk_bytes)
{
    size_t message_bytes = walpost__dead_letter__get_packed_size(message);
    struct chunk_splitter splitter = {
        .base.append = append_to_chunks,
        .writer = writer,
        .chunk_set_id = compute_chunk_set_id(message, message_bytes, chunk_bytes),
        .chunk_bytes = chunk_bytes,
        .chunk_count = (message_bytes + chunk_bytes - 1) / chunk_bytes};
    protobuf_c_message_pack_to_buffer(&message->base, &splitter.base);
    flush_chunk(&splitter);
    buffer_deinit(&splitter.chunk);
}

void dead_letter_encode(const struct dead_letter *dead_letter, const char *topic,
                        size_t max_record_bytes,
                        void (*emit)(void *context, const struct record *record, bool is_last),
                        void *context)
{
    if (max_record_bytes > MAX_RECORD_BYTES)
        max_record_bytes = MAX_RECORD_BYTES;
    AUTO(string) char *name = build_name(dead_letter);
    /* The headers may be truncated, since the value contains both in full. */
    const struct header headers[] = {
        {bytes_from_string("reason"),
         utf8_truncate(bytes_from_string(dead_letter->reason), max_record_bytes / 4)},
        {bytes_from_string("id"), utf8_truncate(dead_letter->event_id, max_record_bytes / 16)},
    };
    const struct chunk_writer writer = {
        .record = {.topic = bytes_from_string(topic),
                   .key = bytes_from_string(name),
                   .headers = headers,
                   .header_count = dead_letter->event_id.data ? 2 : 1},
        .emit = emit,
        .context = context,
    };
    size_t overhead = record_get_size(&writer.record) + RECORD_OVERHEAD_BYTES;
    size_t max_chunk_bytes = max_record_bytes > overhead + MIN_CHUNK_BYTES
                                 ? max_record_bytes - overhead
                                 : MIN_CHUNK_BYTES;

    Walpost__DeadLetter message;
    walpost__dead_letter__init(&message);
    message.n_columns = dead_letter->row->relation->column_count;
    message.columns = memory_new(message.n_columns, sizeof(void *));
    Walpost__DeadLetter__Column *columns = memory_new(message.n_columns, sizeof(*columns));
    fill_message(dead_letter, columns, &message);
    if (walpost__dead_letter__get_packed_size(&message) <= max_chunk_bytes) {
        Walpost__DeadLetterRecord unchunked = WALPOST__DEAD_LETTER_RECORD__INIT;
        unchunked.content_case = WALPOST__DEAD_LETTER_RECORD__CONTENT_LETTER;
        unchunked.letter = &message;
        emit_record(&writer, writer.record.key, &unchunked, true);
    } else {
        emit_chunks(&writer, &message, max_chunk_bytes);
    }
    free(columns);
    free(message.columns);
}

struct dead_letter_key dead_letter_parse_key(struct bytes key)
{
    const struct dead_letter_key unchunked = {.name = key, .chunk_number = 1, .chunk_count = 1};
    const char *separator = key.size > 0 ? memrchr(key.data, '#', key.size) : nullptr;
    char suffix[48] = {};
    size_t size = separator ? (size_t)(key.data + key.size - separator) : 0;
    if (!separator || size >= sizeof(suffix))
        return unchunked;
    memcpy(suffix, separator, size);

    struct dead_letter_key chunk_key = {.name = {key.data, key.size - size}};
    /* NOLINTNEXTLINE(cert-err34-c,*-string-to-number-conversion): the widths rule out overflow. */
    sscanf(suffix, "#%16" SCNx64 ":%9" SCNu32 "/%9" SCNu32, &chunk_key.chunk_set_id,
           &chunk_key.chunk_number, &chunk_key.chunk_count);
    /* Accept only the canonical format, so that two keys never identify the same chunk. */
    AUTO(string)
    char *canonical_suffix =
        format_key_suffix(chunk_key.chunk_set_id, chunk_key.chunk_number, chunk_key.chunk_count);
    bool is_valid =
        bytes_equal(bytes_from_string(canonical_suffix), (struct bytes){separator, size}) &&
        chunk_key.chunk_set_id != 0 && chunk_key.chunk_number >= 1 &&
        chunk_key.chunk_number <= chunk_key.chunk_count;
    return is_valid ? chunk_key : unchunked;
}

struct decoded_dead_letter {
    struct dead_letter dead_letter; /* first, so that a cast converts between the two */
    struct row row;
    struct bytes *values;
    Walpost__DeadLetter *message;
};

static Walpost__DeadLetterRecord *chunk_unpack(struct bytes value)
{
    return walpost__dead_letter_record__unpack(nullptr, value.size, (const uint8_t *)value.data);
}

static void chunk_free(Walpost__DeadLetterRecord *chunk)
{
    walpost__dead_letter_record__free_unpacked(chunk, nullptr);
}
DEFINE_AUTO(chunk, Walpost__DeadLetterRecord *, chunk_free)

static Walpost__DeadLetter *join_chunks(const struct bytes *chunks, size_t chunk_count,
                                        struct error *err)
{
    error_write(err, ERROR_BAD_EVENT, "the record is corrupt, or is not a dead letter");
    AUTO(buffer) struct buffer body = {};
    for (size_t i = 0; i < chunk_count; i++) {
        AUTO(chunk) Walpost__DeadLetterRecord *chunk = chunk_unpack(chunks[i]);
        if (chunk && chunk->version > FORMAT_VERSION) {
            error_write(err, ERROR_BAD_EVENT, "it has format version %" PRIu32, chunk->version);
            error_write_hint(err, "Read it with the newer walpost that wrote it.");
        }
        if (!chunk || chunk->version != FORMAT_VERSION)
            return nullptr;
        if (chunk->content_case == WALPOST__DEAD_LETTER_RECORD__CONTENT_LETTER &&
            chunk_count == 1) {
            Walpost__DeadLetter *unchunked = chunk->letter;
            chunk->letter = nullptr;
            return unchunked;
        }
        if (chunk->content_case != WALPOST__DEAD_LETTER_RECORD__CONTENT_PIECE)
            return nullptr;
        buffer_append(&body, chunk->piece.data, chunk->piece.len);
    }
    return walpost__dead_letter__unpack(nullptr, body.size, (const uint8_t *)body.data);
}

static struct relation *build_relation(const Walpost__DeadLetter *message)
{
    struct relation *relation = relation_new(message->schema, message->table);
    for (size_t i = 0; i < message->n_columns; i++) {
        const Walpost__DeadLetter__Column *in = message->columns[i];
        struct column *column =
            relation_add_column(relation, in->name, in->type_oid, in->type_modifier);
        column->not_null = in->not_null;
        column->default_sql = *in->default_sql ? string_copy(in->default_sql) : nullptr;
        for (size_t k = 0; k < in->n_enum_labels; k++)
            string_list_add(&column->enum_labels, in->enum_labels[k]);
    }
    return relation;
}

struct dead_letter *dead_letter_decode(const struct bytes *chunks, size_t chunk_count,
                                       struct error *err)
{
    Walpost__DeadLetter *message = join_chunks(chunks, chunk_count, err);
    if (!message)
        return nullptr;
    struct decoded_dead_letter *decoded = memory_new(1, sizeof(*decoded));
    decoded->message = message;
    decoded->values = memory_new(message->n_columns, sizeof(struct bytes));
    for (size_t i = 0; i < message->n_columns; i++)
        if (!message->columns[i]->is_null)
            decoded->values[i] = from_binary_data(message->columns[i]->value);
    decoded->row = (struct row){
        .relation = build_relation(message),
        .values = decoded->values,
        .position = {message->commit_lsn, message->ordinal},
        .commit_time_us = message->commit_time_us,
        .xid = message->xid,
        .invalid_reason = *message->fault ? message->fault : nullptr,
    };
    decoded->dead_letter = (struct dead_letter){
        .row = &decoded->row,
        .event_id = {(const char *)message->event_id.data, message->event_id.len},
        .reason = message->reason,
        .relay_id = message->origin,
    };
    return &decoded->dead_letter;
}

void dead_letter_free(struct dead_letter *dead_letter)
{
    if (!dead_letter)
        return;
    struct decoded_dead_letter *decoded = (struct decoded_dead_letter *)dead_letter;
    relation_free(decoded->row.relation);
    free(decoded->values);
    walpost__dead_letter__free_unpacked(decoded->message, nullptr);
    free(decoded);
}
