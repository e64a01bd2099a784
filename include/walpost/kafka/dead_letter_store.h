/* Reads and deletes dead letters. All keys are held in memory, but only one value at a time. */
#pragma once

#include "walpost/model/config.h"
#include "walpost/record/dead_letter.h"
#include "walpost/record/dead_letter_index.h"

struct dead_letter_store;

/* Reads the topic's keys. ERROR_SETUP if there is no such topic. */
struct dead_letter_store *dead_letter_store_open(const struct config *config, struct error *err);
void dead_letter_store_free(struct dead_letter_store *store);
DEFINE_AUTO(dead_letter_store, struct dead_letter_store *, dead_letter_store_free)

/* Oldest first, which is also the fastest order in which to read them. */
const struct dead_letter_entry *dead_letter_store_get_entries(const struct dead_letter_store *store,
                                                              size_t *count);

/*
 * Fails with ERROR_BAD_EVENT if the dead letter is incomplete or corrupt; other kinds are Kafka
 * errors.
 */
struct dead_letter *dead_letter_store_read(struct dead_letter_store *store,
                                           const struct dead_letter_entry *entry,
                                           struct error *err);

/* Enqueues a tombstone for each chunk of `entry`. dead_letter_store_flush() returns the result. */
void dead_letter_store_delete(struct dead_letter_store *store,
                              const struct dead_letter_entry *entry);

/* Blocks, and returns true once Kafka has acknowledged every tombstone. */
[[nodiscard]] bool dead_letter_store_flush(struct dead_letter_store *store, struct error *err);
