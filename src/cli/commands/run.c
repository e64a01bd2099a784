/* `walpost run`: the relay, preceded by init if --init is set. */
#include "walpost/cli/commands.h"
#include "walpost/jobs/checkpoint_retirement.h"
#include "walpost/jobs/startup_probe.h"
#include "walpost/kafka/client.h"
#include "walpost/observability/http_server.h"
#include "walpost/observability/log.h"
#include "walpost/relay/relay.h"
#include "walpost/system/backoff.h"

#include <unistd.h>

/* A task result that is no exit code: the relay must still run. */
static constexpr int CONTINUE_WITH_RELAY = -1;

/* The port is not bound here, since `check` may run while a relay is listening on it. */
void command_validate_run(const struct config *config, struct diagnostics *usage_errors)
{
    struct error err;
    if (config->observability.listen_address) {
        AUTO(addresses)
        struct addrinfo *addresses =
            http_server_resolve_address(config->observability.listen_address, &err);
        if (!addresses)
            diagnostics_add(usage_errors, &err);
    }
    kafka_validate_flags(config, usage_errors);
    if (config->command.run_init)
        kafka_validate_credential_files(config, usage_errors);
}

static bool try_retirement(const struct config *config, bool *has_transactional_checkpoint,
                           struct error *err)
{
    AUTO(pg_connection) PGconn *conn = pg_connect(config, nullptr, err);
    return conn && checkpoint_retirement_run(conn, config, has_transactional_checkpoint, err);
}

/* Only an exactly-once checkpoint needs the relay, which needs the ACLs for transactions. */
static int retire_default_checkpoints(const struct config *config)
{
    struct error err;
    bool has_transactional_checkpoint;
    for (unsigned failure_count = 0; !try_retirement(config, &has_transactional_checkpoint, &err);
         failure_count++) {
        if (err.kind != ERROR_UNAVAILABLE)
            return log_fatal_error(&err);
        log_diagnostic(LOG_LEVEL_WARNING, &err);
        usleep((useconds_t)backoff_get_delay_us(failure_count));
    }
    if (has_transactional_checkpoint)
        return CONTINUE_WITH_RELAY;
    log_info("slot \"%s\" has no checkpoint now: the next run resumes from its confirmed_flush_lsn",
             config->postgres.slot);
    return 0;
}

int command_execute_run(const struct config *config)
{
    log_enable_timestamps();
    int exit_code = config->command.run_init ? startup_probe_run_task(config, command_execute_init,
                                                                      "init has not finished")
                                             : 0;
    if (exit_code != 0)
        return exit_code;
    exit_code = config->command.retire_checkpoint
                    ? startup_probe_run_task(config, retire_default_checkpoints,
                                             "the checkpoint is being retired")
                    : CONTINUE_WITH_RELAY;
    return exit_code == CONTINUE_WITH_RELAY ? relay_run(config) : exit_code;
}
