#include "simulation.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <unistd.h>

/* One seed in this many runs twice, to verify that the simulation is deterministic. */
static constexpr uint64_t REPEAT_INTERVAL = 100;

static bool parse_number(const char *string, uint64_t *number)
{
    char *end;
    *number = strtoull(string, &end, 10);
    return string[0] >= '0' && string[0] <= '9' && *end == '\0';
}

static int run_seeds(uint64_t first_seed, uint64_t count, volatile uint64_t *current_seed)
{
    for (uint64_t i = 0; i < count; i++) {
        uint64_t seed = *current_seed = first_seed + i;
        uint64_t digest = simulation_run_seed(seed, false);
        if (seed % REPEAT_INTERVAL == 0 && simulation_run_seed(seed, false) != digest) {
            printf("seed %" PRIu64 ": determinism: two runs differ\n", seed);
            return EXIT_FAILURE;
        }
    }
    return EXIT_SUCCESS;
}

/* The seeds run in a child process, so that the trace is printed after an abort too. */
static int run_seeds_and_trace_failure(uint64_t first_seed, uint64_t count)
{
    uint64_t *current_seed = mmap(nullptr, sizeof(*current_seed), PROT_READ | PROT_WRITE,
                                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = current_seed == MAP_FAILED ? -1 : fork();
    if (child == 0)
        return run_seeds(first_seed, count, current_seed);
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0) {
        perror("cannot run a child process");
        return EX_OSERR;
    }
    if (status == 0) {
        printf("%" PRIu64 " seeds from %" PRIu64 " passed\n", count, first_seed);
        return EXIT_SUCCESS;
    }
    printf("the trace of seed %" PRIu64 ":\n", *current_seed);
    simulation_run_seed(*current_seed, true);
    return EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, nullptr, _IOLBF, 0);
    uint64_t seed, count;
    if (argc == 3 && strcmp(argv[1], "--trace") == 0 && parse_number(argv[2], &seed)) {
        simulation_run_seed(seed, true);
        return EXIT_SUCCESS;
    }
    if (argc == 3 && parse_number(argv[1], &seed) && parse_number(argv[2], &count))
        return run_seeds_and_trace_failure(seed, count);
    fprintf(stderr, "Usage: %s FIRST_SEED SEED_COUNT\n       %s --trace SEED\n", argv[0], argv[0]);
    return EX_USAGE;
}
