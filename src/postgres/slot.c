#include "walpost/postgres/slot.h"

#include "walpost/observability/log.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/postgres/sqlstate.h"

static constexpr int FIRST_LOG_DELAY_MS = 500;
static constexpr int LOG_INTERVAL_MS = 10'000;

static const char HAS_PAGES_SQL[] = {
#embed "queries/has_pages.sql"
    , 0};

static const char ENABLE_CLIENT_CHECK_SQL[] = {
#embed "queries/enable_client_check.sql"
    , 0};

static const char ADVANCE_SLOT_SQL[] = {
#embed "queries/advance_slot.sql"
    , 0};

static bool supports_failover(const struct catalog *catalog)
{
    return catalog->server.version >= PG_VERSION_FAILOVER_SLOTS && !catalog->server.in_recovery;
}

void slot_append_create_sql(const struct config *config, const struct catalog *catalog,
                            struct buffer *sql)
{
    AUTO(string) char *name = pg_quote_literal(config->postgres.slot);
    buffer_printf(sql, "SELECT pg_create_logical_replication_slot(%s, 'pgoutput'%s);\n", name,
                  supports_failover(catalog) ? ", failover => true" : "");
}

bool slot_check_tables_empty(PGconn *conn, const struct catalog_table *tables, size_t table_count,
                             struct error *err)
{
    /* A transaction would keep the locks of every table, and could exhaust the lock table. */
    bool is_in_transaction = PQtransactionStatus(conn) == PQTRANS_INTRANS;
    if (is_in_transaction && !pg_run_command(conn, err, "SAVEPOINT check_empty"))
        return false;
    for (const struct catalog_table *table = tables; table < tables + table_count; table++) {
        if (!table->oid)
            continue;
        /* To a role that cannot see every row, only a table with no pages is surely empty. */
        AUTO(pg_result)
        PGresult *rows =
            table->is_readable
                ? pg_run_query(conn, err, SEARCH_PATH_USE_ROLE(LOCAL) "SELECT FROM %s LIMIT 1",
                               table->sql_name)
                : sql_template_run(conn, err, HAS_PAGES_SQL,
                                   {"table_oid", sql_format_integer(table->oid).text});
        if (!rows || (is_in_transaction && !pg_run_command(conn, err, "ROLLBACK TO check_empty")))
            return false;
        if (PQntuples(rows) > 0) {
            error_write(err, ERROR_SETUP, "table %s %s rows, which the slot would not send",
                        table->sql_name, table->is_readable ? "has" : "may have");
            return error_set_hint(err,
                                  "Pass --existing-rows send to send them first (--where narrows "
                                  "them), or --existing-rows skip if Kafka has them already.");
        }
    }
    return true;
}

static void log_blocking_transaction(PGconn *conn, const struct config *config)
{
    struct error err;
    AUTO(pg_connection) PGconn *other_conn = pg_connect(config, conn, &err);
    AUTO(pg_result)
    PGresult *result =
        other_conn ? pg_run_query(other_conn, &err, "SELECT unnest(pg_blocking_pids(%d)) AS pid",
                                  PQbackendPID(conn))
                   : nullptr;
    if (result && PQntuples(result) > 0 && pg_get_integer(result, 0, "pid") != 0)
        log_info("creating slot \"%s\": waiting for the open transaction of process %s to end",
                 config->postgres.slot, pg_get_string(result, 0, "pid"));
    else
        log_info("creating slot \"%s\": waiting for open or prepared transactions to end",
                 config->postgres.slot);
}

static PGresult *execute_create(PGconn *conn, const struct config *config, const char *sql,
                                struct error *err)
{
    if (!pg_send_query(conn, sql, err))
        return nullptr;
    for (int wait_ms = FIRST_LOG_DELAY_MS; !pg_wait_for_result(conn, wait_ms);
         wait_ms = LOG_INTERVAL_MS)
        log_blocking_transaction(conn, config);
    return pg_receive_result(conn, 0, err);
}

/* Makes the server abandon an unfinished slot when walpost exits, however it exits. */
static bool enable_client_check(PGconn *conn, struct error *err)
{
    AUTO(pg_result)
    PGresult *result =
        sql_template_run(conn, err, ENABLE_CLIENT_CHECK_SQL,
                         {"interval_ms", sql_format_integer(PG_CLIENT_CHECK_INTERVAL_MS).text});
    return result != nullptr;
}

bool slot_enable_failover(PGconn *conn, const struct config *config, const struct catalog *catalog,
                          struct error *err)
{
    AUTO(string) char *name = pg_quote_identifier(config->postgres.slot);
    return !supports_failover(catalog) ||
           pg_run_command(conn, err, "ALTER_REPLICATION_SLOT %s (FAILOVER)", name) ||
           error_add_prefix(err, "could not make slot \"%s\" a failover slot",
                            config->postgres.slot);
}

static char *format_temporary_name(const PGconn *conn)
{
    return string_format("walpost_init_%d", PQbackendPID(conn));
}

