/* The streaming replication messages that carry pgoutput messages, and their binary COPY form. */
#pragma once

#include "walpost/model/position.h"
#include "walpost/util/bytes.h"
#include "walpost/util/error.h"

/* Postgres's epoch, 2000-01-01, in microseconds since 1970. */
static constexpr int64_t POSTGRES_EPOCH_US = 946'684'800'000'000;

/* Microseconds since 1970. Wraps rather than overflows. */
static inline int64_t pg_time_to_unix_us(uint64_t time_us)
{
    return (int64_t)(time_us + (uint64_t)POSTGRES_EPOCH_US);
}

struct replication_message {
    struct bytes payload; /* pgoutput's; nullptr in a keepalive */
    lsn_t wal_end;        /* keepalive only: every commit below it has been sent */
    int64_t send_time_us; /* by the server's clock */
    bool reply_requested;
};

[[nodiscard]] bool replication_message_decode(struct bytes bytes,
                                              struct replication_message *message,
                                              struct error *err);

/*
 * Decodes a one-column row of a binary COPY. For the trailer, `value` is null bytes. If
 * `is_first_row`, `bytes` starts with the COPY header.
 */
[[nodiscard]] bool replication_message_decode_copy_row(struct bytes bytes, bool is_first_row,
                                                       struct bytes *value, struct error *err);

static constexpr int STATUS_UPDATE_SIZE = 34;

/* Only `confirmed_lsn` advances the slot; 0 leaves the slot unchanged. */
void replication_message_encode_status(char out[STATUS_UPDATE_SIZE], lsn_t received_lsn,
                                       lsn_t confirmed_lsn, int64_t now_us, bool reply_requested);
