/* Conversion from a database's encoding to UTF-8. */
#include "unit.h"
#include "walpost/protocol/charset.h"

static struct charset *create_charset(void)
{
    struct charset *charset = charset_new("SAMPLE");
    assert_true(charset_add_character(charset, bytes_from_string("\x80"), bytes_from_string("€")));
    assert_true(
        charset_add_character(charset, bytes_from_string("\x8f\xb0\xa1"), bytes_from_string("丂")));
    return charset;
}

static void unknown_and_truncated_characters_in_a_name_are_replaced(void **)
{
    static const char *const cases[][2] = {
        {"", ""},
        {"x\x80\x8f\xb0\xa1y", "x€丂y"},
        {"\x9d\x80", "\uFFFD€"},
        {"\x8f\xb0", "\uFFFD"},
        {"\x8f\xb0x", "\uFFFDx"},
    };
    AUTO(charset) struct charset *charset = create_charset();
    AUTO(buffer) struct buffer out = {};
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++)
        assert_string_equal(charset_convert_name(charset, cases[i][0], &out), cases[i][1]);
}

static void an_unconvertible_value_keeps_its_bytes_and_invalidates_the_row(void **)
{
    const struct bytes stored[] = {bytes_from_string("\x80"),
                                   {},
                                   bytes_from_string(""),
                                   bytes_from_string("\x80\x9d"),
                                   bytes_from_string("x\x80")};
    const char *const expected[] = {"€", nullptr, "", "\x80\x9d", "x€"};
    AUTO(relation) struct relation *relation = relation_new("public", "outbox");
    for (size_t i = 0; i < ARRAY_LENGTH(stored); i++)
        relation_add_column(relation, i == 3 ? "payload" : "other", 25, -1);
    AUTO(charset) struct charset *charset = create_charset();
    struct converted_row storage = {};
    struct row row = {.relation = relation, .values = stored};

    charset_convert_row(charset, &row, &storage);
    assert_ptr_equal(row.stored_values, stored);
    assert_non_null(strstr(row.invalid_reason, "\"payload\" has a character in encoding SAMPLE"));
    for (size_t i = 0; i < ARRAY_LENGTH(stored); i++) {
        assert_int_equal(row.values[i].data != nullptr, expected[i] != nullptr);
        assert_int_equal(row.values[i].size, expected[i] ? strlen(expected[i]) : 0);
        if (expected[i])
            assert_memory_equal(row.values[i].data, expected[i], row.values[i].size);
    }
    converted_row_deinit(&storage);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unknown_and_truncated_characters_in_a_name_are_replaced),
        cmocka_unit_test(an_unconvertible_value_keeps_its_bytes_and_invalidates_the_row),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
