/* Converts Postgres's text output to the formats that Debezium produces. */
#include "walpost/record/datetime.h"
#include "walpost/record/field.h"

#include <openssl/evp.h>
#include <stdckdint.h>

bool integer_parse(struct bytes text, int64_t *number)
{
    bool is_negative = text.size > 0 && text.data[0] == '-';
    *number = 0;
    for (size_t i = is_negative; i < text.size; i++) {
        int digit = text.data[i] - '0';
        if (digit < 0 || digit > 9 || ckd_mul(number, *number, 10) ||
            ckd_add(number, *number, is_negative ? -digit : digit))
            return false;
    }
    return text.size > (size_t)is_negative;
}

void integer_format(struct buffer *out, int64_t number)
{
    char digits[sizeof "-9223372036854775808"];
    char *cursor = digits + sizeof digits;
    uint64_t remainder = number < 0 ? 0 - (uint64_t)number : (uint64_t)number;
    do
        *--cursor = (char)('0' + remainder % 10);
    while (remainder /= 10);
    if (number < 0)
        *--cursor = '-';
    buffer_append(out, cursor, (size_t)(digits + sizeof digits - cursor));
}

static void write_hex(struct buffer *out, uint32_t number, char separator)
{
    char *cursor = buffer_reserve(out, sizeof "FFFFFFFF/");
    for (int shift = (31 - __builtin_clz(number | 1)) / 4 * 4; shift >= 0; shift -= 4)
        *cursor++ = "0123456789ABCDEF"[number >> shift & 0xF];
    *cursor++ = separator;
    out->size = (size_t)(cursor - out->data);
}

void position_format(struct buffer *out, struct position position)
{
    write_hex(out, (uint32_t)(position.lsn >> 32), '/');
    write_hex(out, (uint32_t)position.lsn, ':');
    integer_format(out, (int64_t)position.ordinal);
}

static bool is_hex_bytea(struct bytes value)
{
    return value.size >= 2 && value.size % 2 == 0 && value.data[0] == '\\' && value.data[1] == 'x';
}

/* Letters have bit 6 set, and count from 1 in their low bits. */
static inline unsigned decode_hex_byte(const char *cursor)
{
    unsigned high = (unsigned char)cursor[0];
    unsigned low = (unsigned char)cursor[1];
    return ((high + 9 * (high >> 6)) & 0xF) << 4 | ((low + 9 * (low >> 6)) & 0xF);
}

/* Writes `hex.size / 2` bytes to `destination`. */
static void decode_hex(char *destination, struct bytes hex)
{
    size_t count = hex.size / 2;
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        typedef uint16_t pairs_t __attribute__((vector_size(16)));
        typedef uint8_t octets_t __attribute__((vector_size(8)));
        pairs_t pairs;
        memcpy(&pairs, hex.data + 2 * i, sizeof pairs);
        pairs = ((pairs & 0x0F0F) + (pairs >> 6 & 0x0101) * 9) & 0x0F0F;
        pairs = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? pairs << 4 | pairs >> 8
                                                          : pairs >> 4 | pairs;
        octets_t octets = __builtin_convertvector(pairs, octets_t);
        memcpy(destination + i, &octets, sizeof octets);
    }
    for (; i < count; i++)
        destination[i] = (char)decode_hex_byte(hex.data + 2 * i);
}

static void write_base64(struct buffer *out, struct bytes hex)
{
    char chunk[3 * 1024]; /* a multiple of 3, so that only the last chunk is padded */
    while (hex.size > 0) {
        size_t count = hex.size / 2 < sizeof chunk ? hex.size / 2 : sizeof chunk;
        decode_hex(chunk, (struct bytes){hex.data, 2 * count});
        /* EVP_EncodeBlock also writes a NUL. */
        char *destination = buffer_reserve(out, (count + 2) / 3 * 4 + 1);
        out->size += (size_t)EVP_EncodeBlock((unsigned char *)destination,
                                             (const unsigned char *)chunk, (int)count);
        hex = (struct bytes){hex.data + 2 * count, hex.size - 2 * count};
    }
}

