/*
 * Sends a finite sequence of rows through the delivery that `run` uses, with its ordering,
 * recovery, dead letters and cleanup, but without Kafka transactions. For one-shot commands.
 */
#pragma once

#include "walpost/model/config.h"
#include "walpost/model/row.h"
#include "walpost/util/error.h"

struct row_source {
    /* Reads a row that is valid until the next call. At the end its relation is nullptr. May block.
     */
    bool (*read_row)(void *context, struct row *row, struct error *err);

    /* After a recovery: the next row must be the one that followed the first `row_count`. */
    bool (*rewind)(void *context, uint64_t row_count, struct error *err);

    /* Optional: Kafka has acknowledged the first `row_count` rows. */
    void (*on_progress)(void *context, uint64_t row_count);

    /* Optional: bad events are reported to it, maybe repeatedly, and count as acknowledged. */
    void (*on_bad_event)(void *context, uint64_t row_index, const struct error *err);

    const char *relay_id; /* names the source in dead letters; see dead_letter.h */
    void *context;
};

/*
 * Returns true once every row is acknowledged and cleaned up. Fails with ERROR_UNAVAILABLE if the
 * delivery is not ready for 30 s, and at a bad event as `run` does.
 */
[[nodiscard]] bool batch_sender_send_rows(const struct config *config,
                                          const struct row_source *source, struct error *err);
