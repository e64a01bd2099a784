/* The temporary slot has a connection of its own, since a scan that rewinds cancels its query. */
#include "walpost/jobs/backfill.h"

#include "walpost/jobs/replay.h"
#include "walpost/postgres/slot.h"

/* Checked first, since the second slot is needed only after the last row is sent. */
static bool check_free_slots(const struct catalog *catalog, struct error *err)
{
    if (catalog->server.free_slot_count >= SLOTS_NEEDED_FOR_TEMPORARY)
        return true;
    error_write(err, ERROR_SETUP,
                "--existing-rows send needs two free replication slots, and max_replication_slots "
                "leaves %d",
                catalog->server.free_slot_count);
    return error_set_hint(err, "Drop a slot that is not used, or raise max_replication_slots.");
}

static bool persist_temporary_slot(PGconn *conn, const struct config *config, struct error *err)
{
    if (slot_persist_temporary(conn, config, err))
        return true;
    error_write_hint(err, "Run init again. If the WAL was removed meanwhile, raise "
                          "max_slot_wal_keep_size first.");
    return error_add_prefix(err, "sent the existing rows, but could not create slot \"%s\"",
                            config->postgres.slot);
}

bool backfill_run(const struct config *config, const struct catalog *catalog, struct error *err)
{
    AUTO(replay) struct replay *replay = replay_new(config, err);
    if (!replay || !check_free_slots(catalog, err))
        return false;
    AUTO(pg_connection) PGconn *conn = pg_connect(config, replay_get_connection(replay), err);
    AUTO(string) char *snapshot = conn ? slot_create_temporary(conn, config, err) : nullptr;
    if (!snapshot || !replay_begin(replay, snapshot, err))
        return false;
    /* The next command ends the export, which would otherwise look like a forgotten transaction. */
    return pg_run_command(conn, err, "SELECT") && replay_send_rows(replay, err) &&
           persist_temporary_slot(conn, config, err) &&
           slot_enable_failover(conn, config, catalog, err);
}
