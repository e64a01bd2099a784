#include "walpost/cli/commands.h"

#include <string.h>

const struct command command_table[] = {
    {.name = "init",
     .execute = command_execute_init,
     .help = "Create the publication, the slot and optionally the table, if missing",
     .validate = command_validate_init},
    {.name = "run",
     .execute = command_execute_run,
     .help = "Stream events to Kafka",
     .validate = command_validate_run,
     .is_streaming = true},
    {.name = "check",
     .execute = command_execute_check,
     .help = "Check the prerequisites of run, and list each problem with its fix",
     .validate = command_validate_run},
    {.name = "status",
     .execute = command_execute_status,
     .help = "Show the slot's active process, lag and retained WAL"},
    {.name = "tail",
     .execute = command_execute_tail,
     .help = "Print the records that run would send, without advancing the slot",
     .is_streaming = true},
    {.name = "replay",
     .execute = command_execute_replay,
     .help = "Send the table's existing rows to Kafka",
     .validate = command_validate_replay},
    {.name = "dead-letters",
     .execute = command_execute_dead_letters,
     .argument_synopsis = "list|requeue|discard [ID...]",
     .help = "List, requeue or discard dead letters",
     .validate = command_validate_dead_letters},
    {.name = "import",
     .execute = command_execute_import,
     .argument_synopsis = "FILE",
     .help = "Print the flags file for a Debezium connector configuration",
     .validate = command_validate_import},
    {.name = "drop",
     .execute = command_execute_drop,
     .help = "Drop the slot, and the publication if init created it"},
    {},
};

const struct command *command_find(const char *name)
{
    for (const struct command *command = command_table; command->name; command++)
        if (strcmp(command->name, name) == 0)
            return command;
    return nullptr;
}
