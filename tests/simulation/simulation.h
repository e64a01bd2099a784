/* One run: a scenario, relays with a supervisor that restarts them, and a schedule of faults. */
#pragma once

#include <stdint.h>

/* Exits the process if a guarantee is violated. Returns a digest of the run. */
uint64_t simulation_run_seed(uint64_t seed, bool is_tracing);
