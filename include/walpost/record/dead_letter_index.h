/* Lists the dead letters in a topic from its record keys. It stores no values. */
#pragma once

#include "walpost/util/bytes.h"

#include <stdint.h>

struct dead_letter_chunk {
    struct bytes key;
    int64_t offset;  /* of the key's newest record */
    uint32_t number; /* from 1 */
};

struct dead_letter_entry {
    struct bytes name;

    /*
     * Every key without a tombstone. The first `complete_chunk_count` are one complete chunk set,
     * sorted by offset.
     */
    struct dead_letter_chunk *chunks;
    size_t chunk_count;
    size_t complete_chunk_count;

    /* No chunk set is complete, and the cause is a partial deletion, not a partial write. */
    bool is_partially_deleted;
};

struct dead_letter_index;

struct dead_letter_index *dead_letter_index_new(void);
void dead_letter_index_free(struct dead_letter_index *index);

/* Call it with the topic's records in offset order. */
void dead_letter_index_add_record(struct dead_letter_index *index, struct bytes key, int64_t offset,
                                  bool is_tombstone);

/* Call it once, after the last record. The entries, oldest first, are owned by `index`. */
const struct dead_letter_entry *dead_letter_index_finish(struct dead_letter_index *index,
                                                         size_t *count);
