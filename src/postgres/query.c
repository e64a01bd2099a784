#include "walpost/postgres/query.h"

#include "walpost/postgres/sqlstate.h"
#include "walpost/system/deadline.h"
#include "walpost/util/buffer.h"
#include "walpost/util/string.h"

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <time.h>

/* SQLSTATEs, or their classes, of failures that are transient. */
static bool is_transient_sqlstate(const char *sqlstate)
{
    static const char *const prefixes[] = {SQLSTATE_CLASS_CONNECTION_EXCEPTION,
                                           SQLSTATE_CLASS_TRANSACTION_ROLLBACK,
                                           SQLSTATE_CLASS_INSUFFICIENT_RESOURCES,
                                           SQLSTATE_CLASS_OPERATOR_INTERVENTION,
                                           SQLSTATE_CLASS_SYSTEM_ERROR,
                                           SQLSTATE_CLASS_INTERNAL_ERROR,
                                           SQLSTATE_READ_ONLY_SQL_TRANSACTION,
                                           SQLSTATE_OBJECT_IN_USE,
                                           SQLSTATE_LOCK_NOT_AVAILABLE};
    for (size_t i = 0; i < ARRAY_LENGTH(prefixes); i++)
        if (sqlstate_matches(sqlstate, prefixes[i]))
            return true;
    return false;
}

bool pg_describe_error(const PGconn *conn, const PGresult *result, struct error *err)
{
    const char *sqlstate = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    const char *message = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);
    if (!sqlstate || !message) {
        const char *text = PQerrorMessage(conn);
        if (!*text)
            text = "the server ended it";
        return error_set(err, ERROR_UNAVAILABLE, "lost the connection to Postgres: %.*s",
                         (int)strcspn(text, "\n"), text);
    }
    /* The detail is left out, since it may quote a row. */
    bool transient = is_transient_sqlstate(sqlstate) || PQstatus(conn) == CONNECTION_BAD;
    error_write(err, transient ? ERROR_UNAVAILABLE : ERROR_SETUP, "%s", message);
    snprintf(err->sqlstate, sizeof(err->sqlstate), "%s", sqlstate);
    const char *function = PQresultErrorField(result, PG_DIAG_SOURCE_FUNCTION);
    err->is_user_message = function && strcmp(function, "exec_stmt_raise") == 0;
    const char *hint = PQresultErrorField(result, PG_DIAG_MESSAGE_HINT);
    return error_set_hint(err, "%s", hint ? hint : "");
}

bool pg_send_query(PGconn *conn, const char *sql, struct error *err)
{
    return PQsendQuery(conn, sql) || pg_describe_error(conn, nullptr, err);
}

/* PQcancel() has no timeout, and blocks for as long as the network drops its packets. */
static void *send_cancel_request(void *cancel)
{
    char reason[256];
    PQcancel(cancel, reason, sizeof(reason));
    PQfreeCancel(cancel);
    return nullptr;
}

bool pg_cancel_statement(PGconn *conn, int wait_ms)
{
    PGcancel *cancel = PQgetCancel(conn);
    if (!cancel)
        return true;
    pthread_t thread;
    if (pthread_create(&thread, nullptr, send_cancel_request, cancel) != 0)
        abort();
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    int64_t nanoseconds = deadline.tv_nsec + wait_ms * INT64_C(1'000'000);
    deadline.tv_sec += nanoseconds / 1'000'000'000;
    deadline.tv_nsec = nanoseconds % 1'000'000'000;
    bool ended = pthread_timedjoin_np(thread, nullptr, &deadline) == 0;
    if (!ended)
        pthread_detach(thread);
    return ended;
}

static bool wait_for_input(PGconn *conn, int64_t deadline_ms)
{
    for (;;) {
        int flush_result = PQflush(conn);
        if (flush_result < 0 || !PQisBusy(conn) || PQstatus(conn) == CONNECTION_BAD)
            return true;
        if (!deadline_poll_fd(deadline_ms, PQsocket(conn),
                              flush_result ? POLLIN | POLLOUT : POLLIN))
            return false;
        if (!PQconsumeInput(conn))
            return true;
    }
}

bool pg_wait_for_result(PGconn *conn, int timeout_ms)
{
    return wait_for_input(conn, deadline_from_timeout(timeout_ms));
}

PGresult *pg_receive_result(PGconn *conn, int timeout_ms, struct error *err)
{
    int64_t deadline_ms = deadline_from_timeout(timeout_ms);
    PGresult *last_result = nullptr;
    bool failed = false;
    for (;;) {
        if (!wait_for_input(conn, deadline_ms)) {
            pg_cancel_statement(conn, PG_CANCEL_TIMEOUT_MS);
            shutdown(PQsocket(conn), SHUT_RDWR);
            error_write(err, ERROR_UNAVAILABLE, "no answer from Postgres within %g s",
                        timeout_ms / 1000.0);
            failed = true;
            break;
        }
        PGresult *result = PQgetResult(conn);
        if (!result)
            break;
        PQclear(last_result);
        last_result = result;
        ExecStatusType status = PQresultStatus(result);
        if (status == PGRES_COPY_BOTH || status == PGRES_COPY_OUT || status == PGRES_COPY_IN)
            break;
        if (!failed && (status == PGRES_FATAL_ERROR || status == PGRES_BAD_RESPONSE))
            failed = !pg_describe_error(conn, result, err);
        if (failed && PQstatus(conn) == CONNECTION_BAD)
            break;
    }
    if (last_result && !failed)
        return last_result;
    if (!failed)
        pg_describe_error(conn, nullptr, err);
    PQclear(last_result);
    return nullptr;
}

PGresult *pg_execute(PGconn *conn, const char *sql, int timeout_ms, struct error *err)
{
    return pg_send_query(conn, sql, err) ? pg_receive_result(conn, timeout_ms, err) : nullptr;
}

PGresult *pg_run_query(PGconn *conn, struct error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *sql = string_vformat(format, arguments);
    va_end(arguments);
    return pg_execute(conn, sql, PG_QUERY_TIMEOUT_MS, err);
}

bool pg_run_command(PGconn *conn, struct error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    AUTO(string) char *sql = string_vformat(format, arguments);
    va_end(arguments);
    AUTO(pg_result) PGresult *result = pg_execute(conn, sql, PG_QUERY_TIMEOUT_MS, err);
    return result != nullptr;
}

const char *pg_get_string(const PGresult *result, int row, const char *column)
{
    int column_index = PQfnumber(result, column);
    assert(column_index >= 0 && row < PQntuples(result));
    return PQgetvalue(result, row, column_index);
}

bool pg_get_bool(const PGresult *result, int row, const char *column)
{
    return pg_get_string(result, row, column)[0] == 't';
}

int64_t pg_get_integer(const PGresult *result, int row, const char *column)
{
    return strtoll(pg_get_string(result, row, column), nullptr, 10);
}

static char *quote_string(const char *text, char quote)
{
    struct buffer out = {};
    buffer_append(&out, &quote, 1);
    for (; *text; text++) {
        if (*text == quote)
            buffer_append(&out, &quote, 1);
        buffer_append(&out, text, 1);
    }
    buffer_append(&out, &quote, 1);
    return buffer_take_string(&out);
}

/* Backslashes need nothing: connections pin standard_conforming_strings and a safe encoding. */
char *pg_quote_literal(const char *text)
{
    return quote_string(text, '\'');
}

char *pg_quote_identifier(const char *name)
{
    return quote_string(name, '"');
}
