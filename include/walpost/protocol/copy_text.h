/* A line of COPY's text format, as Postgres writes it. */
#pragma once

#include "walpost/util/bytes.h"
#include "walpost/util/memory.h"

/* Unescapes in place. Returns false unless `line` is `value_count` values and a line feed. */
[[nodiscard]] bool copy_text_split_line(char *line, size_t size, struct bytes *values,
                                        size_t value_count);
