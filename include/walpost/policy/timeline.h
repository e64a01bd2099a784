/* Validates a stored position against the connected server's identity and timeline history. */
#pragma once

#include "walpost/model/position.h"
#include "walpost/util/error.h"

struct server_identity {
    uint64_t system_id;
    uint32_t timeline;
    lsn_t wal_end;
    /* the timeline's history file; nullptr on timeline 1, or if it could not be read */
    char *timeline_history;
};

/*
 * Sets `*limit` to the last position that this server's history shares with `resume_point`: the LSN
 * at which it left that timeline, or UINT64_MAX. Fails with ERROR_GAP if the server is another
 * cluster, or lacks WAL from which an event was sent.
 */
[[nodiscard]] bool timeline_find_valid_limit(const struct server_identity *identity,
                                             const struct resume_point *resume_point,
                                             struct position *limit, struct error *err);

/* Whether exactly-once mode must resume from `checkpoint`, which may be all zeros. */
static inline bool resume_point_applies_exactly_once(const struct resume_point *checkpoint,
                                                     uint64_t generation)
{
    return checkpoint->system_id != 0 &&
           (!checkpoint->is_non_transactional || checkpoint->generation == generation);
}

struct slot_state {
    const char *name;
    lsn_t confirmed_lsn;
    bool has_diverged; /* its stream was seen to differ from what the checkpoint covers */
};

/* Where to resume from Kafka's checkpoint. ERROR_GAP if the history or the slot shows a gap. */
[[nodiscard]] bool timeline_find_resume_position(const struct server_identity *identity,
                                                 const struct resume_point *checkpoint,
                                                 const struct slot_state *slot,
                                                 struct position *resume_position,
                                                 struct error *err);