/* Java prints the same shortest digits as Postgres, with an exponent outside 0.001 to 10^7. */
static bool write_float(struct buffer *out, struct bytes value)
{
    char digits[32];
    size_t count = 0;
    int64_t decimal_exponent = 0; /* the number is 0.DIGITS times ten to this power */
    int64_t exponent = 0;
    bool in_fraction = false;
    for (size_t i = 0; i < value.size; i++) {
        char next = value.data[i];
        if (next == 'e') {
            i += i + 1 < value.size && value.data[i + 1] == '+' ? 2 : 1;
            if (!integer_parse((struct bytes){value.data + i, value.size - i}, &exponent))
                return false;
            break;
        }
        if (next == '.') {
            in_fraction = true;
        } else if (next < '0' || next > '9') {
            buffer_append(out, &next, 1);
        } else if (next == '0' && count == 0) {
            decimal_exponent -= in_fraction;
        } else if (count < sizeof digits) {
            digits[count++] = next;
            decimal_exponent += !in_fraction;
        }
    }
    if (count == 0) {
        buffer_append_string(out, memchr(value.data, '0', value.size) ? "0.0" : "");
        return true;
    }
    while (count > 1 && digits[count - 1] == '0')
        count--;
    decimal_exponent += exponent % 1000;

    bool is_decimal_notation = decimal_exponent > -3 && decimal_exponent < 8;
    int64_t integer_digit_count = is_decimal_notation ? decimal_exponent : 1;
    for (int64_t i = integer_digit_count > 0 ? 0 : integer_digit_count - 1;
         i < (int64_t)count || i <= integer_digit_count; i++) {
        buffer_append_string(out, i == integer_digit_count ? "." : "");
        buffer_append(out, i >= 0 && i < (int64_t)count ? &digits[i] : "0", 1);
    }
    if (!is_decimal_notation)
        buffer_printf(out, "E%d", (int)decimal_exponent - 1);
    return true;
}

/* A column's default may be finer than its precision, to which Postgres rounds only the values. */
static int get_required_precision(struct instant instant, int min_precision)
{
    int digits = 6;
    for (int64_t remainder = instant.time_us; digits > min_precision && remainder % 10 == 0;
         remainder /= 10)
        digits--;
    return digits;
}

static bool write_instant(const struct field *field, struct bytes value, struct buffer *out)
{
    bool is_infinity = bytes_equal(value, bytes_from_string("infinity"));
    if (is_infinity || bytes_equal(value, bytes_from_string("-infinity"))) {
        /* In milliseconds, Debezium passes on the JDBC driver's sentinel values. */
        if (field->kind == FIELD_TIMESTAMP && field->precision <= 3)
            integer_format(out, is_infinity ? INT64_C(9223372036825200000)
                                            : -INT64_C(9223372036832400000));
        else if (field->kind == FIELD_TIMESTAMP)
            integer_format(out, is_infinity ? INT64_MAX : INT64_MIN);
        else
            buffer_append(out, value.data, value.size);
        return true;
    }
    struct instant instant;
    if (!instant_parse(value, &instant))
        return false;
    if (field->kind == FIELD_TIMESTAMPTZ) {
        instant_format(out, instant, get_required_precision(instant, field->precision));
        return true;
    }
    int64_t count = instant.days;
    if (field->kind == FIELD_TIMESTAMP &&
        !instant_to_units(instant, field->precision <= 3 ? 1000 : 1, &count))
        return false;
    integer_format(out, count);
    return true;
}

static bool write_time(const struct field *field, struct bytes value, struct buffer *out)
{
    int64_t time_us = 0;
    if (!time_of_day_parse(value, &time_us))
        return false;
    if (field->kind == FIELD_TIMETZ)
        time_of_day_format(out, time_us);
    else
        integer_format(out, field->precision <= 3 ? time_us / 1000 : time_us);
    return true;
}

bool field_format_value(const struct field *field, struct bytes value, struct buffer *out,
                        struct error *err)
{
    switch (field->kind) {
    case FIELD_BOOLEAN:
        buffer_append_string(out, value.size > 0 && value.data[0] == 't' ? "true" : "false");
        return true;
    case FIELD_BYTEA:
        if (!is_hex_bytea(value))
            return field_report_invalid_value(field, "is not bytea in hex", err);
        write_base64(out, (struct bytes){value.data + 2, value.size - 2});
        return true;
    case FIELD_TIMESTAMP:
    case FIELD_TIMESTAMPTZ:
    case FIELD_DATE:
        return write_instant(field, value, out) ||
               field_report_invalid_value(field, "has a time that does not fit in 64 bits", err);
    case FIELD_TIME:
    case FIELD_TIMETZ:
        return write_time(field, value, out) ||
               field_report_invalid_value(field, "is not a time of day", err);
    case FIELD_FLOAT:
        return write_float(out, value) || field_report_invalid_value(field, "is not a number", err);
    default:
        buffer_append(out, value.data, value.size);
        return true;
    }
}

bool field_get_bytes(const struct field *field, const struct row *row, struct scratch *scratch,
                     struct bytes *bytes, struct error *err)
{
    struct bytes value = field_get_value(field, row);
    if (field->kind != FIELD_BYTEA || !is_hex_bytea(value))
        return field_get_text(field, row, scratch, bytes, err);
    struct buffer *out = scratch_acquire_buffer(scratch);
    struct bytes hex = {value.data + 2, value.size - 2};
    decode_hex(buffer_reserve(out, hex.size / 2), hex);
    out->size = hex.size / 2;
    *bytes = scratch_get_bytes(out);
    return true;
}
