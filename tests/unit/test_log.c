#include "walpost/observability/log.h"
#include "walpost/observability/log_dedup.h"
#include "walpost/observability/printable.h"

#include <fcntl.h>
#include <jansson.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "unit.h"

#define TIME_SIZE (sizeof("2000-01-01T00:00:00.000Z ") - 1)

static const struct error SAMPLE_ERROR = {
    .kind = ERROR_SETUP, .message = "slot \"a\" is gone", .hint = "Run:\nwalpost init"};

static struct buffer output;
static int real_stderr;

static void start_capture_to(int fd, enum log_format format)
{
    log_configure(format, LOG_LEVEL_INFO);
    real_stderr = dup(STDERR_FILENO);
    assert_true(fd >= 0 && real_stderr >= 0);
    dup2(fd, STDERR_FILENO);
    close(fd);
}

static void start_capture(enum log_format format)
{
    start_capture_to(memfd_create("log", 0), format);
}

/* Ends the capture, with the counts of repeats written out. */
static char *finish_capture_from(int fd)
{
    assert_true(fd >= 0);
    log_configure(LOG_FORMAT_TEXT, LOG_LEVEL_INFO);
    dup2(real_stderr, STDERR_FILENO);
    close(real_stderr);
    lseek(fd, 0, SEEK_SET);
    for (ssize_t size; (size = read(fd, buffer_reserve(&output, 4096), 4096)) > 0;)
        output.size += (size_t)size;
    close(fd);
    return buffer_get_string(&output);
}

static char *finish_capture(void)
{
    return finish_capture_from(dup(STDERR_FILENO));
}

static int clear_output(void **)
{
    buffer_deinit(&output);
    return 0;
}

static void assert_lines(char *log, const char *expected)
{
    AUTO(buffer) struct buffer untimed = {};
    for (char *line; (line = strsep(&log, "\n")) && *line;) {
        assert_memory_equal(line + TIME_SIZE - 2, "Z ", 2);
        buffer_printf(&untimed, "%s\n", line + TIME_SIZE);
    }
    assert_string_equal(buffer_get_string(&untimed), expected);
}

static void unsafe_bytes_are_escaped_and_other_text_is_kept(void **)
{
    static const char *const cases[][2] = {
        {"a\t\"b\" \\ é € 😀", "a\t\"b\" \\ é € 😀"},
        {"a\r\nb\x1b[2J\x7f", "a\\x0d|b\\x1b[2J\\x7f"},
        {"\xc2\x85\xe2\x80\xa8", "\\xc2\\x85\\xe2\\x80\\xa8"}, /* other line breaks */
        {"\xc0\xaf\xe0\x80\xaf", "\\xc0\\xaf\\xe0\\x80\\xaf"}, /* overlong */
        {"\xed\xa0\x80", "\\xed\\xa0\\x80"},                   /* a surrogate */
        {"\xf4\x90\x80\x80\xff", "\\xf4\\x90\\x80\\x80\\xff"}, /* past Unicode */
        {"\xe2\x82", "\\xe2\\x82"},                            /* truncated */
    };
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        output.size = 0;
        printable_append_string(&output, cases[i][0], "|");
        assert_string_equal(buffer_get_string(&output), cases[i][1]);
    }
}

static void *read_to_end(void *fd)
{
    for (ssize_t size; (size = read(*(int *)fd, buffer_reserve(&output, 4096), 4096)) > 0;)
        output.size += (size_t)size;
    return nullptr;
}

