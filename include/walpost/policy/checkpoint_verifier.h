/*
 * Verifies that the checkpoint in Kafka belongs to the WAL that the server has now.
 *
 * A restored disk snapshot keeps its system identifier and timeline. So if the slot is behind the
 * checkpoint, the events that the source resends are compared with the checkpoint's last event.
 */
#pragma once

#include "walpost/policy/timeline.h"

enum verifier_state {
    VERIFIER_IDLE,
    VERIFIER_HOLDING_SLOT,  /* verifying; the confirmable watermark must not advance */
    VERIFIER_SLOT_RELEASED, /* verifying, but the buffer filled up, so cleanup has to proceed */
    VERIFIER_MISMATCH,      /* the stream differed, so the checkpoint is refused from now on */
};

struct slot_description {
    const char *name;
    const struct server_identity *identity;
    lsn_t confirmed_lsn;
    struct position stream_start; /* the source resends every event after this */
};

enum checkpoint_validity {
    CHECKPOINT_VALID,
    /*
     * It is invalid for the slot as described. But if this relay has lost the slot without
     * noticing, another wrote it after that description. The caller must reconnect, and start
     * again.
     */
    CHECKPOINT_NEEDS_RECHECK,
    CHECKPOINT_INVALID,
};

struct checkpoint_verifier;

struct checkpoint_verifier *checkpoint_verifier_new(void);
void checkpoint_verifier_free(struct checkpoint_verifier *verifier);

enum verifier_state checkpoint_verifier_get_state(const struct checkpoint_verifier *verifier);

/*
 * Call it once for each attachment. For a valid checkpoint it gives the position to resume from,
 * and starts to verify if needed. Otherwise it fills in `err` with ERROR_GAP.
 */
enum checkpoint_validity checkpoint_verifier_start(struct checkpoint_verifier *verifier,
                                                   const struct resume_point *checkpoint,
                                                   const struct slot_description *slot,
                                                   struct position *resume_position,
                                                   struct error *err);

/* Takes each event and commit boundary of the stream. Returns false if it shows a mismatch. */
[[nodiscard]] bool checkpoint_verifier_verify_position(struct checkpoint_verifier *verifier,
                                                       struct position position);

/* The highest LSN at which the slot still has all that the verification needs. */
lsn_t checkpoint_verifier_get_confirm_limit(const struct checkpoint_verifier *verifier);

void checkpoint_verifier_release_slot(struct checkpoint_verifier *verifier);

/* Ends an unfinished verification. Returns whether there was one. */
bool checkpoint_verifier_cancel(struct checkpoint_verifier *verifier);

/* A new checkpoint has replaced the one that mismatched. */
void checkpoint_verifier_clear_mismatch(struct checkpoint_verifier *verifier);
