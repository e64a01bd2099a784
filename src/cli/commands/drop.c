/* `walpost drop`: drops the slot, and then the publication if init created it for this slot. */
#include "walpost/cli/commands.h"
#include "walpost/observability/log.h"
#include "walpost/postgres/publication_comment.h"
#include "walpost/postgres/slot.h"

static bool check_all_delivered(PGconn *conn, const struct config *config,
                                const struct catalog *catalog, struct error *err)
{
    const struct catalog_slot *slot = &catalog->slot;
    if (strcmp(slot->plugin, "pgoutput") != 0 || *slot->invalidation_reason ||
        !catalog->publication.exists) {
        error_write(err, ERROR_SETUP,
                    "cannot tell whether slot \"%s\" holds undelivered events: %s",
                    config->postgres.slot,
                    *slot->invalidation_reason    ? "it was invalidated"
                    : catalog->publication.exists ? "it uses another plugin"
                                                  : "its publication does not exist");
        return error_set_hint(err, "Pass --force to drop it anyway.");
    }
    bool has_events = false;
    if (!slot_peek_first_event(conn, config, catalog, &has_events, err))
        return error_set_hint(err,
                              "Pass --force to drop it without checking for undelivered events.");
    if (!has_events)
        return true;
    error_write(err, ERROR_SETUP, "slot \"%s\" holds undelivered events", config->postgres.slot);
    return error_set_hint(
        err, "Deliver them with `walpost run --until-caught-up`, or pass --force to discard them.");
}

static bool drop_slot(PGconn *conn, const struct config *config, const struct catalog *catalog,
                      struct error *err)
{
    const struct catalog_slot *slot = &catalog->slot;
    if (!slot->exists) {
        log_info("slot \"%s\" does not exist", config->postgres.slot);
        return true;
    }
    if (strcmp(slot->database, catalog->server.database) != 0) {
        error_write(err, ERROR_SETUP, "slot \"%s\" is not a logical slot of database \"%s\"",
                    config->postgres.slot, catalog->server.database);
        return error_set_hint(err, "Check --slot, and the database in --postgres.");
    }
    if (slot->active_pid) {
        error_write(err, ERROR_UNAVAILABLE, "slot \"%s\" is in use by process %d",
                    config->postgres.slot, slot->active_pid);
        return error_set_hint(err, "Stop the relay that uses it first.");
    }
    if (!(config->command.force || check_all_delivered(conn, config, catalog, err)) ||
        !slot_drop(conn, config, err))
        return false;
    log_info("dropped slot \"%s\"", config->postgres.slot);
    return true;
}

/* A leftover baseline is harmless: `init` replaces it when it creates the next slot. */
static bool remove_baseline(PGconn *conn, const struct config *config,
                            const struct catalog *catalog, struct error *err)
{
    AUTO(string) char *stored = publication_comment_get_baseline(config, catalog);
    if (!stored || !catalog->publication.is_writable)
        return true;
    AUTO(buffer) struct buffer sql = {};
    publication_comment_append_edit_sql(config, catalog,
                                        &(struct comment_edit){.baseline_sql = "NULL"}, &sql);
    return pg_run_command(conn, err, SEARCH_PATH_USE_FOR_DDL "%s", buffer_get_string(&sql));
}

static bool drop_publication(PGconn *conn, const struct config *config,
                             const struct catalog *catalog, struct error *err)
{
    enum publication_ownership ownership = publication_comment_get_ownership(config, catalog);
    if (ownership != OWNERSHIP_THIS_SLOT && ownership != OWNERSHIP_PENDING) {
        if (catalog->publication.exists)
            log_info("kept publication \"%s\", which init did not create exclusively for this slot",
                     config->postgres.publication);
        return remove_baseline(conn, config, catalog, err);
    }
    AUTO(string) char *name = pg_quote_identifier(config->postgres.publication);
    AUTO(pg_result)
    PGresult *dropped =
        pg_run_query(conn, err, SEARCH_PATH_USE_FOR_DDL "DROP PUBLICATION %s", name);
    if (!dropped)
        return error_set_hint(err, "Have its owner run: DROP PUBLICATION %s;", name);
    log_info("dropped publication \"%s\"", config->postgres.publication);
    return true;
}

int command_execute_drop(const struct config *config)
{
    struct error err;
    AUTO(pg_connection) PGconn *conn = pg_connect(config, nullptr, &err);
    AUTO(catalog) struct catalog catalog = {};
    if (!conn || !catalog_read(conn, config, &catalog, &err) ||
        !drop_slot(conn, config, &catalog, &err) || !drop_publication(conn, config, &catalog, &err))
        return log_fatal_error(&err);
    return 0;
}
