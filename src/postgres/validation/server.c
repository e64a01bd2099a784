/* Validates the server's settings and the replication slot. */
#include "walpost/postgres/publication_comment.h"
#include "walpost/postgres/validation/report.h"

#include <strings.h>

void validation_check_server(const struct validation_context *context)
{
    const struct catalog_server *server = &context->catalog->server;
    /* A new version can add ways to leave a table unpublished, as 19 does with EXCEPT. */
    if (server->version >= PG_FIRST_UNSUPPORTED_VERSION)
        error_write_hint(
            validation_add_error(context, ERROR_SETUP,
                                 "Postgres %d is too new: this release of walpost cannot verify "
                                 "that a publication there carries every insert",
                                 server->version / 10000),
            "Use Postgres 14 to %d, or a later release of walpost.",
            PG_FIRST_UNSUPPORTED_VERSION / 10000 - 1);
    else if (strcmp(server->wal_level, "logical") != 0)
        error_write_hint(
            validation_add_error(context, ERROR_SETUP, "wal_level is %s, and must be logical",
                                 server->wal_level),
            "Run: ALTER SYSTEM SET wal_level = logical; then restart Postgres. On RDS, set "
            "rds.logical_replication = 1; on Cloud SQL, cloudsql.logical_decoding = on.");
    if (!context->catalog->slot.exists && server->free_slot_count <= 0)
        error_write_hint(
            validation_add_error(context, ERROR_SETUP,
                                 "no replication slot is free: max_replication_slots is %d",
                                 server->max_replication_slots),
            "Drop an unused one with pg_drop_replication_slot(), or run: ALTER SYSTEM "
            "SET max_replication_slots = %d; then restart Postgres.",
            server->max_replication_slots + 5);
    if (server->max_wal_senders < 2)
        error_write_hint(validation_add_error(context, ERROR_SETUP,
                                              "max_wal_senders is 1, and walpost needs at least 2"),
                         "Run: ALTER SYSTEM SET max_wal_senders = 10; then restart Postgres.");
    if (context->config->postgres.row_filter && server->version < PG_VERSION_ROW_FILTERS)
        error_write_hint(
            validation_add_error(context, ERROR_SETUP, "--row-filter needs Postgres 15 or later"),
            "Upgrade the server, or leave the flag out.");
}

static void report_missing_slot(const struct validation_context *context)
{
    const struct config *config = context->config;
    const struct catalog *catalog = context->catalog;
    bool pending = publication_comment_get_ownership(config, catalog) == OWNERSHIP_PENDING;
    if (catalog->server.in_recovery)
        error_write_hint(validation_add_error(context, ERROR_UNAVAILABLE,
                                              "the server is a standby, and has no slot \"%s\"",
                                              config->postgres.slot),
                         "Point --postgres at the primary, or list all the hosts in it.");
    else if (catalog->publication.exists && !pending)
        validation_add_error(context, ERROR_GAP,
                             "slot \"%s\" does not exist, although publication \"%s\" does",
                             config->postgres.slot, config->postgres.publication);
    else if (validation_has_baseline(context) && !pending)
        validation_add_error(context, ERROR_GAP, "slot \"%s\" does not exist any more",
                             config->postgres.slot);
    else
        error_write_hint(validation_add_error(context, ERROR_SETUP, "slot \"%s\" does not exist%s",
                                              config->postgres.slot,
                                              pending ? " yet: init has not finished" : ""),
                         "Run `walpost init`, or name an existing slot with --slot.");
}

static void report_missing_publication(const struct validation_context *context)
{
    struct error *err = validation_add_error(
        context, ERROR_GAP, "publication \"%s\" does not exist, although slot \"%s\" does",
        context->config->postgres.publication, context->config->postgres.slot);
    error_write_hint(err,
                     "If it has another name, give that with --publication. Creating it now does "
                     "not help, since it must be older than the slot. %s",
                     err->hint);
}

static const char *describe_invalidation(const char *reason)
{
    if (strcmp(reason, "wal_removed") == 0)
        return "its WAL was removed under max_slot_wal_keep_size";
    if (strcmp(reason, "idle_timeout") == 0)
        return "it was unused for longer than idle_replication_slot_timeout";
    if (strcmp(reason, "rows_removed") == 0)
        return "the primary removed catalog rows that it needed";
    return reason;
}

