/* Parsing of --after-publish. */
#include "unit.h"
#include "walpost/model/cleanup_config.h"

static void valid_assignments_are_parsed(void **)
{
    struct error err;
    AUTO(cleanup_config) struct cleanup_config cleanup_config = {};
    assert_true(cleanup_config_parse(
        " Mark: status = SENT , at,\"a,\"\"b\"='it''s, so',owner=null,word='null',t=NOW()\r",
        &cleanup_config, &err));
    static const struct {
        const char *column;
        bool uses_current_time;
        const char *value;
    } expected[] = {
        {"status", false, "SENT"}, {"at", true, nullptr},   {"a,\"b", false, "it's, so"},
        {"owner", false, nullptr}, {"word", false, "null"}, {"t", true, nullptr},
    };
    assert_int_equal(cleanup_config.action, CLEANUP_MARK);
    assert_int_equal(cleanup_config.assignment_count, ARRAY_LENGTH(expected));
    for (size_t i = 0; i < ARRAY_LENGTH(expected); i++) {
        assert_string_equal(cleanup_config.assignments[i].column, expected[i].column);
        assert_int_equal(cleanup_config.assignments[i].uses_current_time,
                         expected[i].uses_current_time);
        assert_true(bytes_equal(bytes_from_string(cleanup_config.assignments[i].value),
                                bytes_from_string(expected[i].value)));
    }
}

static void invalid_assignments_are_rejected(void **)
{
    static const char *const invalid_inputs[] = {"",         "remove",     "delete:x", "mark",
                                                 "mark:",    "mark:a,",    "mark:a=",  "mark:a='b",
                                                 "mark:\"a", "mark:a='b'c"};
    for (size_t i = 0; i < ARRAY_LENGTH(invalid_inputs); i++) {
        struct error err;
        AUTO(cleanup_config) struct cleanup_config cleanup_config = {};
        assert_false(cleanup_config_parse(invalid_inputs[i], &cleanup_config, &err));
        assert_int_equal(err.kind, ERROR_USAGE);
        assert_non_null(strstr(err.message, "--after-publish"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(valid_assignments_are_parsed),
        cmocka_unit_test(invalid_assignments_are_rejected),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
