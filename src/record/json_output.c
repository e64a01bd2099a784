/* The JSON lines of `walpost tail`. The encoding of a record is lossless. */
#include "walpost/record/json_output.h"

#include "walpost/record/datetime.h"
#include "walpost/record/json_text.h"

/* A JSON string, null, or {"hex": "..."} for bytes that are not UTF-8. */
static void append_bytes(struct buffer *out, struct bytes bytes)
{
    if (!bytes.data) {
        buffer_append_string(out, "null");
    } else if (!json_text_quote(out, bytes)) {
        buffer_append_string(out, "{\"hex\":\"");
        for (size_t i = 0; i < bytes.size; i++) {
            unsigned char next = (unsigned char)bytes.data[i];
            const char *digits = "0123456789abcdef";
            buffer_append(out, (char[]){digits[next >> 4], digits[next & 0xF]}, 2);
        }
        buffer_append_string(out, "\"}");
    }
}

static void append_member(struct buffer *out, const char *name, struct bytes bytes)
{
    buffer_printf(out, ",\"%s\":", name);
    append_bytes(out, bytes);
}

static void append_record(struct buffer *out, const struct record *record)
{
    append_member(out, "topic", record->topic);
    if (record->partition >= 0)
        buffer_printf(out, ",\"partition\":%" PRId32, record->partition);
    if (record->timestamp_ms != 0)
        buffer_printf(out, ",\"timestamp\":%" PRId64, record->timestamp_ms);
    append_member(out, "key", record->key);
    buffer_append_string(out, ",\"headers\":[");
    for (size_t i = 0; i < record->header_count; i++) {
        buffer_append_string(out, i > 0 ? ",[" : "[");
        append_bytes(out, record->headers[i].name);
        buffer_append_string(out, ",");
        append_bytes(out, record->headers[i].value);
        buffer_append_string(out, "]");
    }
    buffer_append_string(out, "]");
    append_member(out, "value", record->value);
}

void json_output_format_event(struct buffer *out, const struct row *row, struct bytes event_id,
                              const struct record *record, const char *invalid_reason)
{
    buffer_printf(out, "{\"position\":\"" POSITION_FORMAT "\",\"commit_time\":\"",
                  POSITION_ARGS(row->position));
    instant_format(out, instant_from_us(row->commit_time_us), 6);
    buffer_append_string(out, "\"");
    append_member(out, "id", event_id);
    if (record)
        append_record(out, record);
    else
        append_member(out, "bad_event", bytes_from_string(invalid_reason));
    buffer_append_string(out, "}\n");
}
