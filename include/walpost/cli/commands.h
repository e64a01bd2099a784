/* The commands. Each logs its own failure and returns the exit code. */
#pragma once

#include "walpost/model/config.h"

struct command {
    const char *name;
    int (*execute)(const struct config *config);
    const char *argument_synopsis; /* NULL if it takes none */
    const char *help;
    /* Adds the usage errors specific to this command, without connecting. May be NULL. */
    void (*validate)(const struct config *config, struct diagnostics *usage_errors);
    bool is_streaming; /* it runs until a signal, unless config_is_one_shot() */
};

/* Terminated by a row whose `name` is NULL. */
extern const struct command command_table[];

/* NULL if there is none. */
const struct command *command_find(const char *name);

int command_execute_init(const struct config *config);
int command_execute_run(const struct config *config);
int command_execute_check(const struct config *config);
int command_execute_status(const struct config *config);
int command_execute_tail(const struct config *config);
int command_execute_replay(const struct config *config);
int command_execute_dead_letters(const struct config *config);
int command_execute_import(const struct config *config);
int command_execute_drop(const struct config *config);

void command_validate_init(const struct config *config, struct diagnostics *usage_errors);
void command_validate_run(const struct config *config, struct diagnostics *usage_errors);
void command_validate_replay(const struct config *config, struct diagnostics *usage_errors);
void command_validate_dead_letters(const struct config *config, struct diagnostics *usage_errors);
void command_validate_import(const struct config *config, struct diagnostics *usage_errors);
