/* Parsing of COPY's text format. */
#include "unit.h"
#include "walpost/protocol/copy_text.h"

static void copy_escapes_are_decoded(void **)
{
    char line[] = "plain\t\\N\t\t\\\\N\ta\\tb\\nc\\r\\b\\f\\v\\\\\n";
    const char *expected[] = {"plain", nullptr, "", "\\N", "a\tb\nc\r\b\f\v\\"};
    struct bytes values[ARRAY_LENGTH(expected)];
    assert_true(copy_text_split_line(line, strlen(line), values, ARRAY_LENGTH(values)));
    for (size_t i = 0; i < ARRAY_LENGTH(expected); i++)
        assert_true(bytes_equal(values[i], bytes_from_string(expected[i])));
}

static void a_malformed_line_is_rejected(void **)
{
    char line[] = "a\tb\n";
    struct bytes values[3];
    assert_false(copy_text_split_line(line, 4, values, 1));
    assert_false(copy_text_split_line(line, 4, values, 3));
    assert_false(copy_text_split_line(line, 3, values, 2));
    assert_false(copy_text_split_line(line, 0, values, 2));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(copy_escapes_are_decoded),
        cmocka_unit_test(a_malformed_line_is_rejected),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
