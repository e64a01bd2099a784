/* Buffers are reused, so a row needs no allocation once they have grown to size. */
#include "walpost/record/scratch.h"

/* A larger buffer is freed on reset, so that one large event does not retain its memory. */
static constexpr size_t MAX_RETAINED_BYTES = (size_t)16 << 20;

struct buffer *scratch_acquire_buffer(struct scratch *scratch)
{
    if (scratch->used_count == scratch->buffer_count) {
        scratch->buffers =
            memory_resize(scratch->buffers, scratch->buffer_count + 1, sizeof(struct buffer *));
        scratch->buffers[scratch->buffer_count++] = memory_new(1, sizeof(struct buffer));
    }
    struct buffer *buffer = scratch->buffers[scratch->used_count++];
    buffer->size = 0;
    buffer_reserve(buffer, 0);
    return buffer;
}

void scratch_reset(struct scratch *scratch)
{
    for (size_t i = 0; i < scratch->used_count; i++)
        if (scratch->buffers[i]->capacity > MAX_RETAINED_BYTES)
            buffer_deinit(scratch->buffers[i]);
    scratch->used_count = 0;
}

void scratch_deinit(struct scratch *scratch)
{
    for (size_t i = 0; i < scratch->buffer_count; i++) {
        buffer_deinit(scratch->buffers[i]);
        free(scratch->buffers[i]);
    }
    free(scratch->buffers);
    *scratch = (struct scratch){};
}
