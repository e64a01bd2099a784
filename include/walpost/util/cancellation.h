/*
 * Cancels the unfinished worker jobs of one owner. A blocking call cannot be interrupted, so a
 * cancelled job still runs, and its completion callback only frees its result. The owner may be
 * freed once it has cancelled its scope. Only the event loop's thread may call these functions.
 */
#pragma once

/* Embedded in the owner. All zeros is a scope with no jobs. */
struct cancel_scope {
    struct cancel_token *tokens;
};

/* Embedded in a job. */
struct cancel_token {
    struct cancel_scope *scope; /* nullptr once cancelled */
    struct cancel_token *prev, *next;
};

void cancel_scope_add_token(struct cancel_scope *scope, struct cancel_token *token);

/* Cancels the tokens that have been added so far. The scope remains usable. */
void cancel_scope_cancel_all(struct cancel_scope *scope);

/* Call it once, when the job completes. Returns false if the job was cancelled. */
[[nodiscard]] bool cancel_token_release(struct cancel_token *token);
