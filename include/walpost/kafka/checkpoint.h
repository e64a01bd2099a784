/*
 * A relay's position, stored in partition 0 of a compacted topic. proto/checkpoint.proto lists the
 * keys. Without transactions nothing fences a suspended relay, so each Postgres session writes
 * under a key of its own, and neither a late record nor compaction can hide a higher position.
 */
#pragma once

#include "walpost/model/config.h"
#include "walpost/model/position.h"
#include "walpost/util/buffer.h"
#include "walpost/util/error.h"
#include "walpost/util/string.h"

/* The caller frees each. A session key is unique. */
char *checkpoint_create_session_key(const char *relay_id);
char *checkpoint_format_baseline_key(const char *relay_id);

/* Appends the record value. It includes --publication and --messages, which determine ordinals. */
void checkpoint_encode(const struct config *config, const struct resume_point *resume_point,
                       struct buffer *out);

/* Appends the value of the baseline record. `comment_baseline` may be nullptr. */
void checkpoint_encode_baseline(uint64_t generation, char *baseline, char *comment_baseline,
                                struct buffer *out);

/* The inverse of checkpoint_encode(). Its errors are those of checkpoint_read(). */
[[nodiscard]] bool checkpoint_decode(const struct config *config, const struct buffer *value,
                                     struct resume_point *resume_point, struct error *err);

/*
 * For exactly-once mode: reads the latest committed checkpoint of `relay_id`. If there is none, it
 * gives the highest one under a session key, whose generation the caller must compare, or zeros.
 * Call it after fencing. Blocks. Fails with ERROR_SETUP if the checkpoint cannot be decoded, or is
 * inside a transaction and was written with another --publication or --messages.
 */
[[nodiscard]] bool checkpoint_read(const struct config *config, const char *relay_id,
                                   struct resume_point *resume_point, struct error *err);

/*
 * checkpoint_read() without fencing, so a running relay may write a later checkpoint at any time.
 * Fails with SEVERITY_WARNING if an open transaction could hide the latest one. If `relay_id` is
 * nullptr, it only tests the Read ACL.
 */
[[nodiscard]] bool checkpoint_read_unfenced(const struct config *config, const char *relay_id,
                                            struct resume_point *resume_point, struct error *err);

struct checkpoint_query {
    const char *relay_id;
    uint64_t generation; /* GENERATION_NONE matches no record, so the whole topic is read */
    lsn_t confirmed_lsn; /* the search may end at a checkpoint that has reached this LSN */
    bool needs_baseline;
};

struct checkpoint_search_result {
    struct resume_point checkpoint; /* the highest of the generation, or zeros */
    char *baseline;                 /* of the generation, or nullptr */
    char *comment_baseline;
    struct string_list
        keys; /* of the relay's undeleted records that were read, of any generation */
};

/*
 * For the default mode: searches all keys of the relay. It does not wait for open transactions, and
 * skips records that it cannot decode. Blocks. Release `result` either way.
 */
[[nodiscard]] bool checkpoint_search(const struct config *config,
                                     const struct checkpoint_query *query,
                                     struct checkpoint_search_result *result, struct error *err);
void checkpoint_search_result_deinit(struct checkpoint_search_result *result);
static inline void auto_checkpoint_search_result(struct checkpoint_search_result *result)
{
    checkpoint_search_result_deinit(result);
}

/* Rewrites `err`, the reason why the topic is unusable, as a warning about what is not detected. */
void checkpoint_describe_refusal(const struct config *config, bool needs_baseline,
                                 struct error *err);

/* The hint for a gap that a checkpoint shows in the default mode. */
#define CHECKPOINT_GAP_HINT                                                                        \
    "Run `walpost init --accept-gap --existing-rows send --where CONDITION` to resend what may "   \
    "be missing, or `walpost init --accept-gap` to continue without it. If this role does not "    \
    "own the publication, use `walpost replay --where`, then `walpost run --retire-checkpoint`."
