/* Errors and warnings. Neither `message` nor `hint` may contain a secret or a payload. */
#pragma once

#include "walpost/util/memory.h"

/* The kind decides the response. Its value is the exit code. */
enum error_kind {
    ERROR_NONE = 0,         /* the struct holds no error */
    ERROR_USAGE = 64,       /* invalid flags */
    ERROR_BAD_EVENT = 65,   /* this event can never be sent */
    ERROR_GAP = 66,         /* events may be missing */
    ERROR_UNAVAILABLE = 69, /* a server is unreachable or busy; may succeed later */
    ERROR_SETUP = 78,       /* an operator must change the setup */
};

/* In a list of diagnostics, a warning is reported but does not fail the command. */
enum severity {
    SEVERITY_ERROR,
    SEVERITY_WARNING,
};

struct error {
    enum error_kind kind;
    enum severity severity;
    char sqlstate[6];     /* the SQLSTATE, if Postgres returned one */
    bool is_user_message; /* PL/pgSQL's RAISE wrote `message`, so it may quote a row */
    char message[1024];   /* lower case, no full stop: the object and the reason */
    char hint[1024];      /* sentences that say what to do; may be empty */
};

/* The error_write*() functions return nothing; the macros below do the same and evaluate to false.
 * Format arguments may point into `err`. error_write() also resets `severity`, `sqlstate` and
 * `hint`, so call it first. */
void error_write(struct error *err, enum error_kind kind, const char *format, ...) PRINTF(3, 4);
/* Writes an ERROR_SETUP with SEVERITY_WARNING. */
void error_write_warning(struct error *err, const char *format, ...) PRINTF(2, 3);
void error_write_hint(struct error *err, const char *format, ...) PRINTF(2, 3);
void error_write_prefix(struct error *err, const char *format, ...) PRINTF(2, 3);

static inline bool error_return_false(void)
{
    return false;
}

/* error_write(), error_write_hint() and error_write_prefix() as expressions that are false, so that
 * a failing function can end with `return error_set(...)`. */
#define error_set(...) (error_write(__VA_ARGS__), error_return_false())
#define error_set_hint(...) (error_write_hint(__VA_ARGS__), error_return_false())
/* Prepends the formatted text and ": " to the message. */
#define error_add_prefix(...) (error_write_prefix(__VA_ARGS__), error_return_false())

/* Every problem that a check found. All zeros is empty. */
struct diagnostics {
    struct error *items;
    size_t count;
};

void diagnostics_add(struct diagnostics *diagnostics, const struct error *err);
/* The first diagnostic with SEVERITY_ERROR, or nullptr. */
const struct error *diagnostics_find_error(const struct diagnostics *diagnostics);
void diagnostics_deinit(struct diagnostics *diagnostics);
static inline void auto_diagnostics(struct diagnostics *diagnostics)
{
    diagnostics_deinit(diagnostics);
}
