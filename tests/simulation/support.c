#include "support.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

struct allocation {
    struct allocation *next;
    max_align_t data[];
};

static struct run {
    uint64_t seed;
    uint64_t random_state;
    int64_t time_us;
    bool is_tracing;
    struct allocation *allocations;
} run;

void support_start_run(uint64_t seed, bool is_tracing)
{
    /* The product uses a time of 0 for "none", as the real clock never has that value. */
    run = (struct run){
        .seed = seed, .random_state = seed, .time_us = SECONDS, .is_tracing = is_tracing};
}

uint64_t support_finish_run(void)
{
    for (struct allocation *next; run.allocations; run.allocations = next) {
        next = run.allocations->next;
        free(run.allocations);
    }
    return run.random_state ^ (uint64_t)run.time_us;
}

void *allocate_for_run(size_t size)
{
    struct allocation *allocation = memory_new(1, sizeof(*allocation) + size);
    allocation->next = run.allocations;
    run.allocations = allocation;
    return allocation->data;
}

int64_t get_time_us(void)
{
    return run.time_us;
}

void advance_time_to(int64_t time_us)
{
    if (time_us > run.time_us)
        run.time_us = time_us;
}

/* SplitMix64. */
size_t draw_index(size_t count)
{
    uint64_t bits = run.random_state += 0x9E37'79B9'7F4A'7C15;
    bits = (bits ^ bits >> 30) * 0xBF58'476D'1CE4'E5B9;
    bits = (bits ^ bits >> 27) * 0x94D0'49BB'1331'11EB;
    return (bits ^ bits >> 31) % count;
}

int64_t draw_between(int64_t min, int64_t max)
{
    return min + (int64_t)draw_index((size_t)(max - min + 1));
}

int64_t draw_log_uniform(int64_t min, int64_t max)
{
    int64_t doubling_count = 63 - __builtin_clzll((uint64_t)(max / min));
    int64_t low = min << draw_between(0, doubling_count);
    return draw_between(low, 2 * low < max ? 2 * low : max);
}

bool draw_chance(unsigned percent)
{
    return percent > 0 && draw_index(100) < percent;
}

bool is_trace_enabled(void)
{
    return run.is_tracing;
}

void write_trace(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("%4" PRId64 ".%06" PRId64 " ", run.time_us / SECONDS, run.time_us % SECONDS);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void fail_run(const char *property, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("seed %" PRIu64 ": %s: ", run.seed, property);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
    fflush(stdout);
    _exit(EXIT_FAILURE); /* with no leak report for the unfinished run */
}
