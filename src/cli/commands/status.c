/* `walpost status`: the slot as Postgres sees it. */
#include "walpost/cli/commands.h"
#include "walpost/observability/log.h"
#include "walpost/postgres/slot_status.h"
#include "walpost/postgres/validation.h"

#include <stdio.h>

static const char *get_string_or_default(const PGresult *status, const char *column,
                                         const char *default_value)
{
    const char *text = pg_get_string(status, 0, column);
    return *text ? text : default_value;
}

static void print_text(const PGresult *status, const struct catalog *catalog)
{
    printf("slot          %s\n", pg_get_string(status, 0, "slot"));
    printf("database      %s\n", get_string_or_default(status, "database", "none"));
    if (pg_get_bool(status, 0, "active"))
        printf("holder        process %s (%s)\n", pg_get_string(status, 0, "holder_pid"),
               get_string_or_default(status, "holder_name", "unnamed"));
    else
        puts("holder        none");
    printf("confirmed     %s\n", get_string_or_default(status, "confirmed_lsn", "nothing"));
    printf("lag           %s\n", get_string_or_default(status, "lag", "unknown"));
    printf("retained WAL  %s\n", get_string_or_default(status, "retained", "none"));
    printf("room left     %s\n", *catalog->slot.invalidation_reason
                                     ? "none: the slot is invalidated"
                                     : get_string_or_default(status, "safe", "no limit"));
}

int command_execute_status(const struct config *config)
{
    struct error err;
    AUTO(pg_connection) PGconn *conn = pg_connect(config, nullptr, &err);
    AUTO(catalog) struct catalog catalog = {};
    if (!conn || !catalog_read(conn, config, &catalog, &err))
        return log_fatal_error(&err);
    AUTO(pg_result) PGresult *status = slot_status_fetch_report(conn, config, &err);
    if (!status)
        return log_fatal_error(&err);
    if (PQntuples(status) > 0 && config->command.json)
        puts(pg_get_string(status, 0, "json"));
    else if (PQntuples(status) > 0)
        print_text(status, &catalog);

    /* Only `check` validates the publication, because that requires flags that status does not. */
    catalog.publication.exists = catalog.publication.exists || catalog.slot.exists;
    AUTO(diagnostics) struct diagnostics diagnostics = {};
    validation_check_slot(&(struct validation_context){
        .config = config, .catalog = &catalog, .diagnostics = &diagnostics});
    const struct error *failure = diagnostics_find_error(&diagnostics);
    return failure ? log_fatal_error(failure) : 0;
}
