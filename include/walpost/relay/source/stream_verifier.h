/*
 * A change_sink that verifies each position before the next sink gets it.
 *
 * A restored disk snapshot keeps its system identifier and timeline, and its new events would be
 * dropped as repeats. So after a restart of the server, the stream starts at the slot's position,
 * and is compared with the events that this process has received.
 */
#pragma once

#include "walpost/relay/source/change_dispatcher.h"
#include "walpost/relay/source/checkpointer.h"

struct stream_verifier;

/* At a mismatch it sets the `rewind_error` of `options->reconnect_state`, and reconnects. */
struct stream_verifier *stream_verifier_new(const struct checkpointer_options *options,
                                            struct checkpointer *checkpointer);
void stream_verifier_free(struct stream_verifier *verifier);

/* Call it once the delivery is attached. */
struct change_sink stream_verifier_attach_session(struct stream_verifier *verifier,
                                                  const struct session *session,
                                                  struct change_sink next);

/* Whether the comparison has succeeded, or is not needed. Until then no LSN may be confirmed. */
bool stream_verifier_is_done(const struct stream_verifier *verifier);
