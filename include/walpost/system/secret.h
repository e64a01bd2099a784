/*
 * Reads passwords and tokens, without caching, from any thread. Leading and trailing newlines are
 * removed, and an empty secret is an error. Errors name `flag`, never the secret or the command.
 */
#pragma once

#include "walpost/util/error.h"

static constexpr int SECRET_COMMAND_TIMEOUT_MS = 20'000;

/* Returns nullptr and ERROR_SETUP if the file cannot be read. */
char *secret_read_file(const char *path, const char *flag, struct error *err);

/*
 * Returns the standard output of `sh -c command`, whose process group is killed after `timeout_ms`.
 * On failure, returns nullptr and ERROR_UNAVAILABLE, or ERROR_SETUP if the shell cannot execute it.
 */
char *secret_run_command(const char *command, const char *flag, int timeout_ms, struct error *err);

/* Zeroes and frees `secret`, which may be nullptr. */
void secret_free(char *secret);
DEFINE_AUTO(secret, char *, secret_free)
