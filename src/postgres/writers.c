#include "walpost/postgres/writers.h"

#include "walpost/observability/log.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/system/clock.h"

#include <unistd.h>

static constexpr int64_t POLL_INTERVAL_US = 20 * MILLISECOND_US;
static constexpr int64_t FIRST_LOG_DELAY_US = 500 * MILLISECOND_US;
static constexpr int64_t LOG_INTERVAL_US = 10 * SECOND_US;

static const char WRITERS_SQL[] = {
#embed "queries/writers.sql"
    , 0};

bool writers_wait(PGconn *conn, struct error *err)
{
    AUTO(pg_result)
    PGresult *own = pg_run_query(
        conn, err, "SET LOCAL synchronous_commit = local; SELECT pg_current_xact_id()::xid");
    if (!own)
        return false;
    AUTO(string) char *sql = sql_template_expand(WRITERS_SQL, {"xid", PQgetvalue(own, 0, 0)});
    for (int64_t log_due_us = clock_get_monotonic_us() + FIRST_LOG_DELAY_US;;
         usleep(POLL_INTERVAL_US)) {
        AUTO(pg_result) PGresult *writers = pg_run_query(conn, err, "%s", sql);
        if (!writers || PQntuples(writers) == 0)
            return writers != nullptr;
        if (clock_get_monotonic_us() < log_due_us)
            continue;
        log_due_us += LOG_INTERVAL_US;
        log_info("waiting for the %s to end", PQgetvalue(writers, 0, 0));
    }
}
