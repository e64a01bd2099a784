#include "walpost/kafka/oauth_token.h"
#include "walpost/util/string.h"

#include <setjmp.h>
#include <string.h>

#include <cmocka.h>

static constexpr int64_t NOW_MS = 1'704'067'200'000; /* 2024-01-01T00:00:00Z */

/* Its claims hold an exp of ten minutes later. */
#define JWT "e30.eyJzdWIiOiJhPj8iLCJleHAiOjE3MDQwNjc4MDB9.signature"

/* A URL with X-Amz-Date=20240101T000000Z and X-Amz-Expires=900. */
#define PRESIGNED                                                                                  \
    "aHR0cHM6Ly9rYWZrYS5leGFtcGxlLz9BY3Rpb249a2Fma2EtY2x1c3RlciUzQUNvbm5lY3"                       \
    "QmWC1BbXotRGF0ZT0yMDI0MDEwMVQwMDAwMDBaJlgtQW16LUV4cGlyZXM9OTAw"

static void the_expiry_is_read_from_json_a_jwt_or_a_presigned_url(void **)
{
    const struct {
        const char *text;
        const char *token;
        int64_t seconds;
    } cases[] = {
        {" " JWT " \r\n", JWT, 600},
        {PRESIGNED, PRESIGNED, 900},
        {"opaque.token", "opaque.token", 0},
        {"{\"access_token\": \"t\", \"expires_in\": 30}", "t", 30},
        {"{\"accessToken\": \"t\", \"expires_on\": \"1704067240\"}", "t", 40},
        {"{\"token\": \"" JWT "\", \"expires_in\": 3600}", JWT, 600},
        {"{\"token\": \"t\", \"expires_in\": 1e300}", "t", 0},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        struct error err;
        int64_t expiry_ms;
        AUTO(string) char *token = oauth_token_parse(cases[i].text, NOW_MS, &expiry_ms, &err);
        assert_non_null(token);
        assert_string_equal(token, cases[i].token);
        assert_int_equal(expiry_ms, cases[i].seconds ? NOW_MS + cases[i].seconds * 1000 : 0);
    }
}

static void an_invalid_token_is_rejected_and_not_quoted(void **)
{
    const char *texts[] = {
        "", "Bearer s3cret", "s3cret\nmore", "{\"error\": \"s3cret\"}", "{s3cret", "s3cret\x01",
        JWT};
    for (size_t i = 0; i < ARRAY_LENGTH(texts); i++) {
        struct error err;
        int64_t expiry_ms;
        assert_null(oauth_token_parse(texts[i], NOW_MS + 600000, &expiry_ms, &err));
        assert_int_equal(err.kind, ERROR_SETUP);
        assert_null(strstr(err.message, "s3cret"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_expiry_is_read_from_json_a_jwt_or_a_presigned_url),
        cmocka_unit_test(an_invalid_token_is_rejected_and_not_quoted),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
