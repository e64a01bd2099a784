/* A digest of selected values of a row, which Postgres can compute too. */
#pragma once

#include "walpost/model/row.h"

static constexpr int CLEANUP_DIGEST_LENGTH = 16;

struct cleanup_digest {
    char hex[CLEANUP_DIGEST_LENGTH]; /* not terminated */
};

struct cleanup_hasher;

struct cleanup_hasher *cleanup_hasher_new(void);
void cleanup_hasher_free(struct cleanup_hasher *hasher);

/* Returns the digest of `values[indexes[i]]`, for each i below `count`, in that order. */
struct cleanup_digest cleanup_digest_compute(struct cleanup_hasher *hasher,
                                             const struct bytes *values, const size_t *indexes,
                                             size_t count);

/* Returns SQL for the same digest of the SQL expressions `values`. The caller frees it. */
char *cleanup_digest_build_sql(const struct string_list *values);
