#include "walpost/postgres/catch_up_reader.h"

#include "walpost/postgres/replication_stream.h"
#include "walpost/postgres/server_charset.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/protocol/replication_message.h"

static const char CATCH_UP_LIMITS_SQL[] = {
#embed "queries/catch_up_limits.sql"
    , 0};

static const char FAILOVER_LIMIT_SQL[] = {
#embed "queries/failover_limit.sql"
    , 0};

static const char CATCH_UP_SETTINGS_SQL[] = {
#embed "queries/catch_up_settings.sql"
    , 0};

static const char CATCH_UP_RANGE_SQL[] = {
#embed "queries/catch_up_range.sql"
    , 0};

enum copy_phase {
    PHASE_BEFORE_COPY,
    PHASE_FIRST_ROW,
    PHASE_ROWS,
    PHASE_AFTER_COPY
};

struct catch_up_reader {
    const struct config *config;
    PGconn *conn;
    char *slot_name;
    bool has_slot;
    bool is_publication_missing;
    enum copy_phase phase;
    char *row;
};

char *catch_up_limits_build_query(const PGconn *conn, const struct config *config, const char *slot)
{
    AUTO(string) char *slot_literal = pg_quote_literal(slot);
    AUTO(string) char *relay_slot_literal = pg_quote_literal(config->postgres.slot);
    bool has_failover_slots = PQserverVersion(conn) >= PG_VERSION_FAILOVER_SLOTS;
    AUTO(string)
    char *failover_limit = sql_template_expand(has_failover_slots ? FAILOVER_LIMIT_SQL : "NULL");
    return sql_template_expand(CATCH_UP_LIMITS_SQL, {"failover_limit", failover_limit},
                               {"slot", slot_literal}, {"relay_slot", relay_slot_literal});
}

struct catch_up_limits catch_up_limits_parse(const PGresult *result)
{
    if (!result || PQntuples(result) == 0)
        return (struct catch_up_limits){};
    return (struct catch_up_limits){
        .confirmed_lsn = lsn_parse(pg_get_string(result, 0, "confirmed_flush_lsn")),
        .restart_lsn = lsn_parse(pg_get_string(result, 0, "restart_lsn")),
        .max_readable_lsn = lsn_parse(pg_get_string(result, 0, "max_readable_lsn")),
        .free_slot_count = pg_get_integer(result, 0, "free_slot_count"),
        .free_sender_count = pg_get_integer(result, 0, "free_sender_count"),
    };
}

static void on_notice(void *context, const PGresult *notice)
{
    struct catch_up_reader *reader = context;
    reader->is_publication_missing |= replication_stream_is_missing_publication_error(notice);
}

struct catch_up_reader *catch_up_reader_open(const struct config *config,
                                             const struct pg_endpoint *endpoint, struct error *err)
{
    AUTO(pg_connection) PGconn *conn = pg_connect_to_endpoint(config, endpoint, err);
    if (!conn)
        return nullptr;
    AUTO(pg_result)
    PGresult *result =
        sql_template_run(conn, err, CATCH_UP_SETTINGS_SQL,
                         {"timeout_s", sql_format_integer(CATCH_UP_STATEMENT_TIMEOUT_S).text});
    if (!result)
        return nullptr;
    struct catch_up_reader *reader = memory_new(1, sizeof(*reader));
    reader->config = config;
    reader->slot_name =
        string_format("walpost_catch_up_%" PRId64, pg_get_integer(result, 0, "pid"));
    reader->conn = conn;
    conn = nullptr;
    PQsetNoticeReceiver(reader->conn, on_notice, reader);
    return reader;
}

void catch_up_reader_free(struct catch_up_reader *reader)
{
    if (!reader)
        return;
    if (PQtransactionStatus(reader->conn) == PQTRANS_ACTIVE)
        pg_cancel_statement(reader->conn, 0);
    PQfreemem(reader->row);
    PQfinish(reader->conn);
    free(reader->slot_name);
    free(reader);
}

int catch_up_reader_get_socket(const struct catch_up_reader *reader)
{
    return PQsocket(reader->conn);
}

const char *catch_up_reader_get_slot_name(const struct catch_up_reader *reader)
{
    return reader->slot_name;
}

