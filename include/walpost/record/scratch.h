/* A buffer pool for the parts of a record that do not point into its row. Reset for each row. */
#pragma once

#include "walpost/util/buffer.h"

/* Zero-initialise before use. */
struct scratch {
    struct buffer **buffers;
    size_t buffer_count;
    size_t used_count;
};

/* Returns an empty buffer, whose contents stay valid until scratch_reset(). */
struct buffer *scratch_acquire_buffer(struct scratch *scratch);
void scratch_reset(struct scratch *scratch);
void scratch_deinit(struct scratch *scratch);

/* Returns the contents of a buffer from scratch_acquire_buffer(). `data` is never nullptr. */
static inline struct bytes scratch_get_bytes(const struct buffer *buffer)
{
    return (struct bytes){buffer->data, buffer->size};
}
