#include "walpost/policy/checkpoint_verifier.h"

#include <assert.h>

struct checkpoint_verifier {
    enum verifier_state state;
    struct resume_point previous_checkpoint; /* as read for the previous attachment */
    struct position end_position;
    lsn_t last_event_lsn;        /* no event follows it, up to `end_position` */
    bool is_last_event_expected; /* the stream has yet to contain it */
};

static bool is_verifying(const struct checkpoint_verifier *verifier)
{
    return verifier->state == VERIFIER_HOLDING_SLOT || verifier->state == VERIFIER_SLOT_RELEASED;
}

static void set_state(struct checkpoint_verifier *verifier, enum verifier_state state)
{
    static constexpr bool is_allowed[][VERIFIER_MISMATCH + 1] = {
        [VERIFIER_IDLE] = {[VERIFIER_HOLDING_SLOT] = true},
        [VERIFIER_HOLDING_SLOT] = {[VERIFIER_IDLE] = true,
                                   [VERIFIER_SLOT_RELEASED] = true,
                                   [VERIFIER_MISMATCH] = true},
        [VERIFIER_SLOT_RELEASED] = {[VERIFIER_IDLE] = true, [VERIFIER_MISMATCH] = true},
        [VERIFIER_MISMATCH] = {[VERIFIER_IDLE] = true},
    };
    assert(is_allowed[verifier->state][state]);
    verifier->state = state;
}

struct checkpoint_verifier *checkpoint_verifier_new(void)
{
    return memory_new(1, sizeof(struct checkpoint_verifier));
}

void checkpoint_verifier_free(struct checkpoint_verifier *verifier)
{
    free(verifier);
}

enum verifier_state checkpoint_verifier_get_state(const struct checkpoint_verifier *verifier)
{
    return verifier->state;
}

enum checkpoint_validity checkpoint_verifier_start(struct checkpoint_verifier *verifier,
                                                   const struct resume_point *checkpoint,
                                                   const struct slot_description *slot,
                                                   struct position *resume_position,
                                                   struct error *err)
{
    const struct slot_state slot_state = {.name = slot->name,
                                          .confirmed_lsn = slot->confirmed_lsn,
                                          .has_diverged = verifier->state == VERIFIER_MISMATCH};
    bool predates_attachment =
        checkpoint->timeline == verifier->previous_checkpoint.timeline &&
        position_equal(checkpoint->position, verifier->previous_checkpoint.position);
    verifier->previous_checkpoint = *checkpoint;
    if (!timeline_find_resume_position(slot->identity, checkpoint, &slot_state, resume_position,
                                       err))
        return predates_attachment ? CHECKPOINT_INVALID : CHECKPOINT_NEEDS_RECHECK;
    /* Without transactions, the last event that was sent may be beyond the position. */
    const struct position end_position =
        position_max(*resume_position, (struct position){checkpoint->last_event_lsn, 1});
    bool is_last_event_newest = checkpoint->last_event_lsn >= checkpoint->observed_from_lsn;
    lsn_t last_event_lsn =
        is_last_event_newest ? checkpoint->last_event_lsn : checkpoint->observed_from_lsn - 1;
    /* With other --table or --messages flags, the stream legitimately has other events. */
    if (last_event_lsn != 0 && !checkpoint->sources_differ &&
        position_is_before(slot->stream_start, end_position)) {
        verifier->end_position = end_position;
        verifier->last_event_lsn = last_event_lsn;
        verifier->is_last_event_expected =
            is_last_event_newest && last_event_lsn >= slot->stream_start.lsn;
        set_state(verifier, VERIFIER_HOLDING_SLOT);
    }
    return CHECKPOINT_VALID;
}

bool checkpoint_verifier_verify_position(struct checkpoint_verifier *verifier,
                                         struct position position)
{
    if (!is_verifying(verifier))
        return true;
    bool is_event = position.ordinal != 0;
    if (is_event && position.lsn == verifier->last_event_lsn)
        verifier->is_last_event_expected = false;
    /* Either the last event is absent, or the checkpoint covers an event that follows it. */
    if (position.lsn > verifier->last_event_lsn &&
        (verifier->is_last_event_expected ||
         (is_event && !position_is_before(verifier->end_position, position)))) {
        set_state(verifier, VERIFIER_MISMATCH);
        return false;
    }
    if (!position_is_before(position, verifier->end_position))
        set_state(verifier, VERIFIER_IDLE);
    return true;
}

lsn_t checkpoint_verifier_get_confirm_limit(const struct checkpoint_verifier *verifier)
{
    return verifier->state == VERIFIER_IDLE ? UINT64_MAX : verifier->last_event_lsn;
}

void checkpoint_verifier_release_slot(struct checkpoint_verifier *verifier)
{
    if (verifier->state == VERIFIER_HOLDING_SLOT)
        set_state(verifier, VERIFIER_SLOT_RELEASED);
}

bool checkpoint_verifier_cancel(struct checkpoint_verifier *verifier)
{
    if (!is_verifying(verifier))
        return false;
    set_state(verifier, VERIFIER_IDLE);
    return true;
}

void checkpoint_verifier_clear_mismatch(struct checkpoint_verifier *verifier)
{
    if (verifier->state == VERIFIER_MISMATCH)
        set_state(verifier, VERIFIER_IDLE);
}
