/* Blocking statements, each with a deadline; their errors and results; and quoting. */
#pragma once

#include "walpost/util/error.h"

#include <libpq-fe.h>
#include <stdint.h>

DEFINE_AUTO(pg_result, PGresult *, PQclear)

static constexpr int PG_QUERY_TIMEOUT_MS = 15'000;
static constexpr int PG_CANCEL_TIMEOUT_MS = 2000;
/* client_connection_check_interval: how soon a busy backend notices that walpost is gone. */
static constexpr int PG_CLIENT_CHECK_INTERVAL_MS = 250;

/* The first PQserverVersion() with each feature. */
static constexpr int PG_MIN_SUPPORTED_VERSION = 140000;
/* a publication's row filters, column lists and schemas */
static constexpr int PG_VERSION_ROW_FILTERS = 150000;
static constexpr int PG_VERSION_STANDBY_DECODING = 160000;
static constexpr int PG_VERSION_FAILOVER_SLOTS = 170000;
static constexpr int PG_VERSION_TRANSACTION_TIMEOUT = 170000;
static constexpr int PG_FIRST_UNSUPPORTED_VERSION = 190000;

/*
 * The last result of `sql`, or NULL with `err->sqlstate` set. A result that starts a COPY counts
 * as success. A `timeout_ms` of 0 is none. A timeout cancels the statement on the server, and
 * leaves the connection unusable.
 */
PGresult *pg_execute(PGconn *conn, const char *sql, int timeout_ms, struct error *err);

/* pg_execute() in steps, for a caller with something to do while a statement takes long. */
[[nodiscard]] bool pg_send_query(PGconn *conn, const char *sql, struct error *err);
/* Whether a result, or the connection's failure, arrived within `timeout_ms`. */
bool pg_wait_for_result(PGconn *conn, int timeout_ms);
PGresult *pg_receive_result(PGconn *conn, int timeout_ms, struct error *err);

/*
 * Sends a cancel request for the statement in progress, from a thread of its own. Waits up to
 * `wait_ms` for the server to take the request, and returns whether the request has ended. If it
 * has not, it may still cancel a later statement on `conn`.
 */
bool pg_cancel_statement(PGconn *conn, int wait_ms);

/* pg_execute() with the deadline that suits a catalog query. */
PGresult *pg_run_query(PGconn *conn, struct error *err, const char *format, ...) PRINTF(3, 4);

/* pg_run_query() for a statement whose result is of no interest. */
[[nodiscard]] bool pg_run_command(PGconn *conn, struct error *err, const char *format, ...)
    PRINTF(3, 4);

/*
 * Describes a failed `result`, or with NULL the connection's failure: ERROR_UNAVAILABLE where
 * trying again may help, else ERROR_SETUP. Always false.
 */
bool pg_describe_error(const PGconn *conn, const PGresult *result, struct error *err);

/* A field of a result, by its column's name. NULL reads as "", false and 0. */
const char *pg_get_string(const PGresult *result, int row, const char *column);
bool pg_get_bool(const PGresult *result, int row, const char *column);
int64_t pg_get_integer(const PGresult *result, int row, const char *column);

/* Quoted for SQL. The caller frees them. */
char *pg_quote_literal(const char *text);
char *pg_quote_identifier(const char *name);
