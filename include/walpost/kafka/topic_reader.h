/*
 * Reads the committed records of a topic's partition 0, up to its high watermark at the time of
 * topic_reader_new(). It joins no consumer group. Every call blocks, with a timeout.
 */
#pragma once

#include "walpost/kafka/client.h"
#include "walpost/util/bytes.h"

struct topic_reader;

struct topic_watermarks {
    bool exists;
    int64_t low_offset;
    int64_t high_offset; /* the high watermark */
};

struct consumed_record {
    int64_t offset; /* -1: there are no more */
    struct bytes key;
    struct bytes value;
};

/* A topic that does not exist reads as an empty one. */
struct topic_reader *topic_reader_new(const struct config *config, const char *topic,
                                      struct topic_watermarks *watermarks, struct error *err);
void topic_reader_free(struct topic_reader *reader);
DEFINE_AUTO(topic_reader, struct topic_reader *, topic_reader_free)

/*
 * Waits briefly for the last stable offset to reach `end_offset`, so that reads below it cannot
 * block on a transaction. Fails with SEVERITY_WARNING if a transaction stays open.
 */
[[nodiscard]] bool topic_reader_wait_until_stable(struct topic_reader *reader, int64_t end_offset,
                                                  struct error *err);

/* Makes it read open and aborted transactions too. Call it before the first read. */
void topic_reader_include_uncommitted(struct topic_reader *reader);

/* Sets the next offset to read. A short forward seek does not restart the fetch. */
void topic_reader_seek(struct topic_reader *reader, int64_t offset);

/*
 * Reads the next record below `end_offset`, valid until the next call. It reports the end only when
 * every transaction below `end_offset` has committed or aborted, and fails with ERROR_UNAVAILABLE
 * if one stays open.
 */
[[nodiscard]] bool topic_reader_read_next(struct topic_reader *reader, int64_t end_offset,
                                          struct consumed_record *record, struct error *err);
