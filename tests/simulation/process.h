/* What the models of one relay process share. It lasts for the run. */
#pragma once

#include "checker.h"
#include "event_loop.h"

struct process {
    struct config config; /* must be first: see process_get_by_config() */
    struct loop loop;
    struct process_history identity;
    unsigned id;
    int64_t partition_end_us; /* until then, the process reaches neither server */
    bool is_killed;
    bool has_setup_error; /* the producer model injected one */
};

/* The delivery passes its config to each `create` operation. */
static inline struct process *process_get_by_config(const struct config *config)
{
    return (struct process *)(uintptr_t)config; // NOLINT(performance-no-int-to-ptr)
}