static void entries_are_dropped_and_counted_while_the_reader_is_blocked(void **)
{
    constexpr int entry_count = 1000;
    int pipe_fds[2];
    assert_int_equal(pipe(pipe_fds), 0);
    start_capture_to(pipe_fds[1], LOG_FORMAT_TEXT);
    for (int i = 0; i < entry_count; i++)
        log_info("entry %d:%3000s", i, "x");
    pthread_t reader;
    pthread_create(&reader, nullptr, read_to_end, &pipe_fds[0]);
    log_flush();
    log_flush(); /* the count may not have fitted the queue at the first call */
    dup2(real_stderr, STDERR_FILENO);
    close(real_stderr);
    pthread_join(reader, nullptr);
    close(pipe_fds[0]);

    long written_count = 0;
    long dropped_count = 0;
    char *log = buffer_get_string(&output);
    for (char *line; (line = strsep(&log, "\n"));) {
        const char *report = strstr(line, "warning: dropped ");
        written_count += strstr(line, "info: entry ") != nullptr;
        dropped_count += report ? strtol(report + strlen("warning: dropped "), nullptr, 10) : 0;
    }
    assert_true(dropped_count > entry_count / 2);
    assert_int_equal(written_count + dropped_count, entry_count);
}

static void text_has_one_line_per_entry(void **)
{
    start_capture(LOG_FORMAT_TEXT);
    log_debug("below the level");
    log_info("topic \"%s\"", "a\nerror: forged");
    log_warning("from libpq\n");
    int code = log_fatal_error(&SAMPLE_ERROR);
    assert_lines(finish_capture(), "info: topic \"a\\nerror: forged\"\nwarning: from libpq\n"
                                   "error: slot \"a\" is gone; hint: Run:\\nwalpost init\n");
    assert_int_equal(code, 78);
}

static void a_long_message_is_truncated(void **)
{
    start_capture(LOG_FORMAT_TEXT);
    log_info("%0100000d", 1);
    char *log = finish_capture();
    assert_in_range(output.size, 4000, 4200);
    assert_string_equal(log + output.size - 5, "0...\n");
}

static void a_terminal_gets_no_time_and_the_hint_below(void **)
{
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    assert_int_equal(unlockpt(master), 0);
    start_capture_to(open(ptsname(master), O_RDWR | O_NOCTTY), LOG_FORMAT_TEXT);
    log_info("created");
    log_fatal_error(&SAMPLE_ERROR);
    assert_string_equal(finish_capture_from(master), "created\r\nerror: slot \"a\" is gone\r\n"
                                                     "  hint: Run:\r\n        walpost init\r\n");
}

static void the_journal_gets_priorities(void **)
{
    start_capture(LOG_FORMAT_TEXT);
    struct stat file;
    fstat(STDERR_FILENO, &file);
    AUTO(string) char *stream = string_format("%lu:%lu", file.st_dev, file.st_ino);
    setenv("JOURNAL_STREAM", stream, 1);
    log_info("up");
    log_warning("down");
    unsetenv("JOURNAL_STREAM");
    assert_string_equal(finish_capture(), "<6>up\n<4>warning: down\n");
}

static void json_has_the_hint_and_the_count(void **)
{
    start_capture(LOG_FORMAT_JSON);
    for (int i = 0; i < LOG_DEDUP_BURST + 2; i++)
        log_warning("\"}\n\xff");
    log_fatal_error(&SAMPLE_ERROR);
    char *log = finish_capture();
    assert_non_null(strstr(log, "Z\",\"level\":\"warning\",\"message\":\"\\\"}\\n\\\\xff\"}\n"));
    assert_non_null(strstr(log, "xff\",\"repeats\":2}\n"));
    assert_string_equal(strstr(log, "\"level\":\"error\""),
                        "\"level\":\"error\",\"message\":\"slot \\\"a\\\" is gone\","
                        "\"hint\":\"Run:\\nwalpost init\"}\n");
}

static void *write_random_bytes(void *context)
{
    unsigned *seed = context;
    for (int i = 0; i < 200; i++) {
        char text[40] = "";
        for (size_t at = 0; at < sizeof(text) - 1; at++)
            text[at] = (char)(1 + rand_r(seed) % 255);
        log_info("%s", text);
    }
    return nullptr;
}

