/* A prefix of the SHA-256 of the values' text, each followed by a unit separator (0x1F). */
#include "walpost/record/cleanup_digest.h"

#include "walpost/util/buffer.h"

#include <openssl/evp.h>

struct cleanup_hasher {
    EVP_MD_CTX *context;
};

static void abort_unless(bool succeeded)
{
    if (!succeeded)
        abort();
}

struct cleanup_hasher *cleanup_hasher_new(void)
{
    struct cleanup_hasher *hasher = memory_new(1, sizeof(*hasher));
    hasher->context = EVP_MD_CTX_new();
    abort_unless(hasher->context && EVP_DigestInit_ex(hasher->context, EVP_sha256(), nullptr));
    return hasher;
}

void cleanup_hasher_free(struct cleanup_hasher *hasher)
{
    if (!hasher)
        return;
    EVP_MD_CTX_free(hasher->context);
    free(hasher);
}

struct cleanup_digest cleanup_digest_compute(struct cleanup_hasher *hasher,
                                             const struct bytes *values, const size_t *indexes,
                                             size_t count)
{
    EVP_MD_CTX *context = hasher->context;
    abort_unless(EVP_DigestInit_ex(context, nullptr, nullptr));
    for (size_t i = 0; i < count; i++) {
        struct bytes value = values[indexes[i]];
        abort_unless(EVP_DigestUpdate(context, value.data, value.size) &&
                     EVP_DigestUpdate(context, "\x1f", 1));
    }
    unsigned char digest[EVP_MAX_MD_SIZE];
    abort_unless(EVP_DigestFinal_ex(context, digest, nullptr));

    struct cleanup_digest result;
    for (size_t i = 0; i < CLEANUP_DIGEST_LENGTH; i++)
        result.hex[i] = "0123456789abcdef"[(digest[i / 2] >> (i % 2 ? 0 : 4)) & 0xF];
    return result;
}

char *cleanup_digest_build_sql(const struct string_list *values)
{
    /* concat() formats a value as pgoutput does, which a cast to text need not. */
    AUTO(buffer) struct buffer parts = {};
    for (size_t i = 0; i < values->count; i++)
        buffer_printf(&parts, "%spg_catalog.concat(%s, pg_catalog.chr(31))", i ? ", " : "",
                      values->items[i]);
    return string_format(
        "pg_catalog.left(pg_catalog.encode(pg_catalog.sha256(pg_catalog.convert_to("
        "pg_catalog.array_to_string(ARRAY[%s], ''),"
        " pg_catalog.getdatabaseencoding())), 'hex'), %d)",
        buffer_get_string(&parts), CLEANUP_DIGEST_LENGTH);
}
