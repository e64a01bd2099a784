/* The log, on standard error. Any thread may write to it. Repeated entries are deduplicated. */
#pragma once

#include "walpost/model/config.h"
#include "walpost/util/error.h"

/* Until this is called, the log is text from `info` up. */
void log_configure(enum log_format format, enum log_level level);

/* For a long-running command: show the time on a terminal too. */
void log_enable_timestamps(void);

void log_write(enum log_level level, const char *format, ...) PRINTF(2, 3);
#define log_debug(...) log_write(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_LEVEL_WARNING, __VA_ARGS__)

/* Logs the message of `err` with its hint. */
void log_diagnostic(enum log_level level, const struct error *err);

/* Logs each diagnostic at the level of its severity. */
void log_diagnostics(const struct diagnostics *diagnostics);

/* Logs `err` as an error and returns its exit code. Never suppressed as a repeat. */
int log_fatal_error(const struct error *err);

/* Writes the counts of suppressed repeats that are due, which otherwise wait for the next message.
 */
void log_emit_due_repeats(void);

/* Writes what is pending, unless standard error is blocked. exit() calls it; _exit() does not. */
void log_flush(void);
