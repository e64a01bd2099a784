/* cmocka, with what it needs included first, and assertions on walpost's types. */
#pragma once

#include "walpost/model/position.h"
#include "walpost/util/bytes.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

/* cmocka does not declare that a failed assertion ends the test. */
#ifdef __clang_analyzer__
#undef assert_true
#define assert_true(condition) ((condition) ? (void)0 : __builtin_trap())
#endif

#define assert_position(actual, expected_lsn, expected_ordinal)                                    \
    do {                                                                                           \
        assert_int_equal((actual).lsn, expected_lsn);                                              \
        assert_int_equal((actual).ordinal, expected_ordinal);                                      \
    } while (0)

#define assert_bytes(actual, text) assert_true(bytes_equal(actual, bytes_from_string(text)))

/* A string literal that may hold NULs. */
#define LITERAL(text) ((struct bytes){text, sizeof(text) - 1})
