/* Parses an OAUTHBEARER token from the contents of a file or the output of a command. */
#pragma once

#include "walpost/util/error.h"

#include <stdint.h>

/*
 * `text` is a bare token, or a JSON object with `access_token` or `token`. `expiry_ms`, in Unix
 * time, is the earliest expiry in the JSON, a JWT or MSK's presigned URL, or 0 if there is none.
 * The caller frees the token. Errors contain no part of `text`.
 */
char *oauth_token_parse(const char *text, int64_t now_ms, int64_t *expiry_ms, struct error *err);
