/*
 * One COPY for each table. Postgres works ahead as far as the socket lets it, so reading overlaps
 * sending and neither side holds more than a few rows.
 *
 * Writers queue behind any DDL that waits for the scan's table lock. So the lock is taken after a
 * savepoint, and a watchdog thread rolls back to that when a session waits. The snapshot survives,
 * and the COPY resumes at the same offset once the table is found to have the same storage.
 */
#include "walpost/postgres/table_scan.h"

#include "walpost/observability/log.h"
#include "walpost/postgres/lock_watchdog.h"
#include "walpost/postgres/server_charset.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/postgres/sqlstate.h"
#include "walpost/postgres/table_scan_query.h"
#include "walpost/protocol/copy_text.h"
#include "walpost/system/deadline.h"

#include <pthread.h>
#include <stdio.h>

static constexpr int INPUT_POLL_INTERVAL_MS = 100;

static const char CHANGED_TABLES_SQL[] = {
#embed "queries/changed_tables.sql"
    , 0};

struct scanned_table {
    const struct outbox_table *table;
    struct table_scan_query query;
    struct bytes *values;
    /* how many rows the earlier tables returned; known once this one is reached */
    uint64_t first_row_index;
};

struct table_scan {
    PGconn *conn;
    struct scanned_table *tables;
    size_t table_count;
    const struct config *config;
    struct lock_watchdog *watchdog;
    struct charset *charset;

    size_t table_index;
    uint64_t row_count;
    char *line;
    struct converted_row converted_row;

    pthread_mutex_t mutex; /* guards `conn` and the rest; released while waiting for input */
    bool holds_locks;      /* a statement has been sent since the last rollback */
    bool is_copying;
};

static bool describe_error(const struct scanned_table *scanned, struct error *err)
{
    const char *table = scanned->table->sql_name;
    if (error_has_sqlstate(err, SQLSTATE_INSUFFICIENT_PRIVILEGE)) {
        error_write_hint(err,
                         "The role needs: GRANT SELECT ON %s, and USAGE on its schema. Where the "
                         "table has row security, which could hide rows, it also needs BYPASSRLS.",
                         table);
    } else if (error_has_sqlstate(err, SQLSTATE_CLASS_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION) ||
               error_has_sqlstate(err, SQLSTATE_CLASS_DATA_EXCEPTION) ||
               error_has_sqlstate(err, SQLSTATE_READ_ONLY_SQL_TRANSACTION)) {
        err->kind = ERROR_USAGE;
        error_write_hint(err, "--where and --row-filter are each an SQL condition, and --order-by "
                              "is what follows ORDER BY. They may only read.");
    }
    return error_add_prefix(err, "cannot read table %s", table);
}

/* The message of an error in a value quotes that value, which may be a payload. */
static bool describe_error_redacted(const struct scanned_table *scanned, struct error *err)
{
    if (error_has_sqlstate(err, SQLSTATE_CLASS_DATA_EXCEPTION))
        snprintf(err->message, sizeof(err->message),
                 "a row's value does not suit the query (SQLSTATE %.5s)", err->sqlstate);
    return describe_error(scanned, err);
}

/* Checks the SQL and the privileges. */
static bool validate_query(PGconn *conn, const struct scanned_table *scanned, struct error *err)
{
    return pg_run_command(conn, err, SEARCH_PATH_USE_ROLE(LOCAL) "EXPLAIN %s",
                          scanned->query.select_sql) ||
           describe_error(scanned, err);
}

static bool build_queries(struct table_scan *scan, const struct config *config, struct error *err)
{
    if (!pg_run_command(scan->conn, err,
                        "SET row_security = off; SET default_transaction_read_only = on"))
        return false;
    const char *logged_description = "";
    for (size_t i = 0; i < scan->table_count; i++) {
        struct scanned_table *scanned = &scan->tables[i];
        if (!table_scan_query_init(&scanned->query, scan->conn, config, scanned->table, err) ||
            !validate_query(scan->conn, scanned, err))
            return false;
        log_write(strcmp(logged_description, scanned->query.description) == 0 ? LOG_LEVEL_DEBUG
                                                                              : LOG_LEVEL_INFO,
                  "sending the rows of table %s %s", scanned->table->sql_name,
                  scanned->query.description);
        logged_description = scanned->query.description;
    }
    return true;
}

struct table_scan *table_scan_new(PGconn *conn, const struct config *config,
                                  const struct inspection *inspection, struct error *err)
{
    struct table_scan *scan = memory_new(1, sizeof(*scan));
    scan->conn = conn;
    scan->config = config;
    pthread_mutex_init(&scan->mutex, nullptr);
    scan->table_count = inspection->table_count;
    scan->tables = memory_new(scan->table_count, sizeof(struct scanned_table));
    for (size_t i = 0; i < scan->table_count; i++) {
        const struct outbox_table *table = &inspection->tables[i];
        scan->tables[i].table = table;
        scan->tables[i].values = memory_new(table->relation->column_count, sizeof(struct bytes));
    }
    if (server_charset_fetch(conn, &scan->charset, err) && build_queries(scan, config, err))
        return scan;
    table_scan_free(scan);
    return nullptr;
}

