/*
 * The driver of the fuzz targets. An input is a selector byte, which chooses one of the target's
 * parsers, followed by fields separated by "~~".
 */
#pragma once

#include "walpost/util/buffer.h"
#include "walpost/util/error.h"

#include <assert.h>
#include <stdint.h>

struct input {
    /* Each is allocated at its exact size, so that the sanitizer sees a read past its end. */
    struct bytes *fields;
    char **strings; /* the same fields, NUL-terminated */
    size_t count;   /* at least 1 */
};

struct parser {
    char selector;
    void (*run)(const struct input *input);
};

/* Each target defines these. An unknown selector chooses the first parser. */
extern const struct parser parsers[];
extern const size_t parser_count;

/* Returns an empty field if `index` is out of range. */
struct bytes input_get_field(const struct input *input, size_t index);
const char *input_get_string(const struct input *input, size_t index);

bool is_within(struct bytes part, struct bytes whole);

/* Asserts that `err` has the expected `kind` and a message. */
void expect_error(const struct error *err, enum error_kind kind);

/* libFuzzer's entry point. */
int LLVMFuzzerTestOneInput(const char *data, size_t size);
