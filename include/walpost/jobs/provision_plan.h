/* Decides what `init` must change. It only reads, so its errors precede the first change. */
#pragma once

#include "walpost/postgres/baseline.h"
#include "walpost/postgres/publication_comment.h"

struct provision_plan {
    struct catalog catalog;
    struct baseline baseline;
    enum publication_ownership ownership;
    bool accepts_gap; /* --accept-gap or --new-slot */
    bool creates_tables;
    bool drop_slot;
    bool create_slot;
    bool retires_checkpoint; /* the comment is not writable, so it cannot get a new generation */

    /* One transaction runs both. */
    struct buffer sql;
    struct buffer comment_sql;

    /* Tables that may have rows which a slot that is kept will not send. */
    struct string_list unsent_tables;
};

/* `plan` must be zeroed. Release it either way. */
[[nodiscard]] bool provision_plan_build(PGconn *conn, const struct config *config,
                                        struct provision_plan *plan, struct error *err);
void provision_plan_deinit(struct provision_plan *plan);
static inline void auto_provision_plan(struct provision_plan *plan)
{
    provision_plan_deinit(plan);
}
