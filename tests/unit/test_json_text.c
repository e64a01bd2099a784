#include "walpost/record/json_members.h"
#include "walpost/record/json_text.h"
#include "walpost/util/string.h"
#include "walpost/util/utf8.h"

#include <setjmp.h>
#include <stdint.h>

#include <cmocka.h>

static const char *get_invalid_reason(const char *json)
{
    struct json_member_iterator members = json_members_begin(bytes_from_string(json));
    struct bytes name;
    struct bytes value;
    while (json_members_read_next(&members, &name, &value)) {
    }
    return members.invalid_reason;
}

static void escapes_are_the_same_at_every_offset_in_a_block(void **)
{
    static const char *const pairs[][2] = {{"\"", "\\\""}, {"\\", "\\\\"},
                                           {"\n", "\\n"},  {"\x1f", "\\u001F"},
                                           {"é", "é"},     {"😀", "\\uD83D\\uDE00"}};
    for (size_t i = 0; i < ARRAY_LENGTH(pairs); i++) {
        for (int offset = 0; offset < 140; offset++) {
            AUTO(string)
            char *text = string_format("%*s%s%*s", offset, "", pairs[i][0], 140 - offset, "");
            AUTO(string)
            char *json = string_format("\"%*s%s%*s\"", offset, "", pairs[i][1], 140 - offset, "");
            AUTO(string) char *spaced = string_format("[ %s ,\n 1.10 ]", json);
            AUTO(string) char *compact = string_format("[%s,1.10]", json);
            AUTO(buffer) struct buffer out = {};
            assert_true(json_text_quote(&out, bytes_from_string(text)));
            assert_string_equal(buffer_get_string(&out), json);
            out.size = 0;
            assert_true(json_text_compact(&out, bytes_from_string(spaced)));
            assert_string_equal(buffer_get_string(&out), compact);
            assert_true(bytes_equal(json_text_unquote(&out, bytes_from_string(json)),
                                    bytes_from_string(text)));
        }
    }
}

static void invalid_utf8_is_rejected(void **)
{
    static const char *const texts[] = {"\xE9", "\xC0\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80"};
    for (size_t i = 0; i < ARRAY_LENGTH(texts); i++) {
        AUTO(buffer) struct buffer out = {};
        assert_false(utf8_is_valid(bytes_from_string(texts[i])));
        assert_false(json_text_quote(&out, bytes_from_string(texts[i])));
        assert_int_equal(out.size, 0);
    }
}

static void only_a_single_valid_object_is_accepted(void **)
{
    static const char *const invalid_texts[] = {"",
                                                "[]",
                                                "{",
                                                "{}x",
                                                "{\"a\":1,}",
                                                "{\"a\":01}",
                                                "{\"a\":[1,]}",
                                                "{\"a\":[}}",
                                                "{\"a\":\"\\x\"}",
                                                "{\"a\":1.}",
                                                "{\"a\":{1}}"};
    for (size_t i = 0; i < ARRAY_LENGTH(invalid_texts); i++)
        assert_non_null(get_invalid_reason(invalid_texts[i]));
    assert_null(get_invalid_reason(" {\"a\": [[], {}, -1.5e+3, {\"b\": null}], \"\": true}\n"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(escapes_are_the_same_at_every_offset_in_a_block),
        cmocka_unit_test(invalid_utf8_is_rejected),
        cmocka_unit_test(only_a_single_valid_object_is_accepted),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
