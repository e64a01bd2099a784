/* Seeded random numbers, memory that lasts for one run, the trace, and failed checks. */
#pragma once

#include "walpost/util/memory.h"

#include <stdint.h>

static constexpr int64_t MS = 1000;
static constexpr int64_t SECONDS = 1'000'000;

/* Begins a run. Everything that follows is a function of `seed`. */
void support_start_run(uint64_t seed, bool is_tracing);

/* Frees the run's memory. Returns a digest of the run's random draws and duration. */
uint64_t support_finish_run(void);

/* Zeroed memory that is valid until the end of the run. */
void *allocate_for_run(size_t size);

int64_t get_time_us(void);
void advance_time_to(int64_t time_us);

/* From 0 to `count` - 1. */
size_t draw_index(size_t count);

/* Both bounds are inclusive. */
int64_t draw_between(int64_t min, int64_t max);

/* Each order of magnitude between the bounds is about equally likely. `min` must be positive. */
int64_t draw_log_uniform(int64_t min, int64_t max);

bool draw_chance(unsigned percent);

bool is_trace_enabled(void);
void write_trace(const char *format, ...) PRINTF(1, 2);
#define TRACE(...) (is_trace_enabled() ? write_trace(__VA_ARGS__) : (void)0)

/* Prints "seed N: PROPERTY: message" and exits. */
[[noreturn]] void fail_run(const char *property, const char *format, ...) PRINTF(2, 3);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail_run(__VA_ARGS__))
