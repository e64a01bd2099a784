#include "walpost/util/properties.h"

#include <setjmp.h>
#include <stdint.h>

#include <cmocka.h>

static void assert_entries(const char *text, const char *expected, enum error_kind expected_kind)
{
    AUTO(properties) struct properties properties = {.remaining = bytes_from_string(text)};
    AUTO(buffer) struct buffer actual = {};
    struct error err;
    while (properties_read_next(&properties))
        buffer_printf(&actual, "%zu[%s|%s]", properties.line_number,
                      buffer_get_string(&properties.key), buffer_get_string(&properties.value));
    assert_string_equal(buffer_get_string(&actual), expected);
    assert_int_equal(properties_check_end(&properties, &err) ? ERROR_NONE : err.kind,
                     expected_kind);
}

static void reads_every_separator_comment_and_line_end(void **)
{
    assert_entries("\xEF\xBB\xBF# a\\\r\na=1\r\n\r\n ! b\n b : 2 \rc 3=4\nd",
                   "2[a|1]5[b|2 ]6[c|3=4]7[d|]", ERROR_NONE);
}

static void joins_lines_and_reads_escapes(void **)
{
    assert_entries("a\\=b=x\\\r\n   y\\t\\\\\nc=\\u00e9\\uD83D\\uDE00\\",
                   "1[a=b|xy\t\\]3[c|\xC3\xA9\xF0\x9F\x98\x80]", ERROR_NONE);
}

static void rejects_a_malformed_escape(void **)
{
    assert_entries("a=1\nb=C:\\users", "1[a|1]", ERROR_USAGE);
    assert_entries("a=\\uD83D", "", ERROR_USAGE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_every_separator_comment_and_line_end),
        cmocka_unit_test(joins_lines_and_reads_escapes),
        cmocka_unit_test(rejects_a_malformed_escape),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
