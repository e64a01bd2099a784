#include "walpost/policy/timeline.h"

#include "walpost/util/string.h"

#include <string.h>

/* Each line of a history file is a timeline, the LSN at which it was left, and a reason. */
static lsn_t find_switch_lsn(const char *timeline_history, uint32_t timeline)
{
    AUTO(string) char *copy = string_copy(timeline_history ? timeline_history : "");
    char *lines = copy;
    for (char *line; (line = strsep(&lines, "\n"));) {
        char *rest;
        const char *number = strtok_r(line, " \t", &rest);
        const char *lsn = number ? strtok_r(nullptr, " \t", &rest) : nullptr;
        if (lsn && strtoull(number, nullptr, 10) == timeline)
            return lsn_parse(lsn);
    }
    return 0;
}

bool timeline_find_valid_limit(const struct server_identity *identity,
                               const struct resume_point *resume_point, struct position *limit,
                               struct error *err)
{
    *limit = position_from_boundary(UINT64_MAX);
    if (resume_point->system_id == 0)
        return true;
    if (resume_point->system_id != identity->system_id)
        return error_set(err, ERROR_GAP,
                         "events may be missing: another cluster answers at this address (system "
                         "identifier %" PRIu64 ", was %" PRIu64 ")",
                         identity->system_id, resume_point->system_id);

    if (resume_point->timeline == identity->timeline) {
        lsn_t reached_lsn = position_max(resume_point->position,
                                         position_from_boundary(resume_point->last_event_lsn))
                                .lsn;
        if (reached_lsn > identity->wal_end)
            return error_set(err, ERROR_GAP,
                             "events may be missing: the server's history was rewound: its WAL "
                             "ends at " LSN_FORMAT ", but walpost had reached " LSN_FORMAT,
                             LSN_ARGS(identity->wal_end), LSN_ARGS(reached_lsn));
        return true;
    }

    lsn_t switch_lsn = find_switch_lsn(identity->timeline_history, resume_point->timeline);
    if (switch_lsn == 0)
        return error_set(err, ERROR_GAP,
                         "events may be missing: the server's history was rewound: its timeline "
                         "%" PRIu32 " does not descend from timeline %" PRIu32,
                         identity->timeline, resume_point->timeline);
    if (resume_point->last_event_lsn >= switch_lsn)
        return error_set(
            err, ERROR_GAP,
            "Kafka has events that the database has lost: its history was rewound to "
            "" LSN_FORMAT " (timeline %" PRIu32 "), but events up to " LSN_FORMAT " were sent",
            LSN_ARGS(switch_lsn), identity->timeline, LSN_ARGS(resume_point->last_event_lsn));
    *limit = position_from_boundary(switch_lsn);
    return true;
}

bool timeline_find_resume_position(const struct server_identity *identity,
                                   const struct resume_point *checkpoint,
                                   const struct slot_state *slot, struct position *resume_position,
                                   struct error *err)
{
    struct position limit;
    bool is_continuous = timeline_find_valid_limit(identity, checkpoint, &limit, err);
    *resume_position = position_min(checkpoint->position, limit);
    if (is_continuous && slot->has_diverged)
        is_continuous =
            error_set(err, ERROR_GAP,
                      "events may be missing: the server's history was rewound: before " LSN_FORMAT
                      ", slot \"%s\" has other events than Kafka's checkpoint covers",
                      LSN_ARGS(resume_position->lsn), slot->name);
    if (is_continuous && slot->confirmed_lsn > resume_position->lsn)
        is_continuous =
            error_set(err, ERROR_GAP,
                      "events may be missing: slot \"%s\" is at " LSN_FORMAT ", but Kafka's "
                      "checkpoint is at " LSN_FORMAT ": the slot was recreated, advanced, or "
                      "read by another consumer",
                      slot->name, LSN_ARGS(slot->confirmed_lsn), LSN_ARGS(resume_position->lsn));
    return is_continuous ||
           error_set_hint(err, "Resend what may be missing with `walpost replay --where`, "
                               "unless init has sent it. Then accept the slot's position with "
                               "`walpost run --retire-checkpoint`, and start again.");
}
