/* A growable byte array. All zeros is an empty buffer. Growing moves `data`. */
#pragma once

#include "walpost/util/bytes.h"
#include "walpost/util/memory.h"

#include <assert.h>

struct buffer {
    char *data;
    size_t size;
    size_t capacity;
};

void buffer_deinit(struct buffer *buffer);
static inline void auto_buffer(struct buffer *buffer)
{
    buffer_deinit(buffer);
}

void buffer_grow(struct buffer *buffer, size_t extra_size);

/* Reserves `extra_size` bytes and a terminator at the end. The caller then updates `size`.
 */
static inline char *buffer_reserve(struct buffer *buffer, size_t extra_size)
{
    if (buffer->capacity - buffer->size <= extra_size)
        buffer_grow(buffer, extra_size);
    return buffer->data + buffer->size;
}

static inline void buffer_append(struct buffer *buffer, const void *data, size_t size)
{
    assert(data || size == 0);
    char *end = buffer_reserve(buffer, size);
    if (size > 0)
        memcpy(end, data, size);
    buffer->size += size;
}

static inline void buffer_append_string(struct buffer *buffer, const char *string)
{
    buffer_append(buffer, string, strlen(string));
}

void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF(2, 3);

/* The contents as a C string, still owned by the buffer. Never NULL. */
char *buffer_get_string(struct buffer *buffer);

/* The contents as a C string that the caller owns. Leaves the buffer empty. */
char *buffer_take_string(struct buffer *buffer);
