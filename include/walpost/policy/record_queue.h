/* A FIFO queue of record copies, packed contiguously. All zeros is an empty queue. */
#pragma once

#include "walpost/model/record.h"

struct record_queue {
    struct record_chunk *first_chunk;
    struct record_chunk *last_chunk;
    size_t record_count;
    size_t memory_bytes;
};

/* Copies everything but the record's topic. */
void record_queue_add(struct record_queue *queue, const struct record *record,
                      uint64_t sequence_number);

/* Empties the queue. Passes each record to `consume`, oldest first, unless that is nullptr. */
void record_queue_drain(struct record_queue *queue,
                        void (*consume)(void *context, const struct record *record,
                                        uint64_t sequence_number),
                        void *context);

/*
 * The same for only the oldest records: as many as fit in a Kafka batch of `max_batch_bytes`, and
 * at least one.
 */
void record_queue_take_batch(struct record_queue *queue, size_t max_batch_bytes,
                             void (*consume)(void *context, const struct record *record,
                                             uint64_t sequence_number),
                             void *context);
