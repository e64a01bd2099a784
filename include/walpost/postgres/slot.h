/* Creates, peeks at, advances and drops the replication slot. */
#pragma once

#include "walpost/postgres/catalog.h"
#include "walpost/util/buffer.h"

/* Adds the statement that creates --slot. */
void slot_append_create_sql(const struct config *config, const struct catalog *catalog,
                            struct buffer *sql);

/* ERROR_SETUP, naming --existing-rows, if one of `tables` has rows or may have. */
[[nodiscard]] bool slot_check_tables_empty(PGconn *conn, const struct catalog_table *tables,
                                           size_t table_count, struct error *err);

/*
 * Creates --slot, however long that takes, and logs what it waits for. Without --existing-rows it
 * fails, leaving no slot, if a row was committed before the slot's start.
 */
[[nodiscard]] bool slot_create(PGconn *conn, const struct config *config,
                               const struct catalog *catalog, struct error *err);

static constexpr int SLOTS_NEEDED_FOR_TEMPORARY = 2; /* itself and its copy */

/*
 * Creates a temporary slot, which is dropped when `conn` closes or has an error. Returns the name
 * of the snapshot at its start, which lasts until the next command on `conn`. The caller frees it.
 */
char *slot_create_temporary(PGconn *conn, const struct config *config, struct error *err);

/* Replaces the temporary slot of `conn` with --slot, at the same start. */
[[nodiscard]] bool slot_persist_temporary(PGconn *conn, const struct config *config,
                                          struct error *err);

/* Makes a free slot a failover slot, where the server has those. */
[[nodiscard]] bool slot_enable_failover(PGconn *conn, const struct config *config,
                                        const struct catalog *catalog, struct error *err);

/*
 * Whether a free slot holds events. Reads all of its WAL over a second connection, and confirms
 * none. ERROR_GAP if the WAL cannot be decoded for the publication.
 */
[[nodiscard]] bool slot_peek_events(PGconn *conn, const struct config *config,
                                    const struct catalog *catalog, bool *has_events,
                                    struct error *err);

/* As slot_peek_events(), but reads no further than the first event. */
[[nodiscard]] bool slot_peek_first_event(PGconn *conn, const struct config *config,
                                         const struct catalog *catalog, bool *has_events,
                                         struct error *err);

/*
 * Advances an inactive slot's restart_lsn towards its confirmed_flush_lsn, which does not change.
 * That costs Postgres a fraction of streaming the same WAL. After a failure, the next stream
 * decodes that WAL.
 */
void slot_advance_restart_lsn(PGconn *conn, const struct config *config);

/* ERROR_UNAVAILABLE if the slot is in use. */
[[nodiscard]] bool slot_drop(PGconn *conn, const struct config *config, struct error *err);

/* Confirms `lsn` on an inactive slot. NULL if that is unsafe on this release. The caller frees it.
 */
char *slot_build_advance_query(const PGconn *conn, const struct config *config, lsn_t lsn);
