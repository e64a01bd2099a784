/*
 * Looks for events in a slot through the replication protocol. The SQL functions would write all
 * that they decode to a temporary file first. Nothing is confirmed, so the slot does not move.
 */
#include "walpost/postgres/publication_comment.h"
#include "walpost/postgres/replication_stream.h"
#include "walpost/postgres/server_charset.h"
#include "walpost/postgres/slot.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/postgres/sqlstate.h"
#include "walpost/protocol/replication_message.h"
#include "walpost/system/clock.h"
#include "walpost/system/deadline.h"
#include "walpost/util/byte_reader.h"

#include <unistd.h>

static constexpr int STATUS_INTERVAL_MS = 100;
static constexpr int RELEASE_POLL_INTERVAL_MS = 5;

static const char OTHER_TABLES_SQL[] = {
#embed "queries/other_tables.sql"
    , 0};

static const char PEEK_START_SQL[] = {
#embed "queries/peek_start.sql"
    , 0};

struct peek_state {
    char *message_prefix;   /* nullptr if logical messages are not events */
    PGresult *other_tables; /* the OIDs whose inserts are not events, in order; or nullptr */
    struct charset *charset;
    lsn_t end_lsn;
    bool stop_at_first_event;
    bool has_events;
};

/* In another's publication, inserts into tables that are surely not the outbox do not count. */
static bool find_other_tables(PGconn *conn, const struct config *config,
                              const struct catalog *catalog, struct peek_state *peek,
                              struct error *err)
{
    if (publication_comment_get_ownership(config, catalog) != OWNERSHIP_NONE ||
        catalog->table_count == 0)
        return true;
    AUTO(buffer) struct buffer outbox_oids = {};
    for (size_t i = 0; i < catalog->table_count; i++) {
        if (!catalog->tables[i].oid)
            return true;
        buffer_printf(&outbox_oids, "%s%" PRIu32, i ? "," : "", catalog->tables[i].oid);
    }
    peek->other_tables = sql_template_run(conn, err, OTHER_TABLES_SQL,
                                          {"outbox_oids", buffer_get_string(&outbox_oids)});
    return peek->other_tables != nullptr;
}

static bool is_other_table(const struct peek_state *peek, uint32_t oid)
{
    int low = 0;
    int high = PQntuples(peek->other_tables);
    while (low < high) {
        int middle = low + (high - low) / 2;
        int64_t candidate = pg_get_integer(peek->other_tables, middle, "oid");
        if (candidate == oid)
            return true;
        if (candidate < oid)
            low = middle + 1;
        else
            high = middle;
    }
    return false;
}

static bool is_event(const struct peek_state *peek, struct bytes message)
{
    struct byte_reader in = byte_reader_from_bytes(message);
    uint8_t tag = byte_reader_read_u8(&in);
    if (tag == 'I')
        return !is_other_table(peek, byte_reader_read_u32(&in));
    if (tag != 'M' || !peek->message_prefix)
        return false;
    bool is_transactional = byte_reader_read_u8(&in) == 1;
    byte_reader_read_u64(&in); /* its LSN */
    AUTO(buffer) struct buffer converted = {};
    const char *prefix =
        charset_convert_name(peek->charset, byte_reader_read_string(&in), &converted);
    return is_transactional &&
           strncmp(prefix, peek->message_prefix, strlen(peek->message_prefix)) == 0;
}

static bool read_stream(struct replication_stream *stream, int socket, struct peek_state *peek,
                        struct error *err)
{
    int64_t status_due_us = 0;
    for (;;) {
        /* The reply has the walsender's position, and the request resets wal_sender_timeout. */
        if (clock_get_monotonic_us() >= status_due_us) {
            if (!replication_stream_send_status_update(stream, 0, 0, 0, true, err))
                return false;
            status_due_us = clock_get_monotonic_us() + STATUS_INTERVAL_MS * MILLISECOND_US;
        }
        struct bytes data;
        enum stream_result result = replication_stream_read_next(stream, &data, err);
        if (result == STREAM_EMPTY) {
            if (deadline_poll_fd(deadline_from_timeout(STATUS_INTERVAL_MS), socket, POLLIN))
                replication_stream_set_readable(stream);
            continue;
        }
        struct replication_message frame;
        if (result == STREAM_ENDED || !replication_message_decode(data, &frame, err))
            return false;
        if (frame.payload.data)
            peek->has_events = peek->has_events || is_event(peek, frame.payload);
        else if (frame.wal_end >= peek->end_lsn)
            return true;
        if (peek->has_events && peek->stop_at_first_event)
            return true;
    }
}

