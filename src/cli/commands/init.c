/* `walpost init`, which is also the first step of `run --init`. */
#include "walpost/cli/commands.h"
#include "walpost/cli/usage_errors.h"
#include "walpost/jobs/provision.h"
#include "walpost/kafka/client.h"
#include "walpost/observability/log.h"
#include "walpost/postgres/inspection.h"
#include "walpost/system/backoff.h"
#include "walpost/system/clock.h"

#include <unistd.h>

/* Fails on the first error that init cannot fix. `run` and `check` report the rest. */
static bool verify_setup(PGconn *conn, const struct config *config, struct error *err)
{
    struct inspection inspection;
    const struct inspection_request request = {.config = config, .skips_columns = true};
    bool ok = inspection_run(conn, &request, &inspection, err);
    const struct error *failure = ok ? diagnostics_find_error(&inspection.diagnostics) : nullptr;
    if (failure && failure->kind != ERROR_UNAVAILABLE) {
        *err = *failure;
        ok = false;
    }
    inspection_deinit(&inspection);
    return ok;
}

static bool try_init(const struct config *config, struct error *err)
{
    AUTO(pg_connection) PGconn *conn = pg_connect(config, nullptr, err);
    return conn && provision_run(conn, config, err) &&
           (config->command.run_init || config->command.print_sql ||
            verify_setup(conn, config, err));
}

void command_validate_init(const struct config *config, struct diagnostics *usage_errors)
{
    if (config->command.existing_rows != EXISTING_ROWS_SEND)
        return;
    if (config->command.print_sql) {
        usage_errors_add(
            usage_errors, nullptr,
            "Pass --existing-rows skip, and send the rows later with `walpost replay`.",
            "--print cannot be combined with --existing-rows send");
    } else if (config->postgres.tables.count > 0) {
        kafka_validate_flags(config, usage_errors);
        kafka_validate_credential_files(config, usage_errors);
    }
}

int command_execute_init(const struct config *config)
{
    struct error err;
    for (unsigned failure_count = 0; !try_init(config, &err); failure_count++) {
        if (!config->command.run_init || err.kind != ERROR_UNAVAILABLE)
            return log_fatal_error(&err);
        log_diagnostic(LOG_LEVEL_WARNING, &err);
        usleep((useconds_t)backoff_get_delay_us(failure_count));
    }
    return 0;
}
