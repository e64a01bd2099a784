#include "walpost/postgres/replication_stream.h"

#include "walpost/postgres/inspection.h"
#include "walpost/postgres/server_charset.h"
#include "walpost/postgres/sqlstate.h"
#include "walpost/protocol/replication_message.h"
#include "walpost/util/buffer.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <sys/ioctl.h>
#include <sys/param.h>

/* A narrow window still has to carry this many bytes a microsecond over the link's round trip. */
static constexpr int WINDOW_BYTES_PER_US = 400;
static constexpr int MIN_WINDOW_BYTES = 131072; /* two segments, even on loopback */
static constexpr int MAX_WINDOW_BYTES = 1 << 30;

struct replication_stream {
    PGconn *conn;
    const struct config *config;
    SSL *tls;
    PQnoticeReceiver previous_receiver;
    char *message;
    bool is_readable;
    bool is_publication_missing;
    int64_t window_bytes; /* 0 while it is not clamped */
    int64_t read_window_bytes;
};

static bool report_missing_publication(const struct config *config, struct error *err)
{
    error_write(err, ERROR_GAP,
                "events may be missing: publication \"%s\" did not exist when the next changes in "
                "slot \"%s\" were written: it was dropped, or created after the slot",
                config->postgres.publication, config->postgres.slot);
    return validation_set_gap_hint(config, err);
}

/* Whether pgoutput failed on a change, as it will at every attempt: it reads a historic catalog. */
static bool is_decoding_error(const PGresult *result, const struct error *err)
{
    const char *context = PQresultErrorField(result, PG_DIAG_CONTEXT);
    return context && strstr(context, "pgoutput") &&
           (err->kind != ERROR_UNAVAILABLE ||
            error_has_sqlstate(err, SQLSTATE_CLASS_INTERNAL_ERROR));
}

static bool report_decoding_error(const struct config *config, struct error *err)
{
    /* The message of an error in a value quotes that value, which may be a payload. */
    if (error_has_sqlstate(err, SQLSTATE_CLASS_DATA_EXCEPTION))
        error_write(err, ERROR_BAD_EVENT,
                    "the row filter of publication \"%s\" fails on a row's value (SQLSTATE %.5s)",
                    config->postgres.publication, err->sqlstate);
    err->kind = ERROR_BAD_EVENT;
    error_write_prefix(err, "Postgres cannot decode the next change in slot \"%s\"",
                       config->postgres.slot);
    return error_set_hint(
        err,
        "The server's log has the details. The slot cannot be read past that change, even "
        "after the publication is corrected. Correct the cause, then replace the slot and send "
        "the later rows from the table: walpost init --new-slot --existing-rows send --where "
        "CONDITION.");
}

bool replication_stream_describe_error(const PGconn *conn, const PGresult *result,
                                       const struct config *config, struct error *err)
{
    pg_describe_error(conn, result, err);
    if (error_has_sqlstate(err, SQLSTATE_UNDEFINED_FILE)) {
        err->kind = ERROR_GAP;
        error_write_prefix(err, "events may be missing: slot \"%s\" has lost its WAL",
                           config->postgres.slot);
        return validation_set_gap_hint(config, err);
    }
    if (is_decoding_error(result, err))
        return report_decoding_error(config, err);
    /* The next inspection judges the rest, such as a slot that has just been dropped. */
    err->kind = ERROR_UNAVAILABLE;
    return false;
}

char *replication_stream_build_options(const char *publication, bool include_messages,
                                       bool for_command)
{
    AUTO(string) char *name = pg_quote_identifier(publication);
    const char *const options[][2] = {
        {"proto_version", "1"},
        {"publication_names", name},
        {"messages", include_messages ? "true" : "false"},
    };
    struct buffer out = {};
    for (size_t i = 0; i < ARRAY_LENGTH(options); i++) {
        buffer_append_string(&out, i > 0 ? ", " : "");
        if (for_command) {
            /* Replication commands know no escapes but the doubled quote. */
            buffer_printf(&out, "%s '", options[i][0]);
            for (const char *next = options[i][1]; *next; next++)
                buffer_append(&out, *next == '\'' ? "''" : next, *next == '\'' ? 2 : 1);
            buffer_append_string(&out, "'");
        } else {
            AUTO(string) char *value = pg_quote_literal(options[i][1]);
            buffer_printf(&out, "'%s', %s", options[i][0], value);
        }
    }
    return buffer_take_string(&out);
}

