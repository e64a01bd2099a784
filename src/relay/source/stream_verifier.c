#include "walpost/relay/source/stream_verifier.h"

#include "walpost/policy/checkpoint_verifier.h"

#include <sys/param.h>

struct stream_verifier {
    struct checkpointer_options options;
    struct checkpointer *checkpointer;
    struct checkpoint_verifier *history;
    struct resume_point accepted; /* what the next sink has accepted, over all streams */

    /* These describe the current stream. */
    struct change_sink next;
    int64_t server_start_us;
    lsn_t first_lsn; /* earlier commits are read only for the comparison */
    bool is_comparing;
};

static void finish_comparison_if_done(struct stream_verifier *verifier)
{
    verifier->is_comparing = checkpoint_verifier_get_state(verifier->history) != VERIFIER_IDLE;
    if (!verifier->is_comparing)
        verifier->options.reconnect_state->verified_server_start_us = verifier->server_start_us;
}

static bool compare_with_history(struct stream_verifier *verifier, struct position position)
{
    if (checkpoint_verifier_get_state(verifier->history) == VERIFIER_MISMATCH)
        return false;
    if (checkpoint_verifier_verify_position(verifier->history, position)) {
        finish_comparison_if_done(verifier);
        return true;
    }
    error_write(&verifier->options.reconnect_state->rewind_error, ERROR_GAP,
                "events may be missing: the server's history was rewound: up to " LSN_FORMAT
                ", slot \"%s\" has other events than walpost has sent",
                LSN_ARGS(position.lsn), verifier->options.config->postgres.slot);
    verifier->options.request_reconnect(verifier->options.context, nullptr);
    return false;
}

static bool verify_position(struct stream_verifier *verifier, struct position position)
{
    return (!verifier->is_comparing || compare_with_history(verifier, position)) &&
           checkpointer_verify_position(verifier->checkpointer, position);
}

static bool on_row(void *context, const struct row *row, bool is_stored)
{
    struct stream_verifier *verifier = context;
    if (!verify_position(verifier, row->position))
        return false;
    if (row->position.lsn < verifier->first_lsn)
        return true;
    if (!verifier->next.on_row(verifier->next.context, row, is_stored))
        return false;
    verifier->accepted.last_event_lsn = MAX(verifier->accepted.last_event_lsn, row->position.lsn);
    return true;
}

static bool on_commit_boundary(void *context, lsn_t lsn)
{
    struct stream_verifier *verifier = context;
    const struct position position = position_from_boundary(lsn);
    if (!verify_position(verifier, position) ||
        !verifier->next.on_commit_boundary(verifier->next.context, lsn))
        return false;
    verifier->accepted.position = position_max(verifier->accepted.position, position);
    return true;
}

static void on_idle(void *context, bool has_backlog)
{
    const struct stream_verifier *verifier = context;
    verifier->next.on_idle(verifier->next.context, has_backlog);
}

static void on_ignored_message(void *context)
{
    const struct stream_verifier *verifier = context;
    verifier->next.on_ignored_message(verifier->next.context);
}

static void start_comparison(struct stream_verifier *verifier, const struct session *session)
{
    const struct slot_description slot = {.name = verifier->options.config->postgres.slot,
                                          .identity = &session->identity,
                                          .stream_start =
                                              position_from_boundary(session->stream_start_lsn)};
    /* The session has compared all that was sent with the timeline history. */
    struct position ignored_position;
    struct error ignored_error;
    checkpoint_verifier_start(verifier->history, &verifier->accepted, &slot, &ignored_position,
                              &ignored_error);
}

struct change_sink stream_verifier_attach_session(struct stream_verifier *verifier,
                                                  const struct session *session,
                                                  struct change_sink next)
{
    const struct watermarks *watermarks = delivery_get_watermarks(verifier->options.delivery);
    verifier->next = next;
    verifier->server_start_us = session->server_start_us;
    verifier->first_lsn = watermarks->confirmable.lsn;
    struct resume_point *accepted = &verifier->accepted;
    accepted->position = position_min(accepted->position, session->valid_limit);
    /* Another process has read a part of the WAL, or a failover has removed an unsent event. */
    if (verifier->first_lsn > MAX(accepted->position.lsn, accepted->last_event_lsn) ||
        accepted->last_event_lsn >= session->valid_limit.lsn)
        *accepted = (struct resume_point){.position = position_from_boundary(verifier->first_lsn),
                                          .observed_from_lsn = verifier->first_lsn};
    checkpoint_verifier_cancel(verifier->history);
    if (session->server_start_us != verifier->options.reconnect_state->verified_server_start_us)
        start_comparison(verifier, session);
    finish_comparison_if_done(verifier);
    return (struct change_sink){.on_row = on_row,
                                .on_commit_boundary = on_commit_boundary,
                                .on_idle = on_idle,
                                .on_ignored_message = on_ignored_message,
                                .context = verifier};
}

bool stream_verifier_is_done(const struct stream_verifier *verifier)
{
    return !verifier->is_comparing;
}

struct stream_verifier *stream_verifier_new(const struct checkpointer_options *options,
                                            struct checkpointer *checkpointer)
{
    struct stream_verifier *verifier = memory_new(1, sizeof(*verifier));
    verifier->options = *options;
    verifier->checkpointer = checkpointer;
    verifier->history = checkpoint_verifier_new();
    return verifier;
}

void stream_verifier_free(struct stream_verifier *verifier)
{
    checkpoint_verifier_free(verifier->history);
    free(verifier);
}
