/*
 * Writes to the checkpoint topic without transactions. It has a client of its own, so a refusal of
 * that topic cannot fail the producer of the events. Every call blocks, with a timeout.
 */
#pragma once

#include "walpost/model/config.h"
#include "walpost/util/bytes.h"
#include "walpost/util/error.h"
#include "walpost/util/string.h"

struct checkpoint_writer;

/* Fails unless a broker responds. */
struct checkpoint_writer *checkpoint_writer_new(const struct config *config, struct error *err);
void checkpoint_writer_free(struct checkpoint_writer *writer);
DEFINE_AUTO(checkpoint_writer, struct checkpoint_writer *, checkpoint_writer_free)

/*
 * After a failure of one of these, the writer must be freed. The error's kind is ERROR_SETUP if
 * Kafka refused the request.
 */

/* Creates or validates the topic. */
[[nodiscard]] bool checkpoint_writer_ensure_topic(struct checkpoint_writer *writer,
                                                  struct error *err);

/* Each returns when Kafka has acknowledged its records. */
[[nodiscard]] bool checkpoint_writer_write_record(struct checkpoint_writer *writer, const char *key,
                                                  struct bytes value, struct error *err);
[[nodiscard]] bool checkpoint_writer_delete_keys(struct checkpoint_writer *writer,
                                                 const struct string_list *keys, struct error *err);

/*
 * Deletes the records of `relay_id` except its exactly-once checkpoint, and tells whether that
 * exists. It creates no topic.
 */
[[nodiscard]] bool checkpoint_writer_retire(const struct config *config, const char *relay_id,
                                            bool *has_transactional_checkpoint, struct error *err);