static PGresult *create_temporary_slot(PGconn *conn, const struct config *config,
                                       const char *snapshot_action, struct error *err)
{
    AUTO(string) char *temporary_slot = format_temporary_name(conn);
    AUTO(string)
    char *sql = string_format("CREATE_REPLICATION_SLOT %s TEMPORARY LOGICAL pgoutput %s",
                              temporary_slot, snapshot_action);
    return execute_create(conn, config, sql, err);
}

char *slot_create_temporary(PGconn *conn, const struct config *config, struct error *err)
{
    if (!enable_client_check(conn, err))
        return nullptr;
    AUTO(pg_result) PGresult *result = create_temporary_slot(conn, config, "EXPORT_SNAPSHOT", err);
    return result ? string_copy(pg_get_string(result, 0, "snapshot_name")) : nullptr;
}

bool slot_persist_temporary(PGconn *conn, const struct config *config, struct error *err)
{
    AUTO(string) char *temporary_slot = format_temporary_name(conn);
    AUTO(string) char *name = pg_quote_literal(config->postgres.slot);
    return pg_run_command(conn, err,
                          "SELECT pg_copy_logical_replication_slot('%s', %s, false);"
                          "SELECT pg_drop_replication_slot('%s')",
                          temporary_slot, name, temporary_slot);
}

/*
 * A row can commit between any earlier check and the slot's start, as one of the transactions that
 * the slot waits for. So the tables are read in the slot's snapshot, while it is still temporary.
 */
static bool create_over_empty_tables(PGconn *conn, const struct config *config,
                                     const struct catalog *catalog, struct error *err)
{
    if (!pg_run_command(conn, err, "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ"))
        return false;
    AUTO(pg_result) PGresult *result = create_temporary_slot(conn, config, "USE_SNAPSHOT", err);
    return result && slot_check_tables_empty(conn, catalog->tables, catalog->table_count, err) &&
           pg_run_command(conn, err, "COMMIT") && slot_persist_temporary(conn, config, err) &&
           slot_enable_failover(conn, config, catalog, err);
}

bool slot_create(PGconn *conn, const struct config *config, const struct catalog *catalog,
                 struct error *err)
{
    if (!enable_client_check(conn, err))
        return false;
    bool must_be_empty =
        config->command.existing_rows == EXISTING_ROWS_UNSET && catalog->table_count > 0;
    if (must_be_empty && catalog->server.free_slot_count >= SLOTS_NEEDED_FOR_TEMPORARY)
        return create_over_empty_tables(conn, config, catalog, err);

    AUTO(buffer) struct buffer sql = {};
    slot_append_create_sql(config, catalog, &sql);
    AUTO(pg_result) PGresult *result = execute_create(conn, config, buffer_get_string(&sql), err);
    if (!result)
        return false;
    /* Without a temporary slot's snapshot, a row committed just after the start also fails. */
    if (!must_be_empty || slot_check_tables_empty(conn, catalog->tables, catalog->table_count, err))
        return true;
    struct error drop_error;
    if (!slot_drop(conn, config, &drop_error))
        log_diagnostic(LOG_LEVEL_WARNING, &drop_error);
    return false;
}

/* Before these releases, an advance let vacuum take catalog rows that the slot still needed. */
static bool is_advance_safe(int version)
{
    static const int fixed_versions[] = {140018, 150013, 160009, 170005};
    for (size_t i = 0; i < ARRAY_LENGTH(fixed_versions); i++)
        if (version / 10000 == fixed_versions[i] / 10000)
            return version >= fixed_versions[i];
    return true;
}

char *slot_build_advance_query(const PGconn *conn, const struct config *config, lsn_t lsn)
{
    if (!is_advance_safe(PQserverVersion(conn)))
        return nullptr;
    AUTO(string) char *slot = pg_quote_literal(config->postgres.slot);
    return string_format("SELECT pg_replication_slot_advance(%s, '" LSN_FORMAT "')", slot,
                         LSN_ARGS(lsn));
}

void slot_advance_restart_lsn(PGconn *conn, const struct config *config)
{
    if (!is_advance_safe(PQserverVersion(conn)))
        return;
    AUTO(string) char *slot = pg_quote_literal(config->postgres.slot);
    struct error err;
    AUTO(pg_result)
    PGresult *result = sql_template_run(conn, &err, ADVANCE_SLOT_SQL, {"slot", slot});
    if (!result)
        log_debug("could not advance restart_lsn of slot \"%s\": %s", config->postgres.slot,
                  err.message);
}

bool slot_drop(PGconn *conn, const struct config *config, struct error *err)
{
    AUTO(string) char *name = pg_quote_literal(config->postgres.slot);
    if (pg_run_command(conn, err, "SELECT pg_drop_replication_slot(%s)", name))
        return true;
    if (error_has_sqlstate(err, SQLSTATE_OBJECT_IN_USE))
        error_write_hint(err, "Stop the relay that uses it first.");
    return error_add_prefix(err, "could not drop slot \"%s\"", config->postgres.slot);
}
