/* --format protobuf: the envelope of proto/event.proto. */
#pragma once

#include "walpost/record/headers.h"

/* Wraps the value of `record`, with all its headers but the first `builtin_header_count`. */
[[nodiscard]] bool protobuf_envelope_wrap(const struct routing_context *context,
                                          const struct role_fields *role_fields,
                                          const struct event_attributes *attributes,
                                          size_t builtin_header_count, struct record *record);