bool replication_stream_start(PGconn *conn, const struct config *config, const char *slot,
                              lsn_t lsn, struct error *err)
{
    AUTO(string) char *name = pg_quote_identifier(slot);
    AUTO(string)
    char *options = replication_stream_build_options(config->postgres.publication,
                                                     config->postgres.message_prefix, true);
    AUTO(string) char *options_literal = pg_quote_literal(options);
    /*
     * The output of regclass and similar types depends on search_path. A walsender reads its socket
     * anyway, and the connection check could end it before it has read the last confirmation.
     * The options come back in the new client_encoding, in which the next command must be written.
     */
    AUTO(pg_result)
    PGresult *encoded = pg_run_query(
        conn, err, "%s%sSET client_connection_check_interval = 0; SELECT %s AS options",
        SEARCH_PATH_USE_ROLE(SESSION), CLIENT_ENCODING_USE_SERVER(SESSION), options_literal);
    if (encoded &&
        pg_run_command(conn, err, "START_REPLICATION SLOT %s LOGICAL " LSN_FORMAT " (%s)", name,
                       LSN_ARGS(lsn), pg_get_string(encoded, 0, "options")))
        return true;
    err->kind = ERROR_UNAVAILABLE;
    return error_add_prefix(err, "could not stream from slot \"%s\"", slot);
}

bool replication_stream_is_missing_publication_error(const PGresult *result)
{
    const char *function = PQresultErrorField(result, PG_DIAG_SOURCE_FUNCTION);
    return function && (strcmp(function, "LoadPublications") == 0 ||
                        strcmp(function, "get_publication_oid") == 0);
}

/* Postgres 18 only warns of a missing publication, and goes on without its rows. */
static void on_notice(void *context, const PGresult *notice)
{
    struct replication_stream *stream = context;
    if (replication_stream_is_missing_publication_error(notice))
        stream->is_publication_missing = true;
    else
        stream->previous_receiver(nullptr, notice);
}

struct replication_stream *replication_stream_new(PGconn *conn, const struct config *config)
{
    struct replication_stream *stream = memory_new(1, sizeof(*stream));
    stream->conn = conn;
    stream->config = config;
    stream->is_readable = true;
    stream->previous_receiver = PQsetNoticeReceiver(conn, on_notice, stream);
    /* Each message is a TLS record, which OpenSSL would otherwise fetch with two system calls. */
    stream->tls = PQsslInUse(conn) ? PQsslStruct(conn, "OpenSSL") : nullptr;
    if (stream->tls)
        SSL_set_read_ahead(stream->tls, 1);
    return stream;
}

void replication_stream_free(struct replication_stream *stream)
{
    if (!stream)
        return;
    PQsetNoticeReceiver(stream->conn, stream->previous_receiver, nullptr);
    PQfreemem(stream->message);
    free(stream);
}

static void set_window_clamp(struct replication_stream *stream, int64_t bytes)
{
    stream->window_bytes = bytes;
    setsockopt(PQsocket(stream->conn), IPPROTO_TCP, TCP_WINDOW_CLAMP, &(int){(int)bytes},
               sizeof(int));
}

void replication_stream_set_readable(struct replication_stream *stream)
{
    if (stream->window_bytes < stream->read_window_bytes)
        set_window_clamp(stream, stream->read_window_bytes);
    stream->is_readable = true;
}

/* libpq has no error code for this. A reconnect would fail at the same message. */
static bool report_if_out_of_memory(const PGconn *conn, struct error *err)
{
    const char *message = PQerrorMessage(conn);
    if (!strstr(message, "cannot allocate memory for input buffer") &&
        strcmp(message, "out of memory\n") != 0)
        return false;
    error_write(err, ERROR_BAD_EVENT,
                "the next row from Postgres is too large for the available memory");
    error_write_hint(err, "Nothing is lost. Restart walpost with a higher memory limit.");
    return true;
}

