/*
 * Encodes a bad event's complete row as one or more records for the dead-letter topic.
 *
 * A dead letter's name is its relay id, its position and a digest of its row. A chunked dead letter
 * also has a chunk set id, a digest of its bytes and the chunk size. So all values of a key are
 * equivalent, and an interrupted write, or one with another chunk size, cannot corrupt a complete
 * chunk set.
 */
#pragma once

#include "walpost/model/record.h"
#include "walpost/model/row.h"
#include "walpost/util/error.h"

struct dead_letter {
    const struct row *row;
    struct bytes event_id;
    const char *reason;
    const char *relay_id; /* system id, database and slot */
};

/*
 * Calls `emit` with each chunk in order. No record, with Kafka's framing, exceeds
 * `max_record_bytes`. The same dead letter and limit always produce the same keys.
 */
void dead_letter_encode(const struct dead_letter *dead_letter, const char *topic,
                        size_t max_record_bytes,
                        void (*emit)(void *context, const struct record *record, bool is_last),
                        void *context);

struct dead_letter_key {
    struct bytes name;
    uint64_t chunk_set_id; /* 0 for a dead letter in one record */
    uint32_t chunk_number; /* from 1 */
    uint32_t chunk_count;
};

/* A key without a valid chunk suffix is the name of a dead letter in one record. */
struct dead_letter_key dead_letter_parse_key(struct bytes key);

/* Returns the relay id in a dead letter's `name`, or empty bytes if `name` has another format. */
struct bytes dead_letter_get_relay_id(struct bytes name);

/*
 * Decodes a dead letter from the values of all its chunks, in order. Fails with ERROR_BAD_EVENT if
 * they are corrupt or have a later format version. The result owns all that it points to.
 */
struct dead_letter *dead_letter_decode(const struct bytes *chunks, size_t chunk_count,
                                       struct error *err);

/* Only for the result of dead_letter_decode(). Accepts nullptr. */
void dead_letter_free(struct dead_letter *dead_letter);
DEFINE_AUTO(dead_letter, struct dead_letter *, dead_letter_free)