void table_scan_free(struct table_scan *scan)
{
    if (!scan)
        return;
    lock_watchdog_free(scan->watchdog);
    pthread_mutex_destroy(&scan->mutex);
    for (size_t i = 0; i < scan->table_count; i++) {
        table_scan_query_deinit(&scan->tables[i].query);
        free(scan->tables[i].values);
    }
    free(scan->tables);
    PQfreemem(scan->line);
    converted_row_deinit(&scan->converted_row);
    charset_free(scan->charset);
    free(scan);
}

static void discard_copy_data(PGconn *conn)
{
    for (;;) {
        char *line = nullptr;
        int size = PQgetCopyData(conn, &line, true);
        PQfreemem(line);
        if (size < 0 ||
            (size == 0 && !(deadline_poll_fd(deadline_from_timeout(0), PQsocket(conn), POLLIN) &&
                            PQconsumeInput(conn))))
            return;
    }
}

/*
 * Ends any statement and releases the table locks. The savepoint keeps the transaction, and with it
 * the snapshot and now(). An error is not lost: the next statement fails in the same way.
 */
static void release_locks(struct table_scan *scan)
{
    struct error ignored;
    if (PQtransactionStatus(scan->conn) == PQTRANS_ACTIVE)
        pg_cancel_statement(scan->conn, PG_CANCEL_TIMEOUT_MS);
    /* Twice, since the statement may start a COPY before the cancel request arrives. */
    for (int i = 0; i < 2 && PQtransactionStatus(scan->conn) == PQTRANS_ACTIVE; i++) {
        if (scan->is_copying)
            discard_copy_data(scan->conn);
        AUTO(pg_result) PGresult *result = pg_receive_result(scan->conn, 0, &ignored);
        scan->is_copying = PQresultStatus(result) == PGRES_COPY_OUT;
    }
    PQclear(pg_run_query(scan->conn, &ignored, "ROLLBACK TO scan"));
    scan->holds_locks = scan->is_copying = false;
}

static void on_blocking(void *context)
{
    struct table_scan *scan = context;
    pthread_mutex_lock(&scan->mutex);
    if (scan->holds_locks) {
        log_info("pausing the scan to release its table lock");
        release_locks(scan);
    }
    pthread_mutex_unlock(&scan->mutex);
}

