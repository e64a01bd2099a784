/* `walpost dead-letters`: opens the topic, and runs a subcommand on the selected dead letters. */
#include "walpost/cli/commands/dead_letters.h"

#include "walpost/cli/commands.h"
#include "walpost/cli/usage_errors.h"
#include "walpost/kafka/client.h"
#include "walpost/observability/log.h"

#include <stdio.h>

static int discard_selection(const struct config *, struct dead_letter_store *store,
                             const struct dead_letter_selection *selection)
{
    for (size_t i = 0; i < selection->count; i++)
        dead_letter_store_delete(store, selection->entries[i]);
    struct error err;
    if (!dead_letter_store_flush(store, &err))
        return log_fatal_error(&err);
    printf("discarded %zu\n", selection->count);
    return 0;
}

static const struct subcommand {
    const char *name;
    int (*run)(const struct config *, struct dead_letter_store *,
               const struct dead_letter_selection *);
} subcommands[] = {
    {"list", dead_letters_list},
    {"requeue", dead_letters_requeue},
    {"discard", discard_selection},
};

static const struct subcommand *find_subcommand(const struct config *config)
{
    for (size_t i = 0; i < ARRAY_LENGTH(subcommands) && config->command.arguments.count > 0; i++)
        if (strcmp(subcommands[i].name, config->command.arguments.items[0]) == 0)
            return &subcommands[i];
    return nullptr;
}

void command_validate_dead_letters(const struct config *config, struct diagnostics *usage_errors)
{
    const struct subcommand *subcommand = find_subcommand(config);
    if (!subcommand)
        usage_errors_add(usage_errors, nullptr, nullptr,
                         "dead-letters needs a subcommand: list, requeue or discard");
    else if (subcommand->run == discard_selection && config->command.arguments.count == 1)
        usage_errors_add(usage_errors, nullptr, "A dead letter may be the only copy of its event.",
                         "dead-letters discard needs the ids of the dead letters to discard");
    if (!config->delivery.dead_letter_topic)
        usage_errors_add(usage_errors, nullptr, nullptr, "dead-letters needs --dead-letter-topic");
    kafka_validate_flags(config, usage_errors);
}

int command_execute_dead_letters(const struct config *config)
{
    struct error err;
    const struct subcommand *subcommand = find_subcommand(config);
    AUTO(dead_letter_store) struct dead_letter_store *store = dead_letter_store_open(config, &err);
    if (!store)
        return log_fatal_error(&err);

    struct dead_letter_selection selection;
    bool include_other_relays = subcommand->run == dead_letters_list;
    bool is_selected = dead_letters_select(config, store, include_other_relays, &selection, &err);
    int exit_code =
        is_selected ? subcommand->run(config, store, &selection) : log_fatal_error(&err);
    free(selection.entries);
    return exit_code;
}
