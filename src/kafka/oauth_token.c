/* The broker validates the token. It is parsed here only to schedule the next refresh. */
#include "walpost/kafka/oauth_token.h"

#include "walpost/util/buffer.h"
#include "walpost/util/string.h"

#include <jansson.h>
#include <openssl/evp.h>
#include <time.h>

DEFINE_AUTO(json, json_t *, json_decref)

/* The limit on times in a token, which prevents overflow in arithmetic on milliseconds. */
static constexpr double MAX_SECONDS = 1e11;

/* Returns nullptr unless `text` is base64 or base64url, with or without padding. */
static char *decode_base64(const char *text, size_t size)
{
    AUTO(buffer) struct buffer padded = {};
    for (size_t i = 0; i < size; i++)
        buffer_append(&padded, text[i] == '-' ? "+" : text[i] == '_' ? "/" : &text[i], 1);
    while (padded.size % 4 != 0)
        buffer_append_string(&padded, "=");
    char *decoded = memory_new(padded.size + 1, 1);
    if (EVP_DecodeBlock((unsigned char *)decoded, (unsigned char *)buffer_get_string(&padded),
                        (int)padded.size) >= 0)
        return decoded;
    free(decoded);
    return nullptr;
}

static int64_t seconds_to_ms(double seconds)
{
    return seconds > 0 && seconds < MAX_SECONDS ? (int64_t)(seconds * 1000) : 0;
}

/* Some identity providers quote their numbers. */
static int64_t get_member_ms(const json_t *object, const char *name)
{
    const json_t *member = json_object_get(object, name);
    return seconds_to_ms(json_is_string(member) ? strtod(json_string_value(member), nullptr)
                                                : json_number_value(member));
}

static int64_t get_jwt_expiry_ms(const char *token)
{
    const char *claims = strchr(token, '.');
    AUTO(string)
    char *decoded = claims ? decode_base64(claims + 1, strcspn(claims + 1, ".")) : nullptr;
    AUTO(json)
    json_t *object = decoded ? json_loads(decoded, JSON_DECODE_INT_AS_REAL, nullptr) : nullptr;
    return get_member_ms(object, "exp");
}

static int64_t get_presigned_expiry_ms(const char *token)
{
    static const char date_name[] = "X-Amz-Date=";
    static const char lifetime_name[] = "X-Amz-Expires=";
    AUTO(string) char *url = decode_base64(token, strlen(token));
    const char *date = url ? strstr(url, date_name) : nullptr;
    const char *lifetime = url ? strstr(url, lifetime_name) : nullptr;
    struct tm signing_time = {};
    if (!date || !lifetime || !strptime(date + strlen(date_name), "%Y%m%dT%H%M%SZ", &signing_time))
        return 0;
    return seconds_to_ms((double)timegm(&signing_time) +
                         strtod(lifetime + strlen(lifetime_name), nullptr));
}

static int64_t get_earlier_expiry(int64_t a_ms, int64_t b_ms)
{
    return a_ms == 0 || (b_ms != 0 && b_ms < a_ms) ? b_ms : a_ms;
}

static char *parse_json_token(const char *text, int64_t now_ms, int64_t *expiry_ms)
{
    static const char *const names[] = {"access_token", "accessToken", "token"};
    AUTO(json) json_t *response = json_loads(text, JSON_DECODE_INT_AS_REAL, nullptr);
    int64_t lifetime_ms = get_member_ms(response, "expires_in");
    *expiry_ms = get_earlier_expiry(lifetime_ms ? now_ms + lifetime_ms : 0,
                                    get_member_ms(response, "expires_on"));
    for (size_t i = 0; i < ARRAY_LENGTH(names); i++)
        if (json_is_string(json_object_get(response, names[i])))
            return string_copy(json_string_value(json_object_get(response, names[i])));
    return nullptr;
}

/* Removes trailing whitespace, and returns whether the rest is one word of printable ASCII. */
static bool trim_token(char *token)
{
    char *end = token;
    while (*end > ' ' && *end < 0x7F)
        end++;
    bool is_valid = end > token && end[strspn(end, " \t\r\n")] == '\0';
    *end = '\0';
    return is_valid;
}

char *oauth_token_parse(const char *text, int64_t now_ms, int64_t *expiry_ms, struct error *err)
{
    *expiry_ms = 0;
    text += strspn(text, " \t\r\n");
    char *token = *text == '{' ? parse_json_token(text, now_ms, expiry_ms) : string_copy(text);
    if (!token || !trim_token(token)) {
        free(token);
        error_write(err, ERROR_SETUP,
                    "the output is neither a token nor JSON with an \"access_token\"");
        error_write_hint(err, "The output must contain only the token.");
        return nullptr;
    }
    *expiry_ms = get_earlier_expiry(
        *expiry_ms, get_earlier_expiry(get_jwt_expiry_ms(token), get_presigned_expiry_ms(token)));
    if (*expiry_ms != 0 && *expiry_ms <= now_ms) {
        free(token);
        error_write(err, ERROR_SETUP, "the token has expired");
        error_write_hint(err, "Check what renews the token, and this machine's clock.");
        return nullptr;
    }
    return token;
}
