#include "walpost/postgres/slot_status.h"

#include "walpost/postgres/sql_template.h"

static const char POLL_SQL[] = {
#embed "queries/poll.sql"
    , 0};

static const char TABLE_SIZE_SQL[] = {
#embed "queries/table_size.sql"
    , 0};

static const char LEGACY_HOLDER_SQL[] = {
#embed "queries/legacy_holder.sql"
    , 0};

static const char SLOT_REPORT_SQL[] = {
#embed "queries/slot_report.sql"
    , 0};

bool slot_status_prepare_query(PGconn *conn, const struct config *config,
                               const struct inspection *inspection, struct error *err)
{
    AUTO(string) char *digest = pg_quote_literal(inspection->digest);
    AUTO(string) char *slot = pg_quote_literal(config->postgres.slot);
    AUTO(string)
    char *query = sql_template_expand(POLL_SQL, {"digest", inspection->digest_query},
                                      {"validated_digest", digest}, {"slot", slot});
    AUTO(string)
    char *slot_query = sql_template_expand(POLL_SQL, {"digest", digest},
                                           {"validated_digest", digest}, {"slot", slot});
    return pg_run_command(conn, err, "PREPARE walpost_poll AS %s; PREPARE walpost_poll_slot AS %s",
                          query, slot_query);
}

struct slot_status slot_status_parse(const PGresult *result)
{
    int64_t safe_bytes = pg_get_integer(result, 0, "safe_wal_size");
    return (struct slot_status){
        .slot_exists = pg_get_bool(result, 0, "slot_exists"),
        .active_pid = (int)pg_get_integer(result, 0, "active_pid"),
        .confirmed_lsn = lsn_parse(pg_get_string(result, 0, "confirmed_flush_lsn")),
        .restart_lsn = lsn_parse(pg_get_string(result, 0, "restart_lsn")),
        .wal_end = lsn_parse(pg_get_string(result, 0, "wal_end")),
        .safe_wal_bytes =
            pg_get_bool(result, 0, "is_unlimited") ? -1 : (safe_bytes > 0 ? safe_bytes : 0),
        .is_catalog_unchanged = pg_get_bool(result, 0, "is_catalog_unchanged"),
        .time_s = pg_get_integer(result, 0, "time_s"),
        .duration_us = pg_get_integer(result, 0, "duration_us"),
    };
}

void slot_status_fill_gauges(const struct slot_status *status, struct relay_gauges *gauges)
{
    bool known =
        status->slot_exists && status->restart_lsn != 0 && status->wal_end >= status->confirmed_lsn;
    gauges->lag_bytes = known ? (int64_t)(status->wal_end - status->confirmed_lsn) : -1;
    gauges->retained_bytes = known ? (int64_t)(status->wal_end - status->restart_lsn) : -1;
    gauges->safe_wal_bytes = known ? status->safe_wal_bytes : -1;
}

char *slot_status_build_size_query(const struct inspection *inspection)
{
    uint32_t *oids = memory_new(inspection->table_count, sizeof *oids);
    for (size_t i = 0; i < inspection->table_count; i++)
        oids[i] = inspection->tables[i].oid;
    AUTO(string) char *tables = sql_format_oid_array(oids, inspection->table_count);
    free(oids);
    return sql_template_expand(TABLE_SIZE_SQL, {"table_oids", tables});
}

char *slot_status_build_legacy_holder_query(const struct config *config)
{
    AUTO(string) char *slot = pg_quote_literal(config->postgres.slot);
    return sql_template_expand(LEGACY_HOLDER_SQL, {"slot", slot});
}

PGresult *slot_status_fetch_report(PGconn *conn, const struct config *config, struct error *err)
{
    AUTO(string) char *slot = pg_quote_literal(config->postgres.slot);
    return sql_template_run(conn, err, SLOT_REPORT_SQL, {"slot", slot});
}
