/*
 * Reads an LSN range of pgoutput messages through SQL, from a temporary copy of a slot. That spares
 * Postgres a send for each message and a receive for each WAL record. The copy is consumed as it is
 * read, so it is never a record of progress; it is dropped with the connection.
 */
#pragma once

#include "walpost/model/position.h"
#include "walpost/postgres/connection.h"
#include "walpost/util/bytes.h"

/* Postgres ends a call that takes longer. */
static constexpr int CATCH_UP_STATEMENT_TIMEOUT_S = 30;

struct catch_up_limits {
    lsn_t confirmed_lsn; /* of the slot that was queried */
    lsn_t restart_lsn;
    lsn_t max_readable_lsn; /* as far as the stream of the real slot would be allowed to read */
    int64_t free_slot_count;
    int64_t free_sender_count;
};

/* The caller frees it. */
char *catch_up_limits_build_query(const PGconn *conn, const struct config *config,
                                  const char *slot);
struct catch_up_limits catch_up_limits_parse(const PGresult *result);

struct catch_up_reader;

/* Connects to `endpoint`. Blocks; nothing else here does. */
struct catch_up_reader *catch_up_reader_open(const struct config *config,
                                             const struct pg_endpoint *endpoint, struct error *err);
void catch_up_reader_free(struct catch_up_reader *reader);

int catch_up_reader_get_socket(const struct catch_up_reader *reader);
const char *catch_up_reader_get_slot_name(const struct catch_up_reader *reader);

/*
 * Replaces the copy with one of slot `source_slot`, and reads from there up to about `end_lsn`. The
 * copy has moved to the range's end by the time its first message arrives, and can be the next
 * one's source.
 */
[[nodiscard]] bool catch_up_reader_request_range(struct catch_up_reader *reader,
                                                 const char *source_slot, lsn_t end_lsn,
                                                 struct error *err);

enum catch_up_read_result {
    CATCH_UP_READ_MESSAGE,
    CATCH_UP_READ_EMPTY,
    CATCH_UP_READ_DONE,
    CATCH_UP_READ_FAILED
};

/* The next message, valid until the next call. After CATCH_UP_READ_EMPTY, wait for the socket. */
enum catch_up_read_result catch_up_reader_read_next(struct catch_up_reader *reader,
                                                    struct bytes *message, struct error *err);
