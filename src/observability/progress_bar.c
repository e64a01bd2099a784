#include "walpost/observability/progress_bar.h"

#include "walpost/observability/log.h"
#include "walpost/observability/log_writer.h"

#include <inttypes.h>
#include <unistd.h>

#define ERASE_LINE "\033[K"

static constexpr int64_t REDRAW_INTERVAL_US = 200'000;
static constexpr int64_t LOG_INTERVAL_US = 10'000'000;

void progress_bar_init(struct progress_bar *bar, const struct config *config, int64_t now_us)
{
    bool is_terminal = isatty(STDERR_FILENO) &&
                       config->observability.log_format == LOG_FORMAT_TEXT &&
                       config->observability.log_level <= LOG_LEVEL_INFO;
    *bar = (struct progress_bar){.is_terminal = is_terminal,
                                 .started_us = now_us,
                                 .last_output_us = is_terminal ? 0 : now_us};
}

void progress_bar_update(struct progress_bar *bar, uint64_t row_count, int64_t now_us)
{
    bar->row_count = row_count;
    if (now_us - bar->last_output_us < (bar->is_terminal ? REDRAW_INTERVAL_US : LOG_INTERVAL_US))
        return;
    bar->last_output_us = now_us;
    double rate = (double)row_count * 1e6 / (double)(now_us - bar->started_us + 1);
    if (!bar->is_terminal) {
        log_info("sent %" PRIu64 " rows so far, %.0f per second", row_count, rate);
        return;
    }
    /* The cursor returns to column 0, so that the next log line overwrites this one. */
    uint64_t percent = bar->total_row_count ? row_count * 100 / bar->total_row_count : 100;
    AUTO(string)
    char *line = string_format("%" PRIu64 " of %" PRIu64 " rows (%" PRIu64
                               "%%), %.0f per second" ERASE_LINE "\r",
                               row_count, bar->total_row_count, percent, rate);
    log_writer_write(bytes_from_string(line));
}

void progress_bar_clear(const struct progress_bar *bar)
{
    if (bar->is_terminal)
        log_writer_write(bytes_from_string(ERASE_LINE));
}