static enum stream_result handle_stream_end(struct replication_stream *stream, struct error *err)
{
    if (report_if_out_of_memory(stream->conn, err))
        return STREAM_ENDED;
    AUTO(pg_result) PGresult *result = PQisBusy(stream->conn) ? nullptr : PQgetResult(stream->conn);
    if (stream->is_publication_missing ||
        (result && replication_stream_is_missing_publication_error(result))) {
        report_missing_publication(stream->config, err);
    } else if (PQresultStatus(result) == PGRES_FATAL_ERROR) {
        replication_stream_describe_error(stream->conn, result, stream->config, err);
    } else {
        error_write(err, ERROR_UNAVAILABLE, "Postgres ended the stream, as it does at a shutdown");
    }
    return STREAM_ENDED;
}

enum stream_result replication_stream_read_next(struct replication_stream *stream,
                                                struct bytes *message, struct error *err)
{
    PQfreemem(stream->message);
    stream->message = nullptr;
    for (;;) {
        int size = PQgetCopyData(stream->conn, &stream->message, true);
        if (stream->is_publication_missing) {
            report_missing_publication(stream->config, err);
            return STREAM_ENDED;
        }
        if (size < 0)
            return handle_stream_end(stream, err);
        if (size > 0) {
            *message = (struct bytes){stream->message, (size_t)size};
            return STREAM_MESSAGE;
        }
        if (!stream->is_readable)
            return STREAM_EMPTY;
        if (!PQconsumeInput(stream->conn)) {
            if (report_if_out_of_memory(stream->conn, err))
                return STREAM_ENDED;
            pg_describe_error(stream->conn, nullptr, err);
            err->kind = ERROR_UNAVAILABLE;
            return STREAM_ENDED;
        }
        stream->is_readable =
            stream->tls && !SSL_want_read(stream->tls) && SSL_has_pending(stream->tls);
    }
}

size_t replication_stream_get_unread_bytes(const struct replication_stream *stream)
{
    int bytes = 0;
    ioctl(PQsocket(stream->conn), FIONREAD, &bytes);
    return (size_t)bytes;
}

/*
 * Linux delays its acknowledgements while the window that it would advertise is below the last.
 * So the clamp is lowered for a read delay, and raised for the read. Shrinking the buffer instead
 * would drop packets that the peer was entitled to send; and with a window below the segment size,
 * the peer would wait for its probe timer.
 */
void replication_stream_clamp_receive_window(struct replication_stream *stream)
{
    struct tcp_info tcp_info;
    socklen_t size = sizeof(tcp_info);
    if (getsockopt(PQsocket(stream->conn), IPPROTO_TCP, TCP_INFO, &tcp_info, &size) != 0)
        return; /* a Unix socket */
    int64_t bytes = MIN_WINDOW_BYTES + (int64_t)tcp_info.tcpi_rtt * WINDOW_BYTES_PER_US;
    stream->read_window_bytes = MIN(bytes * 3 / 2, MAX_WINDOW_BYTES);
    set_window_clamp(stream, stream->read_window_bytes * 2 / 3);
}

void replication_stream_unclamp_receive_window(struct replication_stream *stream)
{
    if (stream->window_bytes != 0)
        set_window_clamp(stream, MAX_WINDOW_BYTES);
    stream->window_bytes = stream->read_window_bytes = 0;
}

bool replication_stream_send_status_update(struct replication_stream *stream, lsn_t received_lsn,
                                           lsn_t confirmed_lsn, int64_t now_us,
                                           bool reply_requested, struct error *err)
{
    char status_update[STATUS_UPDATE_SIZE];
    replication_message_encode_status(status_update, received_lsn, confirmed_lsn, now_us,
                                      reply_requested);
    /* What does not fit the socket now goes out with the next status update. */
    if (PQputCopyData(stream->conn, status_update, sizeof(status_update)) >= 0 &&
        PQflush(stream->conn) >= 0)
        return true;
    pg_describe_error(stream->conn, nullptr, err);
    err->kind = ERROR_UNAVAILABLE;
    return false;
}
