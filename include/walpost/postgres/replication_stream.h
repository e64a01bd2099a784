/* The replication stream's bytes, without blocking. */
#pragma once

#include "walpost/model/position.h"
#include "walpost/postgres/connection.h"
#include "walpost/util/bytes.h"

/*
 * pgoutput's options, as a replication command or else a SQL function takes them. An event's
 * ordinal depends on them, so every reader of the slot has them from here. The caller frees it.
 */
char *replication_stream_build_options(const char *publication, bool include_messages,
                                       bool for_command);

/*
 * Starts pgoutput on `conn` at `lsn`, or with 0 at the slot's position. Blocks. Even after a
 * failure, `conn` must run no further SQL. Text arrives in the database's encoding.
 */
[[nodiscard]] bool replication_stream_start(PGconn *conn, const struct config *config,
                                            const char *slot, lsn_t lsn, struct error *err);

/* Whether an error or a warning from pgoutput says that the publication does not exist. */
bool replication_stream_is_missing_publication_error(const PGresult *result);

/*
 * Describes a failed read of the slot: ERROR_GAP if its WAL is lost, ERROR_BAD_EVENT if Postgres
 * cannot decode a change, and otherwise ERROR_UNAVAILABLE. Always false.
 */
bool replication_stream_describe_error(const PGconn *conn, const PGresult *result,
                                       const struct config *config, struct error *err);

struct replication_stream;

/* Borrows `conn`, which must be closed before any further use. */
struct replication_stream *replication_stream_new(PGconn *conn, const struct config *config);
void replication_stream_free(struct replication_stream *stream);

enum stream_result {
    STREAM_MESSAGE,
    STREAM_EMPTY,
    STREAM_ENDED
};

/* The socket may have more: lets the next replication_stream_read_next() read it. */
void replication_stream_set_readable(struct replication_stream *stream);

/*
 * The next message, valid until the next call. After STREAM_EMPTY no whole message is held in this
 * process, so the socket tells when there is more. ERROR_GAP if the end means missing events,
 * and ERROR_BAD_EVENT if Postgres cannot decode the next change.
 */
enum stream_result replication_stream_read_next(struct replication_stream *stream,
                                                struct bytes *message, struct error *err);

/* The bytes that wait in the socket. */
size_t replication_stream_get_unread_bytes(const struct replication_stream *stream);

/* Until replication_stream_set_readable(), makes the server's sends back up, and so coalesce. */
void replication_stream_clamp_receive_window(struct replication_stream *stream);

/* Restores the receive window, for reading with no delay. */
void replication_stream_unclamp_receive_window(struct replication_stream *stream);

[[nodiscard]] bool replication_stream_send_status_update(struct replication_stream *stream,
                                                         lsn_t received_lsn, lsn_t confirmed_lsn,
                                                         int64_t now_us, bool reply_requested,
                                                         struct error *err);
