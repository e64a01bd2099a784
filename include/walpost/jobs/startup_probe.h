/* Serves the HTTP probes while `walpost run --init` provisions, which may take hours. */
#pragma once

#include "walpost/model/config.h"

/* Returns the exit code of `task`. While it runs, /readyz reports `not_ready_reason`. */
int startup_probe_run_task(const struct config *config, int (*task)(const struct config *config),
                           const char *not_ready_reason);
