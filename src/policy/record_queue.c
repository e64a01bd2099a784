#include "walpost/policy/record_queue.h"

#include "walpost/util/memory.h"

static constexpr size_t MAX_CHUNK_BYTES = 16384;
static constexpr size_t BATCH_HEADER_BYTES = 61;
static constexpr uint32_t NULL_SIZE = UINT32_MAX; /* a Postgres value has at most 1 GB */

struct record_chunk {
    struct record_chunk *next;
    size_t start_offset; /* the records before it were taken */
    size_t size;
    size_t capacity;
    char data[];
};

/* Followed by the key, the value, and each header name and value, each with a size prefix. */
struct packed_record {
    uint64_t sequence_number;
    int64_t timestamp_ms;
    int32_t partition;
    uint32_t header_count;
};

/* The chunk capacity grows with the queue, so that a short queue wastes little memory. */
static char *reserve_bytes(struct record_queue *queue, size_t size)
{
    struct record_chunk *chunk = queue->last_chunk;
    if (!chunk || chunk->capacity - chunk->size < size) {
        size_t capacity =
            queue->memory_bytes < MAX_CHUNK_BYTES ? queue->memory_bytes : MAX_CHUNK_BYTES;
        capacity = capacity > 4 * size ? capacity : size;
        chunk = memory_resize(nullptr, 1, sizeof(*chunk) + capacity);
        *chunk = (struct record_chunk){.capacity = capacity};
        *(queue->last_chunk ? &queue->last_chunk->next : &queue->first_chunk) = chunk;
        queue->last_chunk = chunk;
        queue->memory_bytes += sizeof(*chunk) + capacity;
    }
    chunk->size += size;
    return chunk->data + chunk->size - size;
}

static char *pack_field(char *out, struct bytes bytes)
{
    uint32_t size = bytes.data ? (uint32_t)bytes.size : NULL_SIZE;
    out = mempcpy(out, &size, sizeof(size));
    return bytes.data ? mempcpy(out, bytes.data, bytes.size) : out;
}

static const char *unpack_field(const char *in, struct bytes *bytes)
{
    uint32_t size;
    memcpy(&size, in, sizeof(size));
    in += sizeof(size);
    *bytes = size == NULL_SIZE ? (struct bytes){} : (struct bytes){in, size};
    return in + bytes->size;
}

void record_queue_add(struct record_queue *queue, const struct record *record,
                      uint64_t sequence_number)
{
    const struct packed_record packed = {.sequence_number = sequence_number,
                                         .timestamp_ms = record->timestamp_ms,
                                         .partition = record->partition,
                                         .header_count = (uint32_t)record->header_count};
    size_t prefix_bytes = 2 * (1 + record->header_count) * sizeof(uint32_t);
    char *out = reserve_bytes(queue, sizeof(packed) + prefix_bytes + record_get_size(record));
    queue->record_count++;
    out = pack_field(pack_field(mempcpy(out, &packed, sizeof(packed)), record->key), record->value);
    for (size_t i = 0; i < record->header_count; i++)
        out = pack_field(pack_field(out, record->headers[i].name), record->headers[i].value);
}

/* An array that is reused for the headers of each unpacked record. */
struct header_array {
    struct header *items;
    size_t capacity;
};

/* Returns the end of the packed record. */
static const char *unpack_record(const char *in, struct header_array *headers,
                                 struct record *record, uint64_t *sequence_number)
{
    struct packed_record packed;
    memcpy(&packed, in, sizeof(packed));
    if (packed.header_count > headers->capacity) {
        headers->capacity = packed.header_count;
        headers->items = memory_resize(headers->items, headers->capacity, sizeof(struct header));
    }
    *sequence_number = packed.sequence_number;
    *record = (struct record){.partition = packed.partition,
                              .timestamp_ms = packed.timestamp_ms,
                              .headers = headers->items,
                              .header_count = packed.header_count};
    in = unpack_field(unpack_field(in + sizeof(packed), &record->key), &record->value);
    for (size_t i = 0; i < record->header_count; i++)
        in = unpack_field(unpack_field(in, &headers->items[i].name), &headers->items[i].value);
    return in;
}

static void free_first_chunk(struct record_queue *queue)
{
    struct record_chunk *chunk = queue->first_chunk;
    queue->first_chunk = chunk->next;
    queue->last_chunk = chunk->next ? queue->last_chunk : nullptr;
    queue->memory_bytes -= sizeof(*chunk) + chunk->capacity;
    free(chunk);
}

void record_queue_take_batch(struct record_queue *queue, size_t max_batch_bytes,
                             void (*consume)(void *context, const struct record *record,
                                             uint64_t sequence_number),
                             void *context)
{
    struct header_array headers = {};
    size_t batch_bytes = BATCH_HEADER_BYTES;
    for (struct record_chunk *chunk; (chunk = queue->first_chunk);) {
        struct record record;
        uint64_t sequence_number;
        const char *start = chunk->data + chunk->start_offset;
        /* A packed record is larger than its encoding in a Kafka batch. */
        size_t packed_bytes =
            (size_t)(unpack_record(start, &headers, &record, &sequence_number) - start);
        if (batch_bytes > BATCH_HEADER_BYTES && batch_bytes + packed_bytes > max_batch_bytes)
            break;
        batch_bytes += packed_bytes;
        consume(context, &record, sequence_number);
        queue->record_count--;
        chunk->start_offset += packed_bytes;
        if (chunk->start_offset == chunk->size)
            free_first_chunk(queue);
    }
    free(headers.items);
}

void record_queue_drain(struct record_queue *queue,
                        void (*consume)(void *context, const struct record *record,
                                        uint64_t sequence_number),
                        void *context)
{
    if (consume)
        record_queue_take_batch(queue, SIZE_MAX, consume, context);
    while (queue->first_chunk)
        free_first_chunk(queue);
    queue->record_count = 0;
}
