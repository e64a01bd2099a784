/*
 * JSON as text. Nothing here builds a tree or reads a number, so no value is ever altered. Strings
 * are escaped as Kafka Connect escapes them, since a key's bytes decide its partition.
 */
#pragma once

#include "walpost/util/buffer.h"

/* Appends `text` as a JSON string. Returns false, and appends nothing, if it is not UTF-8. */
[[nodiscard]] bool json_text_quote(struct buffer *out, struct bytes text);

/* Appends valid `json` without whitespace, re-escaping its strings. Returns false if not UTF-8. */
[[nodiscard]] bool json_text_compact(struct buffer *out, struct bytes json);

/*
 * Decodes the valid JSON string `quoted`, which includes its quotes. The result points into
 * `quoted` if it has no escapes; otherwise at most `quoted.size` bytes are appended to `storage`.
 * Returns null bytes for an unpaired surrogate.
 */
struct bytes json_text_unquote(struct buffer *storage, struct bytes quoted);

/* Returns the UTF-16 code unit of the escape at `*cursor` and advances, or -1 if malformed. */
int json_text_decode_escape(const char **cursor, const char *end);
