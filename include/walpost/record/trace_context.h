/* Reads W3C trace context from a column: a bare traceparent, or Java Properties text. */
#pragma once

#include "walpost/model/record.h"
#include "walpost/record/scratch.h"

static constexpr int TRACE_HEADER_COUNT = 3;

/*
 * Sets those of traceparent, tracestate and baggage that are present, in that order, and returns
 * their count. As W3C requires, a malformed traceparent is ignored, along with its tracestate.
 */
size_t trace_context_parse(struct bytes text, struct scratch *scratch,
                           struct header headers[TRACE_HEADER_COUNT]);
