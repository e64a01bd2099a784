/* The cheap query that `run` repeats to learn about its slot, and that nothing has changed. */
#pragma once

#include "walpost/observability/metrics.h"
#include "walpost/postgres/inspection.h"

#define SLOT_STATUS_QUERY "EXECUTE walpost_poll"
/* The same without the digest, whose cost grows with the tables. `is_catalog_unchanged` is always
 * true. */
#define SLOT_ONLY_STATUS_QUERY "EXECUTE walpost_poll_slot"

struct slot_status {
    bool slot_exists;
    int active_pid;
    lsn_t confirmed_lsn;
    lsn_t restart_lsn;
    lsn_t wal_end;
    int64_t safe_wal_bytes;    /* -1 if the slot may hold any amount */
    bool is_catalog_unchanged; /* every catalog fact that the validation reads */
    int64_t time_s;
    int64_t duration_us; /* of the query, on the server */
    uint32_t timeline;   /* where the server may change it under a stream; otherwise 0 */
};

/* Prepares both queries on `conn`. */
[[nodiscard]] bool slot_status_prepare_query(PGconn *conn, const struct config *config,
                                             const struct inspection *inspection,
                                             struct error *err);

struct slot_status slot_status_parse(const PGresult *result);

/* Fills in the gauges that are about the slot: -1 where `status` has no value. */
void slot_status_fill_gauges(const struct slot_status *status, struct relay_gauges *gauges);

/* A query for the size of the tables, with partitions and indexes. Its lock_timeout is 10 ms. */
char *slot_status_build_size_query(const struct inspection *inspection);

/* queries/legacy_holder.sql for --slot. The caller frees it. */
char *slot_status_build_legacy_holder_query(const struct config *config);

/* queries/slot_report.sql for --slot: no row if it does not exist, or nullptr on failure. */
PGresult *slot_status_fetch_report(PGconn *conn, const struct config *config, struct error *err);