void validation_check_slot(const struct validation_context *context)
{
    static const char replace_slot_hint[] =
        "Let its own consumer finish and stop it, then run `walpost init --new-slot`; or choose "
        "another name with --slot.";
    const struct catalog *catalog = context->catalog;
    const struct catalog_slot *slot = &catalog->slot;
    const char *name = context->config->postgres.slot;
    if (!slot->exists)
        report_missing_slot(context);
    else if (!*slot->plugin)
        error_write_hint(
            validation_add_error(context, ERROR_SETUP, "slot \"%s\" is a physical slot", name),
            "Choose another name with --slot.");
    else if (strcmp(slot->database, catalog->server.database) != 0)
        error_write_hint(validation_add_error(context, ERROR_SETUP,
                                              "slot \"%s\" belongs to database \"%s\"", name,
                                              slot->database),
                         "Connect to that database, or choose another name with --slot: the names "
                         "are shared by the whole server.");
    else if (catalog->server.in_recovery &&
             (slot->synced || catalog->server.version < PG_VERSION_STANDBY_DECODING))
        error_write_hint(
            validation_add_error(context, ERROR_UNAVAILABLE,
                                 "slot \"%s\" cannot be read until this standby is promoted", name),
            "Point --postgres at the primary, or list all the hosts in it.");
    else if (strcmp(slot->plugin, "pgoutput") != 0)
        error_write_hint(validation_add_error(context, ERROR_SETUP,
                                              "slot \"%s\" uses plugin %s, not pgoutput", name,
                                              slot->plugin),
                         "%s", replace_slot_hint);
    else if (slot->two_phase)
        error_write_hint(
            validation_add_error(context, ERROR_SETUP,
                                 "slot \"%s\" has two_phase on, and would send uncommitted events",
                                 name),
            "%s", replace_slot_hint);
    else if (*slot->invalidation_reason)
        validation_add_error(context, ERROR_GAP, "slot \"%s\" was invalidated: %s", name,
                             describe_invalidation(slot->invalidation_reason));
    else if (slot->is_beyond_wal_end)
        validation_add_error(context, ERROR_GAP,
                             "slot \"%s\" is confirmed beyond the end of the WAL", name);
    else if (!slot->confirmed_lsn)
        error_write_hint(validation_add_error(context, ERROR_UNAVAILABLE,
                                              "slot \"%s\" is still being created", name),
                         "Postgres is waiting for older transactions to end.");
    else if (!catalog->publication.exists)
        report_missing_publication(context);
}

/* The list is "[FIRST|ANY] [n] (name, ...)". Its keywords are harmless as names. */
static bool standby_names_match(const char *names, const char *application_name)
{
    static const char separators[] = " \t\r\n,()";
    while (*(names += strspn(names, separators))) {
        AUTO(buffer) struct buffer name = {};
        for (bool quoted = false; *names && (quoted || !strchr(separators, *names)); names++) {
            if (*names != '"' || (quoted && names[1] == '"' && names++))
                buffer_append(&name, names, 1);
            else
                quoted = !quoted;
        }
        const char *text = buffer_get_string(&name);
        if (strcmp(text, "*") == 0 || strcasecmp(text, application_name) == 0)
            return true;
    }
    return false;
}

static void validate_failover(const struct validation_context *context)
{
    const struct catalog_server *server = &context->catalog->server;
    const struct catalog_slot *slot = &context->catalog->slot;
    if (server->in_recovery && !server->hot_standby_feedback)
        error_write_hint(
            validation_add_warning(context,
                                   "hot_standby_feedback is off, so vacuum on the primary can "
                                   "invalidate a slot on this standby"),
            "Run: ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();");
    if (server->in_recovery || !server->has_standbys ||
        server->version < PG_VERSION_FAILOVER_SLOTS || !*slot->plugin)
        return;
    if (!slot->failover)
        error_write_hint(validation_add_warning(
                             context, "slot \"%s\" is not a failover slot, and a failover loses it",
                             context->config->postgres.slot),
                         "Stop the relay, and run on a connection with replication=database: "
                         "ALTER_REPLICATION_SLOT \"%s\" (FAILOVER);",
                         context->config->postgres.slot);
    else if (!*server->synchronized_slots)
        error_write_hint(validation_add_warning(
                             context,
                             "synchronized_standby_slots is empty, so walpost can get ahead of "
                             "the standby that takes over"),
                         "Run: ALTER SYSTEM SET synchronized_standby_slots = 'the standby''s "
                         "slot'; SELECT pg_reload_conf();");
}

void validation_check_risks(const struct validation_context *context)
{
    const struct catalog_server *server = &context->catalog->server;
    if (!server->in_recovery &&
        standby_names_match(server->synchronous_standby_names, server->application_name))
        error_write_hint(
            validation_add_error(context, ERROR_UNAVAILABLE,
                                 "synchronous_standby_names is '%s', which counts walpost as a "
                                 "synchronous standby: commits would wait for Kafka",
                                 server->synchronous_standby_names),
            "Name only the real standbys: ALTER SYSTEM SET synchronous_standby_names "
            "= 'ANY 1 (name, ...)'; SELECT pg_reload_conf();");
    if (context->catalog->slot.is_unreserved)
        error_write_hint(
            validation_add_warning(context,
                                   "slot \"%s\" is past max_slot_wal_keep_size, and the next "
                                   "checkpoint may invalidate it",
                                   context->config->postgres.slot),
            "Raise the limit at once: ALTER SYSTEM SET max_slot_wal_keep_size = "
            "'100GB'; SELECT pg_reload_conf();");
    if (server->unlimited_retention)
        error_write_hint(validation_add_warning(
                             context,
                             "max_slot_wal_keep_size is unlimited, so a stopped relay can fill "
                             "the database's disk"),
                         "Set a limit that outlasts an outage, since passing it loses the slot: "
                         "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT "
                         "pg_reload_conf();");
    if (*server->idle_slot_timeout)
        error_write_hint(validation_add_warning(
                             context,
                             "idle_replication_slot_timeout is %s, so a relay that is down for "
                             "longer loses its slot",
                             server->idle_slot_timeout),
                         "Run: ALTER SYSTEM SET idle_replication_slot_timeout = 0; SELECT "
                         "pg_reload_conf();");
    validate_failover(context);
}
