/* Reads the small text files that flags name. */
#pragma once

#include "walpost/util/error.h"

static constexpr int FILE_MAX_BYTES = 1024 * 1024;

/*
 * Returns the file's text without its BOM; the caller frees it. If the file cannot be read, exceeds
 * FILE_MAX_BYTES or contains a NUL, returns nullptr and an error of `kind` with `flag` and `path`.
 */
char *file_read_text(const char *path, const char *flag, enum error_kind kind, struct error *err);
