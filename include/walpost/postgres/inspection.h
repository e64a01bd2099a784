/*
 * The one validation of the server, tables, publication and slot, for start-up and `check` alike.
 * The monitor polls a digest of the same catalog queries, and any change makes it run again.
 */
#pragma once

#include "walpost/postgres/columns.h"
#include "walpost/postgres/validation.h"
#include "walpost/record/router.h"

struct slot_info {
    bool exists;
    int active_pid; /* 0 if the slot is free */
    lsn_t confirmed_lsn;
};

struct inspection_request {
    const struct config *config;

    /* The rest is optional. */
    bool skips_columns; /* for `init`, which need not be given the flags that name them */
    const struct baseline_cache *cache;

    /* Puts a missing table in `deferred_diagnostics`, since its events can still be sent. */
    bool defers_missing_tables;

    /*
     * Defers a missing column too. Skips the trial of --after-publish: a running cleanup reports
     * its own failures, and holds the slot until they are fixed.
     */
    bool is_reconnect;
};

struct inspection {
    struct outbox_table *tables; /* those of --table that exist */
    size_t table_count;
    const struct outbox_table **tables_by_oid, **tables_by_name;
    bool has_partitioned_table; /* one of them is */

    /* Former outbox tables, with no columns. The OID is 0 where only the name is known. */
    struct outbox_table *retired_tables;
    size_t retired_table_count;

    struct slot_info slot;
    bool in_recovery;
    bool has_synchronous_standbys;  /* commits on this server wait for a standby */
    int wal_sender_timeout_ms;      /* 0 if it is disabled */
    struct diagnostics diagnostics; /* the most fundamental first */
    struct diagnostics deferred_diagnostics;

    char *digest_query;
    char *digest;

    struct baseline_cache baseline_cache; /* for the next validation */
    bool baseline_is_stored;  /* the comment holds all of that baseline, or there is none */
    char *store_baseline_sql; /* makes it so; nullptr if it is, or this role cannot */
    bool only_baseline_shows_gap;

    uint64_t generation;
    bool is_generation_writable; /* the comment has a baseline, and this role can edit it */
};

/*
 * False only if the server could not be queried; what is wrong with it goes into `diagnostics`. A
 * slot that is in use is not a diagnostic. It changes nothing. Release `inspection` either way.
 */
[[nodiscard]] bool inspection_run(PGconn *conn, const struct inspection_request *request,
                                  struct inspection *inspection, struct error *err);
void inspection_deinit(struct inspection *inspection);

/* Each returns NULL if that is not one of the tables. */
const struct outbox_table *inspection_find_table_by_oid(const struct inspection *inspection,
                                                        uint32_t oid);
const struct outbox_table *inspection_find_table_by_name(const struct inspection *inspection,
                                                         struct relation *relation);

const struct outbox_table *inspection_find_retired_table(const struct inspection *inspection,
                                                         uint32_t oid,
                                                         const struct relation *relation);

/* ERROR_SETUP unless `relation`, the columns of `table` at some time, has all that records need. */
[[nodiscard]] bool outbox_table_validate_columns(const struct outbox_table *table,
                                                 const struct router *router,
                                                 struct relation *relation, struct error *err);

/* Adds an ERROR_SETUP to `diagnostics` for each table that lacks a column that records need. */
void inspection_validate_columns(const struct inspection *inspection, const struct config *config,
                                 struct diagnostics *diagnostics);