/* Sets `walsender_pid` once the walsender has the slot. */
static bool stream_slot(PGconn *same_host_as, const struct config *config, struct peek_state *peek,
                        int64_t *walsender_pid, struct error *err)
{
    AUTO(pg_connection) PGconn *conn = pg_connect(config, same_host_as, err);
    if (!conn)
        return false;
    AUTO(pg_result)
    PGresult *start = sql_template_run(conn, err, PEEK_START_SQL);
    struct config with_messages = *config;
    with_messages.postgres.message_prefix = peek->message_prefix;
    if (!start || !replication_stream_start(conn, &with_messages, config->postgres.slot, 0, err))
        return false;
    *walsender_pid = pg_get_integer(start, 0, "pid");
    peek->end_lsn = lsn_parse(pg_get_string(start, 0, "end_lsn"));
    struct replication_stream *stream = replication_stream_new(conn, config);
    bool succeeded = read_stream(stream, PQsocket(conn), peek, err);
    replication_stream_free(stream);
    return succeeded;
}

/* If this fails or times out, the caller's next use of the slot reports it. */
static void wait_for_slot_release(PGconn *conn, int64_t walsender_pid)
{
    for (int waited_ms = 0; waited_ms < PG_QUERY_TIMEOUT_MS;
         waited_ms += RELEASE_POLL_INTERVAL_MS) {
        struct error ignored;
        AUTO(pg_result)
        PGresult *is_active = pg_run_query(
            conn, &ignored, "SELECT FROM pg_replication_slots WHERE active_pid = %" PRId64,
            walsender_pid);
        if (PQntuples(is_active) == 0)
            return;
        usleep(RELEASE_POLL_INTERVAL_MS * MILLISECOND_US);
    }
}

static bool peek_slot(PGconn *conn, const struct config *config, const struct catalog *catalog,
                      bool stop_at_first_event, bool *has_events, struct error *err)
{
    char any_prefix[] = "";
    struct peek_state peek = {.message_prefix = config->postgres.message_prefix,
                              .stop_at_first_event = stop_at_first_event};
    if (!peek.message_prefix && catalog->publication.is_empty)
        peek.message_prefix = any_prefix;
    int64_t walsender_pid = 0;
    bool succeeded = find_other_tables(conn, config, catalog, &peek, err) &&
                     server_charset_fetch(conn, &peek.charset, err) &&
                     stream_slot(conn, config, &peek, &walsender_pid, err);
    PQclear(peek.other_tables);
    charset_free(peek.charset);
    if (walsender_pid)
        wait_for_slot_release(conn, walsender_pid);
    *has_events = peek.has_events;
    if (succeeded || err->kind != ERROR_GAP)
        return succeeded;
    /* A missing WAL file can be transient on a standby, and is no ground for replacing the slot. */
    if (error_has_sqlstate(err, SQLSTATE_UNDEFINED_FILE)) {
        err->kind = ERROR_UNAVAILABLE;
        return false;
    }
    return error_set(err, ERROR_GAP,
                     "slot \"%s\" holds changes from when there was no publication \"%s\"",
                     config->postgres.slot, config->postgres.publication);
}

bool slot_peek_events(PGconn *conn, const struct config *config, const struct catalog *catalog,
                      bool *has_events, struct error *err)
{
    return peek_slot(conn, config, catalog, false, has_events, err);
}

bool slot_peek_first_event(PGconn *conn, const struct config *config, const struct catalog *catalog,
                           bool *has_events, struct error *err)
{
    return peek_slot(conn, config, catalog, true, has_events, err);
}
