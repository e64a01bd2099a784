/*
 * The one reader of wire bytes. After an overrun it returns zeros and sets `failed`, so a
 * decoder reads like its format and checks once.
 */
#pragma once

#include "walpost/util/bytes.h"

#include <endian.h>
#include <stdint.h>

struct byte_reader {
    const char *next;
    size_t remaining;
    bool failed;
};

static inline struct byte_reader byte_reader_from_bytes(struct bytes bytes)
{
    return (struct byte_reader){bytes.data, bytes.size, false};
}

static inline struct bytes byte_reader_read_bytes(struct byte_reader *reader, size_t size)
{
    if (size > reader->remaining) {
        reader->failed = true;
        reader->remaining = 0;
        return (struct bytes){"", 0};
    }
    struct bytes bytes = {reader->next, size};
    reader->next += size;
    reader->remaining -= size;
    return bytes;
}

static inline uint64_t byte_reader_read_uint(struct byte_reader *reader, size_t size)
{
    uint64_t number = 0;
    struct bytes bytes = byte_reader_read_bytes(reader, size);
    if (bytes.size == size)
        memcpy((char *)&number + sizeof(number) - size, bytes.data, size);
    return be64toh(number);
}

static inline uint8_t byte_reader_read_u8(struct byte_reader *reader)
{
    return (uint8_t)byte_reader_read_uint(reader, 1);
}

static inline uint16_t byte_reader_read_u16(struct byte_reader *reader)
{
    return (uint16_t)byte_reader_read_uint(reader, 2);
}

static inline uint32_t byte_reader_read_u32(struct byte_reader *reader)
{
    return (uint32_t)byte_reader_read_uint(reader, 4);
}

static inline uint64_t byte_reader_read_u64(struct byte_reader *reader)
{
    return byte_reader_read_uint(reader, 8);
}

/* Reads a NUL-terminated string. */
static inline const char *byte_reader_read_string(struct byte_reader *reader)
{
    return byte_reader_read_bytes(reader, strnlen(reader->next, reader->remaining) + 1).data;
}

/* Whether the input was read exactly to its end. */
static inline bool byte_reader_is_at_end(const struct byte_reader *reader)
{
    return !reader->failed && reader->remaining == 0;
}