bool table_scan_begin(struct table_scan *scan, const char *snapshot, struct error *err)
{
    scan->watchdog = lock_watchdog_new(scan->config, scan->conn, on_blocking, scan, err);
    if (!scan->watchdog ||
        !pg_run_command(scan->conn, err, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"))
        return false;
    if (snapshot) {
        AUTO(string) char *name = pg_quote_literal(snapshot);
        if (!pg_run_command(scan->conn, err, "SET TRANSACTION SNAPSHOT %s", name))
            return false;
    }
    return pg_run_command(scan->conn, err, "SELECT; SAVEPOINT scan");
}

/* False if the connection failed, or the watchdog released the locks meanwhile. */
static bool wait_for_input(struct table_scan *scan)
{
    int unsent = PQflush(scan->conn);
    int socket = PQsocket(scan->conn);
    pthread_mutex_unlock(&scan->mutex);
    deadline_poll_fd(deadline_from_timeout(INPUT_POLL_INTERVAL_MS), socket,
                     unsent ? POLLIN | POLLOUT : POLLIN);
    pthread_mutex_lock(&scan->mutex);
    return scan->holds_locks && PQconsumeInput(scan->conn);
}

/* With no timeout. Returns nullptr and no error if the watchdog interrupted it. */
static PGresult *execute_interruptibly(struct table_scan *scan, const char *sql, struct error *err)
{
    scan->holds_locks = true;
    if (!pg_send_query(scan->conn, sql, err))
        return nullptr;
    while (PQisBusy(scan->conn) && wait_for_input(scan))
        continue;
    return scan->holds_locks ? pg_receive_result(scan->conn, 0, err) : nullptr;
}

/* Locks the table, checks that the snapshot still sees its rows, and runs `sql` on it. */
static PGresult *query_table(struct table_scan *scan, const struct scanned_table *scanned,
                             const char *sql, struct error *err)
{
    const struct outbox_table *table = scanned->table;
    AUTO(string) char *name = pg_quote_literal(table->sql_name);
    AUTO(string)
    char *check =
        sql_template_expand(CHANGED_TABLES_SQL, {"table_oid", sql_format_integer(table->oid).text},
                            {"table_name", name});
    AUTO(string)
    char *lock_and_check = string_format(
        SEARCH_PATH_USE_ROLE(LOCAL) "SELECT FROM ONLY %s LIMIT 0;" SEARCH_PATH_PIN(LOCAL) "%s;",
        table->sql_name, check);
    while (lock_watchdog_check_health(scan->watchdog, err)) {
        AUTO(pg_result) PGresult *changed = execute_interruptibly(scan, lock_and_check, err);
        if (PQntuples(changed) > 0) {
            error_write(err, ERROR_UNAVAILABLE,
                        "another session rewrote, truncated or replaced it, or changed its "
                        "partitions, after %" PRIu64 " of its rows were read",
                        scan->row_count - scanned->first_row_index);
            error_write_hint(err, "Run the command again once the migration has finished.");
            return nullptr;
        }
        PGresult *result = changed && pg_run_command(scan->conn, err, SEARCH_PATH_USE_ROLE(LOCAL))
                               ? execute_interruptibly(scan, sql, err)
                               : nullptr;
        if (scan->holds_locks)
            return result;
    }
    return nullptr;
}

static bool count_rows(struct table_scan *scan, uint64_t *row_count, struct error *err)
{
    *row_count = 0;
    for (size_t i = 0; i < scan->table_count; i++) {
        const struct scanned_table *scanned = &scan->tables[i];
        AUTO(string)
        char *sql = string_format("SELECT pg_catalog.count(*) %s", scanned->query.from_clause);
        AUTO(pg_result) PGresult *result = query_table(scan, scanned, sql, err);
        if (!result)
            return describe_error_redacted(scanned, err);
        *row_count += (uint64_t)pg_get_integer(result, 0, "count");
        release_locks(scan);
    }
    return true;
}

bool table_scan_count_rows(struct table_scan *scan, uint64_t *row_count, struct error *err)
{
    pthread_mutex_lock(&scan->mutex);
    bool counted = count_rows(scan, row_count, err);
    pthread_mutex_unlock(&scan->mutex);
    return counted;
}

static bool start_copy(struct table_scan *scan, const struct scanned_table *scanned,
                       struct error *err)
{
    AUTO(string)
    char *sql = string_format("COPY (%s OFFSET %" PRIu64 ") TO STDOUT (ENCODING '%s')",
                              scanned->query.select_sql, scan->row_count - scanned->first_row_index,
                              PQparameterStatus(scan->conn, "server_encoding"));
    AUTO(pg_result) PGresult *result = query_table(scan, scanned, sql, err);
    scan->is_copying = result != nullptr;
    return scan->is_copying;
}

/* The line's size, or 0 once the COPY has ended, well or not, or has been interrupted. */
static size_t read_line(struct table_scan *scan)
{
    PQfreemem(scan->line);
    scan->line = nullptr;
    int size;
    while ((size = PQgetCopyData(scan->conn, &scan->line, 1)) == 0 && wait_for_input(scan))
        continue;
    scan->is_copying = size > 0;
    return scan->is_copying ? (size_t)size : 0;
}

static bool end_copy(struct table_scan *scan, struct error *err)
{
    if (PQstatus(scan->conn) == CONNECTION_BAD)
        return pg_describe_error(scan->conn, nullptr, err);
    AUTO(pg_result) PGresult *result = pg_receive_result(scan->conn, PG_QUERY_TIMEOUT_MS, err);
    if (!result)
        return false;
    return PQresultStatus(result) == PGRES_COMMAND_OK ||
           pg_describe_error(scan->conn, nullptr, err);
}

static bool read_row(struct table_scan *scan, struct row *row, struct error *err)
{
    *row = (struct row){};
    while (scan->table_index < scan->table_count) {
        struct scanned_table *scanned = &scan->tables[scan->table_index];
        struct relation *relation = scanned->table->relation;
        if (!scan->is_copying && !start_copy(scan, scanned, err))
            return describe_error_redacted(scanned, err);
        size_t size = read_line(scan);
        if (size > 0) {
            if (!copy_text_split_line(scan->line, size, scanned->values, relation->column_count))
                return error_set(err, ERROR_SETUP, "Postgres sent a malformed row of table %s",
                                 scanned->table->sql_name);
            *row = (struct row){.relation = relation, .values = scanned->values};
            if (scan->charset)
                charset_convert_row(scan->charset, row, &scan->converted_row);
            scan->row_count++;
            return true;
        }
        if (!scan->holds_locks)
            continue;
        if (!end_copy(scan, err))
            return describe_error_redacted(scanned, err);
        release_locks(scan);
        if (++scan->table_index < scan->table_count)
            scan->tables[scan->table_index].first_row_index = scan->row_count;
    }
    return true;
}

bool table_scan_read_row(struct table_scan *scan, struct row *row, struct error *err)
{
    pthread_mutex_lock(&scan->mutex);
    bool succeeded = read_row(scan, row, err);
    pthread_mutex_unlock(&scan->mutex);
    return succeeded;
}

void table_scan_rewind(struct table_scan *scan, uint64_t row_count)
{
    if (row_count == scan->row_count)
        return;
    pthread_mutex_lock(&scan->mutex);
    release_locks(scan);
    pthread_mutex_unlock(&scan->mutex);
    while (scan->table_index == scan->table_count ||
           scan->tables[scan->table_index].first_row_index > row_count)
        scan->table_index--;
    scan->row_count = row_count;
}
