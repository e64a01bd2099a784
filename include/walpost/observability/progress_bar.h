/* The progress of a long job: a line redrawn on a terminal, or else logged periodically. */
#pragma once

#include "walpost/model/config.h"

struct progress_bar {
    bool is_terminal;
    uint64_t total_row_count; /* set by the caller if `is_terminal` */
    uint64_t row_count;
    int64_t started_us;
    int64_t last_output_us;
};

void progress_bar_init(struct progress_bar *bar, const struct config *config, int64_t now_us);
void progress_bar_update(struct progress_bar *bar, uint64_t row_count, int64_t now_us);

/* Erases the line from the terminal. */
void progress_bar_clear(const struct progress_bar *bar);
