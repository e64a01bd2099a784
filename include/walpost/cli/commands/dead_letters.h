/* The subcommands of `walpost dead-letters`. */
#pragma once

#include "walpost/kafka/dead_letter_store.h"

/* The dead letters that a subcommand operates on, in order. */
struct dead_letter_selection {
    const struct dead_letter_entry **entries;
    size_t count;
};

/*
 * Selects the dead letters that the arguments after the subcommand name, or all if there are none.
 * Unless `include_other_relays`, those of another relay are selected only by name or relay id. The
 * caller frees `entries` on failure too.
 */
[[nodiscard]] bool dead_letters_select(const struct config *config, struct dead_letter_store *store,
                                       bool include_other_relays,
                                       struct dead_letter_selection *selection, struct error *err);

/* Returns the exit code. */
int dead_letters_list(const struct config *config, struct dead_letter_store *store,
                      const struct dead_letter_selection *selection);

/*
 * Sends each event to its topic, and deletes its dead letter once Kafka has acknowledged it. An
 * event that fails again is logged and its dead letter is kept. Returns the exit code.
 */
int dead_letters_requeue(const struct config *config, struct dead_letter_store *store,
                         const struct dead_letter_selection *selection);

/* The database name within `relay_id`, or NULL. The caller frees it. */
char *dead_letters_get_database(const char *relay_id);
