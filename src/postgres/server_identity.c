#include "walpost/postgres/server_identity.h"
#include "walpost/postgres/sqlstate.h"

#include <string.h>

static uint64_t parse_system_id(const PGresult *identity)
{
    return strtoull(pg_get_string(identity, 0, "systemid"), nullptr, 10);
}

bool server_identity_fetch(PGconn *conn, struct server_identity *identity, struct error *err)
{
    AUTO(pg_result) PGresult *result = pg_run_query(conn, err, "IDENTIFY_SYSTEM");
    if (!result)
        return false;
    *identity = (struct server_identity){
        .system_id = parse_system_id(result),
        .timeline = (uint32_t)pg_get_integer(result, 0, "timeline"),
        .wal_end = lsn_parse(pg_get_string(result, 0, "xlogpos")),
    };
    if (identity->timeline == 1)
        return true;

    /* The file is needed only to validate a position from another timeline, and may be gone. */
    AUTO(pg_result)
    PGresult *history_file =
        pg_run_query(conn, err, "TIMELINE_HISTORY %" PRIu32, identity->timeline);
    if (history_file)
        identity->timeline_history = string_copy(PQgetvalue(history_file, 0, 1));
    return history_file || error_has_sqlstate(err, SQLSTATE_UNDEFINED_FILE);
}

char *relay_id_format(const PGconn *conn, uint64_t system_id, const char *slot)
{
    return string_format("walpost/%" PRIu64 "/%s/%s", system_id, PQdb(conn), slot);
}

char *relay_id_fetch(PGconn *conn, const char *slot, struct error *err)
{
    AUTO(pg_result) PGresult *result = pg_run_query(conn, err, "IDENTIFY_SYSTEM");
    if (!result)
        return nullptr;
    return relay_id_format(conn, parse_system_id(result), slot);
}
