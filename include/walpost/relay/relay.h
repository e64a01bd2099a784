/* `walpost run`: connects the source to the delivery on one event loop, and decides when to exit.
 */
#pragma once

#include "walpost/model/config.h"

/* Logs any failure and returns the exit code. Calls _exit() if a worker thread stays blocked. */
int relay_run(const struct config *config);