bool catch_up_reader_request_range(struct catch_up_reader *reader, const char *source_slot,
                                   lsn_t end_lsn, struct error *err)
{
    AUTO(string) char *source_literal = pg_quote_literal(source_slot);
    const struct config *config = reader->config;
    AUTO(string)
    char *options = replication_stream_build_options(config->postgres.publication,
                                                     config->postgres.message_prefix, false);
    AUTO(string) char *end = string_format(LSN_FORMAT, LSN_ARGS(end_lsn));
    AUTO(string)
    char *sql = sql_template_expand(CATCH_UP_RANGE_SQL, {"copy", reader->slot_name},
                                    {"has_copy", reader->has_slot ? "true" : "false"},
                                    {"source_slot", source_literal},
                                    {"use_role_search_path", SEARCH_PATH_USE_ROLE(LOCAL)},
                                    {"use_server_encoding", CLIENT_ENCODING_USE_SERVER(LOCAL)},
                                    {"end_lsn", end}, {"options", options});
    reader->has_slot = true;
    reader->phase = PHASE_BEFORE_COPY;
    /* The connection is idle, so a query this short fits the socket. */
    return (PQsendQuery(reader->conn, sql) && PQflush(reader->conn) == 0) ||
           pg_describe_error(reader->conn, nullptr, err);
}

/* Each returns CATCH_UP_READ_EMPTY when libpq needs more input. */
static enum catch_up_read_result read_next_result(struct catch_up_reader *reader, struct error *err)
{
    while (!PQisBusy(reader->conn)) {
        AUTO(pg_result) PGresult *result = PQgetResult(reader->conn);
        if (!result && reader->phase == PHASE_AFTER_COPY)
            return CATCH_UP_READ_DONE;
        if (!result || PQresultStatus(result) == PGRES_FATAL_ERROR) {
            replication_stream_describe_error(reader->conn, result, reader->config, err);
            return CATCH_UP_READ_FAILED;
        }
        if (PQresultStatus(result) == PGRES_COPY_OUT) {
            reader->phase = PHASE_FIRST_ROW;
            break;
        }
    }
    return CATCH_UP_READ_EMPTY;
}

static enum catch_up_read_result read_next_row(struct catch_up_reader *reader,
                                               struct bytes *message, struct error *err)
{
    for (;;) {
        PQfreemem(reader->row);
        reader->row = nullptr;
        int size = PQgetCopyData(reader->conn, &reader->row, true);
        if (size == 0)
            return CATCH_UP_READ_EMPTY;
        if (size < 0) {
            reader->phase = PHASE_AFTER_COPY;
            return read_next_result(reader, err);
        }
        bool is_first_row = reader->phase == PHASE_FIRST_ROW;
        reader->phase = PHASE_ROWS;
        if (!replication_message_decode_copy_row((struct bytes){reader->row, (size_t)size},
                                                 is_first_row, message, err))
            return CATCH_UP_READ_FAILED;
        if (message->data)
            return CATCH_UP_READ_MESSAGE;
    }
}

static enum catch_up_read_result read_buffered_message(struct catch_up_reader *reader,
                                                       struct bytes *message, struct error *err)
{
    enum catch_up_read_result result = CATCH_UP_READ_EMPTY;
    if (reader->phase == PHASE_BEFORE_COPY || reader->phase == PHASE_AFTER_COPY)
        result = read_next_result(reader, err);
    if (reader->phase == PHASE_FIRST_ROW || reader->phase == PHASE_ROWS)
        result = read_next_row(reader, message, err);
    /* The warning comes before any row of the range. The stream reports it at its exact position.
     */
    if (reader->is_publication_missing) {
        error_write(err, ERROR_UNAVAILABLE, "the publication is missing in part of the backlog");
        return CATCH_UP_READ_FAILED;
    }
    return result;
}

enum catch_up_read_result catch_up_reader_read_next(struct catch_up_reader *reader,
                                                    struct bytes *message, struct error *err)
{
    enum catch_up_read_result result = read_buffered_message(reader, message, err);
    if (result != CATCH_UP_READ_EMPTY)
        return result;
    if (PQconsumeInput(reader->conn))
        return read_buffered_message(reader, message, err);
    pg_describe_error(reader->conn, nullptr, err);
    return CATCH_UP_READ_FAILED;
}
