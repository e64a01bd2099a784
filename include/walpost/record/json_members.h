/* Iterates over the members of a JSON object as byte ranges, without building a tree. */
#pragma once

#include "walpost/util/bytes.h"

/* The maximum nesting of objects and arrays, including the outermost. */
#define JSON_MAX_DEPTH 1000

/* Iterates over the members of one object, and validates all of its text. */
struct json_member_iterator {
    const char *cursor;
    const char *end;
    bool started;
    /* completes "the text ...", once json_members_read_next() has returned false */
    const char *invalid_reason;
};

struct json_member_iterator json_members_begin(struct bytes json);

/*
 * Sets `name` and `value` to the JSON text of the next member. Returns false at the end of the
 * object, or on a syntax error, which sets `invalid_reason`.
 */
bool json_members_read_next(struct json_member_iterator *iterator, struct bytes *name,
                            struct bytes *value);
