/* Each entry is one write. Only on a terminal may it take more than one line. */
#include "walpost/observability/log.h"

#include "walpost/observability/log_dedup.h"
#include "walpost/observability/log_writer.h"
#include "walpost/observability/printable.h"
#include "walpost/record/datetime.h"
#include "walpost/system/clock.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <syslog.h>
#include <unistd.h>

static constexpr int MAX_MESSAGE_BYTES = 4096;

static const struct {
    const char *name;
    int priority;
} LEVELS[] = {
    [LOG_LEVEL_DEBUG] = {"debug", LOG_DEBUG},
    [LOG_LEVEL_INFO] = {"info", LOG_INFO},
    [LOG_LEVEL_WARNING] = {"warning", LOG_WARNING},
    [LOG_LEVEL_ERROR] = {"error", LOG_ERR},
};

static void emit_entry(const struct log_entry *entry);

static struct {
    pthread_mutex_t lock;
    _Atomic enum log_level level;
    _Atomic enum log_format format;
    atomic_bool show_time;
    struct log_dedup dedup;
    uint64_t dropped_count; /* since the last report of dropped entries */
} logger = {.lock = PTHREAD_MUTEX_INITIALIZER, .level = LOG_LEVEL_INFO, .dedup.emit = emit_entry};

/* JOURNAL_STREAM identifies the journal's stream, but stderr may since have been redirected. */
static bool is_journal_stream(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat file;
    if (!stream || fstat(STDERR_FILENO, &file) != 0)
        return false;
    AUTO(string)
    char *stderr_id = string_format("%ju:%ju", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
    return strcmp(stream, stderr_id) == 0;
}

static void append_time(struct buffer *out)
{
    instant_format(out, instant_from_us(clock_get_wall_us()), 3);
}

static void append_text_entry(struct buffer *out, const struct log_entry *entry, bool is_journal)
{
    bool is_terminal = isatty(STDERR_FILENO);
    const char *line_break = is_terminal ? "\n        " : "\\n";
    bool has_timestamp = !is_journal && (!is_terminal || logger.show_time);
    if (has_timestamp) {
        append_time(out);
        buffer_append_string(out, " ");
    }
    if (has_timestamp || entry->level != LOG_LEVEL_INFO)
        buffer_printf(out, "%s: ", LEVELS[entry->level].name);
    printable_append_string(out, entry->message, line_break);
    if (entry->repeat_count > 0)
        buffer_printf(out, " (repeated %" PRIu64 " time%s)", entry->repeat_count,
                      entry->repeat_count == 1 ? "" : "s");
    if (*entry->hint) {
        buffer_append_string(out, is_terminal ? "\n  hint: " : "; hint: ");
        printable_append_string(out, entry->hint, line_break);
    }
}

static json_t *create_printable_json(const char *text)
{
    AUTO(buffer) struct buffer escaped = {};
    printable_append_string(&escaped, text, "\n");
    return json_string(buffer_get_string(&escaped));
}

static void append_json_entry(struct buffer *out, const struct log_entry *entry)
{
    AUTO(buffer) struct buffer time = {};
    append_time(&time);
    json_t *object =
        json_pack("{ss ss so so* so*}", "time", buffer_get_string(&time), "level",
                  LEVELS[entry->level].name, "message", create_printable_json(entry->message),
                  "hint", *entry->hint ? create_printable_json(entry->hint) : nullptr, "repeats",
                  entry->repeat_count ? json_integer((json_int_t)entry->repeat_count) : nullptr);
    AUTO(string) char *text = json_dumps(object, JSON_COMPACT);
    json_decref(object);
    if (!text)
        abort();
    buffer_append_string(out, text);
}

static bool write_entry(const struct log_entry *entry)
{
    AUTO(buffer) struct buffer line = {};
    bool is_journal = is_journal_stream();
    if (is_journal)
        buffer_printf(&line, "<%d>", LEVELS[entry->level].priority);
    if (logger.format == LOG_FORMAT_JSON)
        append_json_entry(&line, entry);
    else
        append_text_entry(&line, entry, is_journal);
    buffer_append_string(&line, "\n");
    return log_writer_write((struct bytes){line.data, line.size});
}

static void report_dropped_entries(void)
{
    if (logger.dropped_count == 0)
        return;
    AUTO(string)
    char *message = string_format("dropped %" PRIu64 " log entries: standard error was blocked",
                                  logger.dropped_count);
    if (write_entry(
            &(struct log_entry){.level = LOG_LEVEL_WARNING, .message = message, .hint = ""}))
        logger.dropped_count = 0;
}

static void emit_entry(const struct log_entry *entry)
{
    if (!write_entry(entry))
        logger.dropped_count++;
    else
        report_dropped_entries();
}

static int64_t get_monotonic_s(void)
{
    return clock_get_monotonic_us() / SECOND_US;
}

static void flush_repeats(void)
{
    pthread_mutex_lock(&logger.lock);
    log_dedup_flush(&logger.dedup);
    report_dropped_entries();
    pthread_mutex_unlock(&logger.lock);
}

void log_flush(void)
{
    flush_repeats();
    log_writer_flush();
}

static void register_exit_flush(void)
{
    atexit(log_flush);
}

static void submit_entry(const struct log_entry *entry)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (entry->level < logger.level)
        return;
    int saved_errno = errno;
    pthread_once(&once, register_exit_flush);
    pthread_mutex_lock(&logger.lock);
    if (entry->level == LOG_LEVEL_DEBUG)
        emit_entry(entry);
    else
        log_dedup_submit(&logger.dedup, entry, get_monotonic_s());
    pthread_mutex_unlock(&logger.lock);
    errno = saved_errno;
}

void log_configure(enum log_format format, enum log_level level)
{
    log_flush();
    logger.format = format;
    logger.level = level;
}

void log_enable_timestamps(void)
{
    logger.show_time = true;
}

void log_write(enum log_level level, const char *format, ...)
{
    if (level < logger.level)
        return;
    char message[MAX_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    if (length >= MAX_MESSAGE_BYTES)
        memcpy(message + sizeof(message) - sizeof("..."), "...", sizeof("..."));

    /* libpq ends its messages with a line feed. */
    for (size_t size = strlen(message); size > 0 && isspace((unsigned char)message[size - 1]);)
        message[--size] = '\0';
    submit_entry(&(struct log_entry){.level = level, .message = message, .hint = ""});
}

void log_diagnostic(enum log_level level, const struct error *err)
{
    submit_entry(&(struct log_entry){.level = level, .message = err->message, .hint = err->hint});
}

void log_diagnostics(const struct diagnostics *diagnostics)
{
    for (size_t i = 0; i < diagnostics->count; i++) {
        const struct error *diagnostic = &diagnostics->items[i];
        log_diagnostic(diagnostic->severity == SEVERITY_WARNING ? LOG_LEVEL_WARNING
                                                                : LOG_LEVEL_ERROR,
                       diagnostic);
    }
}

int log_fatal_error(const struct error *err)
{
    flush_repeats();
    log_diagnostic(LOG_LEVEL_ERROR, err);
    return (int)err->kind;
}

void log_emit_due_repeats(void)
{
    pthread_mutex_lock(&logger.lock);
    log_dedup_emit_due(&logger.dedup, get_monotonic_s());
    report_dropped_entries();
    pthread_mutex_unlock(&logger.lock);
}