static void any_bytes_from_many_threads_give_whole_json_lines(void **)
{
    unsigned seeds[] = {1, 2, 3, 4};
    pthread_t threads[ARRAY_LENGTH(seeds)];
    start_capture(LOG_FORMAT_JSON);
    for (size_t i = 0; i < ARRAY_LENGTH(seeds); i++)
        pthread_create(&threads[i], nullptr, write_random_bytes, &seeds[i]);
    for (size_t i = 0; i < ARRAY_LENGTH(seeds); i++)
        pthread_join(threads[i], nullptr);

    int line_count = 0;
    for (char *log = finish_capture(), *line; (line = strsep(&log, "\n")) && *line; line_count++) {
        json_t *object = json_loads(line, 0, nullptr);
        assert_int_equal(json_object_size(object), 3);
        json_decref(object);
    }
    assert_int_equal(line_count, 800);
}

static void record_entry(const struct log_entry *entry)
{
    buffer_printf(&output, "%s%.0d ", entry->message, (int)entry->repeat_count);
}

static void submit_warning(struct log_dedup *dedup, const char *message, int64_t now_s)
{
    log_dedup_submit(dedup, &(struct log_entry){LOG_LEVEL_WARNING, message, "", 0}, now_s);
}

static void alternating_repeats_are_emitted_once_per_interval_with_their_count(void **)
{
    struct log_dedup dedup = {.emit = record_entry};
    for (int64_t now_s = 0; now_s < 130; now_s++) {
        submit_warning(&dedup, "a", now_s);
        submit_warning(&dedup, "b", now_s);
    }
    assert_string_equal(buffer_get_string(&output), "a b a b a b a57 b57 a60 b60 ");
    output.size = 0;
    log_dedup_emit_due(&dedup, 180);
    submit_warning(&dedup, "a", 240);
    log_dedup_flush(&dedup);
    assert_string_equal(buffer_get_string(&output), "a10 b10 a ");
}

static void only_durations_may_differ_in_a_repeat(void **)
{
    struct log_dedup dedup = {.emit = record_entry};
    const char *messages[] = {"1:0ms", "1:7ms", "1:12ms", "1:345ms", "1:9s", "2:0ms", "1:"};
    for (size_t i = 0; i < ARRAY_LENGTH(messages); i++)
        submit_warning(&dedup, messages[i], 0);
    log_dedup_flush(&dedup);
    assert_string_equal(buffer_get_string(&output), "1:0ms 1:7ms 1:12ms 2:0ms 1: 1:0ms2 ");
}

static void a_repeat_count_survives_many_other_messages(void **)
{
    struct log_dedup dedup = {.emit = record_entry};
    for (int i = 0; i < LOG_DEDUP_BURST + 5; i++)
        submit_warning(&dedup, "a", 0);
    for (int i = 0; i < LOG_DEDUP_CAPACITY; i++) {
        AUTO(string) char *other = string_format("other%d", i);
        submit_warning(&dedup, other, 0);
    }
    assert_non_null(strstr(buffer_get_string(&output), " a5 "));
    log_dedup_flush(&dedup);
}

#define TEST(name) cmocka_unit_test_teardown(name, clear_output)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(unsafe_bytes_are_escaped_and_other_text_is_kept),
        TEST(text_has_one_line_per_entry),
        TEST(entries_are_dropped_and_counted_while_the_reader_is_blocked),
        TEST(a_long_message_is_truncated),
        TEST(a_terminal_gets_no_time_and_the_hint_below),
        TEST(the_journal_gets_priorities),
        TEST(json_has_the_hint_and_the_count),
        TEST(any_bytes_from_many_threads_give_whole_json_lines),
        TEST(alternating_repeats_are_emitted_once_per_interval_with_their_count),
        TEST(only_durations_may_differ_in_a_repeat),
        TEST(a_repeat_count_survives_many_other_messages),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
