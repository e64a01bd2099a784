/* Formats a record, or the reason why a row is a bad event, as one line of JSON. */
#pragma once

#include "walpost/model/record.h"
#include "walpost/model/row.h"
#include "walpost/util/buffer.h"

/* Exactly one of `record` and `invalid_reason` is non-null. */
void json_output_format_event(struct buffer *out, const struct row *row, struct bytes event_id,
                              const struct record *record, const char *invalid_reason);
