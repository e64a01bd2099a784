/* Positions in the WAL of one server. */
#pragma once

#include <inttypes.h>

typedef uint64_t lsn_t;

#define LSN_FORMAT "%" PRIX32 "/%" PRIX32
#define LSN_ARGS(lsn) (uint32_t)((lsn) >> 32), (uint32_t)(lsn)

/* Parses an LSN such as "16/B374D848". Returns 0, the invalid LSN, for any other text. */
lsn_t lsn_parse(const char *text);

/*
 * An event's position is the start of its transaction's commit record, and its ordinal there, from
 * 1. Ordinal 0 is a commit boundary: it follows every transaction that committed below `lsn` and
 * precedes all others. So for any position, a stream started at `lsn` holds every later event.
 */
struct position {
    lsn_t lsn;
    uint64_t ordinal;
};

#define POSITION_FORMAT LSN_FORMAT ":%" PRIu64
#define POSITION_ARGS(position) LSN_ARGS((position).lsn), (position).ordinal

static inline bool position_is_before(struct position a, struct position b)
{
    return a.lsn < b.lsn || (a.lsn == b.lsn && a.ordinal < b.ordinal);
}

static inline bool position_equal(struct position a, struct position b)
{
    return a.lsn == b.lsn && a.ordinal == b.ordinal;
}

static inline struct position position_min(struct position a, struct position b)
{
    return position_is_before(a, b) ? a : b;
}

static inline struct position position_max(struct position a, struct position b)
{
    return position_is_before(a, b) ? b : a;
}

static inline struct position position_from_boundary(lsn_t lsn)
{
    return (struct position){lsn, 0};
}

/*
 * A slot generation tells the checkpoints of one slot from those of an earlier slot of that name.
 * `init` sets it to the server's time in microseconds.
 */
static constexpr uint64_t GENERATION_NONE = 0;    /* no checkpoint is valid */
static constexpr uint64_t GENERATION_INITIAL = 1; /* `init` has not set one */

/* The events that precede a bad event in its Postgres transaction. All zeros means none. */
struct transaction_prefix {
    struct position end_position;
    int64_t commit_time_us; /* after a failover or a restore, the LSN alone may not identify it */
};

/* A relay's progress, with the server and timeline that it applies to. All zeros means none. */
struct resume_point {
    uint64_t system_id;
    uint32_t timeline;
    struct position position; /* everything up to and including this is delivered */
    lsn_t last_event_lsn;     /* commit LSN of the newest event sent, or 0 */
    lsn_t observed_from_lsn;  /* nothing is known about the events that committed before this */
    uint64_t generation;
    struct transaction_prefix delivered_prefix; /* without transactions, at a stop */
    bool is_non_transactional; /* of a checkpoint: it was written without --exactly-once */
    bool sources_differ; /* of a checkpoint: it was written with other --table or --messages */
};
