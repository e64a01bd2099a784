/* Dates and times as text, in the proleptic Gregorian calendar that Postgres and Java share. */
#pragma once

#include "walpost/util/buffer.h"

#include <stdint.h>

static constexpr int64_t DAY_US = 86'400'000'000;

/* In two parts, since Postgres's last years are beyond 64 bits of microseconds since 1970. */
struct instant {
    int64_t days;    /* since 1970 */
    int64_t time_us; /* since midnight, UTC */
};

/* Parses a date or a timestamp in Postgres's ISO style or RFC 3339. The default zone is UTC. */
[[nodiscard]] bool instant_parse(struct bytes text, struct instant *instant);

/* Parses a time of day with an optional zone. In UTC, `time_us` may be outside 0 to DAY_US. */
[[nodiscard]] bool time_of_day_parse(struct bytes text, int64_t *time_us);

struct instant instant_from_us(int64_t unix_time_us);

/* Sets `count` to the time since 1970 in `unit_us`, rounded down. Returns false on overflow. */
[[nodiscard]] bool instant_to_units(struct instant instant, int64_t unit_us, int64_t *count);

/* Appends 2019-03-24T20:52:59.000000Z, with `precision` (0 to 6) fractional digits. */
void instant_format(struct buffer *out, struct instant instant, int precision);

/* Appends 20:52:59.5Z: `time_us` modulo one day, without trailing fractional zeros. */
void time_of_day_format(struct buffer *out, int64_t time_us);
