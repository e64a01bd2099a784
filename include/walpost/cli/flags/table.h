/* The flags: the one source of parsing, --help, the manual and completion. */
#pragma once

#include "walpost/cli/flags.h"

enum flag_type {
    FLAG_HEADING, /* not a flag: `help` is the title of those that follow */
    FLAG_BOOLEAN, /* bool */
    FLAG_STRING,  /* char * */
    FLAG_CHOICE,  /* an enum whose values are in the order of `metavar`'s */
    FLAG_INTEGER, /* int64_t, from `min` to `max`, as are the next two */
    FLAG_SIZE,
    FLAG_DURATION,
    FLAG_LIST,  /* struct string_list; a higher-precedence source replaces the list */
    FLAG_PAIRS, /* struct string_list of KEY=VALUE; a higher-precedence source replaces by key */
};

enum flag_attribute {
    FLAG_SECRET = 1,            /* its value is never shown, and is wiped from the command line */
    FLAG_COMMAND_LINE_ONLY = 2, /* it is rejected in the environment and the file */
    FLAG_COMMA_SEPARATED = 4,   /* commas outside quotes separate several values */
    FLAG_VERBATIM = 8,          /* in the file, a # is part of the value */
    FLAG_ALLOWS_OFF = 16,       /* the value "off" unsets it */
    FLAG_ALLOWS_EMPTY = 32,
};

struct flag {
    const char *name;
    enum flag_type type;
    size_t offset;       /* in struct invocation */
    const char *metavar; /* for a choice, its values, separated by | */
    const char *help;
    const char *default_value; /* the default, as it would be typed */
    unsigned attributes;
    char short_name;
    const char *commands; /* the only commands that accept it, separated by |; see scope.h */
    int64_t min, max;
};

extern const struct flag flag_table[];
extern const size_t flag_count;

static inline bool flag_is_repeatable(const struct flag *flag)
{
    return flag->type == FLAG_LIST || flag->type == FLAG_PAIRS;
}

/* The value's placeholder, or NULL for a boolean flag. Omits a choice's leading | ("unset"). */
static inline const char *flag_get_metavar(const struct flag *flag)
{
    return flag->metavar ? flag->metavar + (*flag->metavar == '|') : nullptr;
}

/* NULL if there is none. */
const struct flag *flag_find(const char *name);

/* The index of `value` in the |-separated `choices`, compared case-insensitively, or -1. */
int choices_find_index(const char *choices, const char *value);

/* The name of the flag or command nearest to `input` by edit distance, or NULL. */
const char *flag_find_closest(const char *input);
const char *command_find_closest(const char *input);

/* "WALPOST_DEAD_LETTER_TOPIC". The caller frees it. */
char *flag_to_variable_name(const char *name);

/* Converts a variable name or file key to a flag name. The caller frees it. */
char *flag_normalize_name(const char *text, size_t size);
