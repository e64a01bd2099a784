/*
 * Parses and formats dates and times. strptime and strftime cannot handle BC dates, years above
 * 9999, fractions or offsets in seconds, so only the calendar arithmetic is the C library's.
 */
#include "walpost/record/datetime.h"

#include <stdckdint.h>
#include <time.h>

static constexpr int64_t SECOND_US = 1'000'000;
static constexpr int64_t DAY_SECONDS = 86'400;
static constexpr int TM_BASE_YEAR = 1900;
/* Dates are converted at noon: under a right/ time zone, glibc applies leap seconds even to UTC. */
static constexpr int NOON_HOUR = 12;

/* After a mismatch `failed` stays set and numbers parse as 0, so the caller checks only once. */
struct time_parser {
    const char *cursor;
    const char *end;
    bool failed;
};

static bool accept_char(struct time_parser *parser, char expected)
{
    if (parser->cursor == parser->end || *parser->cursor != expected)
        return false;
    parser->cursor++;
    return true;
}

static void expect_char(struct time_parser *parser, char expected)
{
    parser->failed |= !accept_char(parser, expected);
}

static bool is_at_digit(const struct time_parser *parser)
{
    return parser->cursor < parser->end && *parser->cursor >= '0' && *parser->cursor <= '9';
}

static int64_t parse_number(struct time_parser *parser, int min_digits, int max_digits,
                            int64_t max_value)
{
    int64_t value = 0;
    int digits = 0;
    for (; digits < max_digits && is_at_digit(parser); digits++)
        value = value * 10 + (*parser->cursor++ - '0');
    parser->failed |= digits < min_digits || value > max_value;
    return parser->failed ? 0 : value;
}

static int64_t parse_zone_offset_us(struct time_parser *parser)
{
    int64_t sign = accept_char(parser, '+') ? 1 : accept_char(parser, '-') ? -1 : 0;
    if (sign == 0) {
        accept_char(parser, 'Z');
        return 0;
    }
    int64_t seconds = parse_number(parser, 2, 2, 23) * 3600;
    if (accept_char(parser, ':') || is_at_digit(parser))
        seconds += parse_number(parser, 2, 2, 59) * 60;
    if (accept_char(parser, ':'))
        seconds += parse_number(parser, 2, 2, 59);
    return sign * seconds * SECOND_US;
}

static int64_t parse_time_us(struct time_parser *parser)
{
    int64_t seconds = parse_number(parser, 2, 2, 24) * 3600;
    expect_char(parser, ':');
    seconds += parse_number(parser, 2, 2, 59) * 60;
    expect_char(parser, ':');
    seconds += parse_number(parser, 2, 2, 60);

    int64_t time_us = seconds * SECOND_US;
    if (accept_char(parser, '.')) {
        parser->failed |= !is_at_digit(parser);
        for (int64_t unit = SECOND_US / 10; is_at_digit(parser); unit /= 10)
            time_us += (*parser->cursor++ - '0') * unit;
    }
    return time_us - parse_zone_offset_us(parser);
}

static int64_t floor_divide(int64_t value, int64_t divisor)
{
    return value / divisor - (value % divisor < 0);
}

/* Sets `days` to the days since 1970. Returns false if the date does not exist. */
static bool convert_date_to_days(int64_t year, int64_t month, int64_t day, int64_t *days)
{
    struct tm date = {.tm_year = (int)year - TM_BASE_YEAR,
                      .tm_mon = (int)month - 1,
                      .tm_mday = (int)day,
                      .tm_hour = NOON_HOUR};
    *days = floor_divide(timegm(&date), DAY_SECONDS);
    /* timegm normalises a day or month that is out of range. */
    return date.tm_mon == month - 1 && date.tm_mday == day;
}

bool instant_parse(struct bytes text, struct instant *instant)
{
    struct time_parser parser = {.cursor = text.data, .end = text.data + text.size};
    int64_t year = parse_number(&parser, 4, 7, INT32_MAX);
    expect_char(&parser, '-');
    int64_t month = parse_number(&parser, 2, 2, 12);
    expect_char(&parser, '-');
    int64_t day = parse_number(&parser, 2, 2, 31);
    if (parser.end - parser.cursor >= 3 && memcmp(parser.end - 3, " BC", 3) == 0) {
        parser.end -= 3;
        year = 1 - year;
    }
    int64_t time_us =
        accept_char(&parser, ' ') || accept_char(&parser, 'T') ? parse_time_us(&parser) : 0;

    int64_t days;
    if (parser.failed || parser.cursor != parser.end ||
        !convert_date_to_days(year, month, day, &days))
        return false;
    *instant = instant_from_us(time_us);
    instant->days += days;
    return true;
}

bool time_of_day_parse(struct bytes text, int64_t *time_us)
{
    struct time_parser parser = {.cursor = text.data, .end = text.data + text.size};
    *time_us = parse_time_us(&parser);
    return !parser.failed && parser.cursor == parser.end;
}

struct instant instant_from_us(int64_t unix_time_us)
{
    int64_t remainder = unix_time_us % DAY_US;
    return (struct instant){.days = floor_divide(unix_time_us, DAY_US),
                            .time_us = remainder < 0 ? remainder + DAY_US : remainder};
}

bool instant_to_units(struct instant instant, int64_t unit_us, int64_t *count)
{
    return !ckd_mul(count, instant.days, DAY_US / unit_us) &&
           !ckd_add(count, *count, instant.time_us / unit_us);
}

static char *write_digits(char *cursor, int64_t value, int width)
{
    uint32_t remainder = (uint32_t)value;
    for (int i = width - 1; i >= 0; i--, remainder /= 10)
        cursor[i] = (char)('0' + remainder % 10);
    return cursor + width;
}

static void write_time(struct buffer *out, int64_t time_us, int precision)
{
    int64_t seconds = time_us / SECOND_US;
    char *cursor = buffer_reserve(out, sizeof "00:00:00.000000Z");
    cursor = write_digits(cursor, seconds / 3600, 2);
    *cursor++ = ':';
    cursor = write_digits(cursor, seconds / 60 % 60, 2);
    *cursor++ = ':';
    cursor = write_digits(cursor, seconds % 60, 2);
    if (precision > 0) {
        *cursor++ = '.';
        write_digits(cursor, time_us % SECOND_US, 6);
        cursor += precision;
    }
    *cursor++ = 'Z';
    out->size = (size_t)(cursor - out->data);
}

void instant_format(struct buffer *out, struct instant instant, int precision)
{
    struct tm date = {};
    gmtime_r(&(time_t){instant.days * DAY_SECONDS + NOON_HOUR * 3600}, &date);
    int64_t year = date.tm_year + TM_BASE_YEAR;

    char *cursor = buffer_reserve(out, sizeof "+0000000-00-00T");
    if (year < 0 || year > 9999)
        *cursor++ = year < 0 ? '-' : '+';
    year = llabs(year);
    cursor = write_digits(cursor, year, 4 + (year > 9999) + (year > 99999) + (year > 999999));
    *cursor++ = '-';
    cursor = write_digits(cursor, date.tm_mon + 1, 2);
    *cursor++ = '-';
    cursor = write_digits(cursor, date.tm_mday, 2);
    *cursor++ = 'T';
    out->size = (size_t)(cursor - out->data);
    write_time(out, instant.time_us, precision);
}

void time_of_day_format(struct buffer *out, int64_t time_us)
{
    time_us = instant_from_us(time_us).time_us;
    int digits = 6;
    for (int64_t remainder = time_us; digits > 0 && remainder % 10 == 0; remainder /= 10)
        digits--;
    write_time(out, time_us, digits);
}
