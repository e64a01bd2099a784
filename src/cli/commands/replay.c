/* `walpost replay`: sends rows that are in the table. */
#include "walpost/jobs/replay.h"

#include "walpost/cli/commands.h"
#include "walpost/cli/usage_errors.h"
#include "walpost/kafka/client.h"
#include "walpost/observability/log.h"

void command_validate_replay(const struct config *config, struct diagnostics *usage_errors)
{
    if (config->postgres.tables.count == 0)
        usage_errors_add(usage_errors, nullptr,
                         "Logical messages are not stored, so they cannot be replayed.",
                         "there are no rows to send with --table none");
    kafka_validate_flags(config, usage_errors);
}

int command_execute_replay(const struct config *config)
{
    struct error err;
    AUTO(replay) struct replay *replay = replay_new(config, &err);
    if (!replay || !replay_begin(replay, nullptr, &err) || !replay_send_rows(replay, &err))
        return log_fatal_error(&err);
    return 0;
}
