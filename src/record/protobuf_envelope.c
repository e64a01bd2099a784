/* Packs an event with protobuf-c, in one pass and with no allocation. */
#include "walpost/record/protobuf_envelope.h"

#include "event.pb-c.h"

static constexpr int FORMAT_VERSION = 1;

/* Upper bounds on the tags, lengths and numbers of an Event and of one Header. */
static constexpr int EVENT_OVERHEAD_BYTES = 128;
static constexpr int HEADER_OVERHEAD_BYTES = 24;

typedef Walpost__Event__V1__Header header_t;

/* protobuf-c only reads these bytes, though its type does not say so. */
static ProtobufCBinaryData to_binary_data(struct bytes bytes)
{
    union {
        const char *readonly;
        uint8_t *writable;
    } data = {.readonly = bytes.data};
    return (ProtobufCBinaryData){bytes.size, data.writable};
}

/* The caller has reserved enough of `storage`, so earlier results stay valid. */
static char *append_terminated(struct buffer *storage, struct bytes text)
{
    char *start = storage->data + storage->size;
    buffer_append(storage, text.data, text.size);
    buffer_append(storage, "", 1);
    return start;
}

static header_t **build_header_list(const struct header *headers, size_t count,
                                    struct buffer *storage, struct scratch *scratch)
{
    header_t *items =
        (void *)buffer_reserve(scratch_acquire_buffer(scratch), count * sizeof(header_t));
    header_t **list =
        (void *)buffer_reserve(scratch_acquire_buffer(scratch), count * sizeof(header_t *));
    for (size_t i = 0; i < count; i++) {
        walpost__event__v1__header__init(&items[i]);
        items[i].name = append_terminated(storage, headers[i].name);
        items[i].value = to_binary_data(headers[i].value);
        if (headers[i].value.data)
            items[i].nullable_value_case = WALPOST__EVENT__V1__HEADER__NULLABLE_VALUE_VALUE;
        list[i] = &items[i];
    }
    return list;
}

bool protobuf_envelope_wrap(const struct routing_context *context,
                            const struct role_fields *role_fields,
                            const struct event_attributes *attributes, size_t builtin_header_count,
                            struct record *record)
{
    Walpost__Event__V1__Event event;
    walpost__event__v1__event__init(&event);
    const size_t field_indexes[] = {role_fields->id, role_fields->aggregate_type, role_fields->key,
                                    role_fields->type};
    char **const strings[] = {&event.id, &event.aggregate_type, &event.aggregate_id,
                              &event.event_type};
    struct bytes values[ARRAY_LENGTH(field_indexes)];
    size_t max_size = EVENT_OVERHEAD_BYTES + attributes->content_type.size;
    for (size_t i = 0; i < ARRAY_LENGTH(field_indexes); i++) {
        if (!routing_context_get_utf8(context, field_indexes[i], &values[i]))
            return false;
        if (values[i].size > 0 && memchr(values[i].data, '\0', values[i].size))
            return field_report_invalid_value(&context->fields[field_indexes[i]], "has a NUL",
                                              context->err);
        max_size += values[i].size;
    }
    for (size_t i = builtin_header_count; i < record->header_count; i++)
        max_size +=
            HEADER_OVERHEAD_BYTES + record->headers[i].name.size + record->headers[i].value.size;

    struct buffer *storage = scratch_acquire_buffer(context->scratch);
    buffer_reserve(storage, max_size);
    for (size_t i = 0; i < ARRAY_LENGTH(field_indexes); i++)
        *strings[i] = append_terminated(storage, values[i]);
    event.version = FORMAT_VERSION;
    event.content_type = append_terminated(storage, attributes->content_type);
    event.commit_time_us = context->row->commit_time_us;
    event.payload = to_binary_data(record->value);
    if (record->value.data)
        event.nullable_payload_case = WALPOST__EVENT__V1__EVENT__NULLABLE_PAYLOAD_PAYLOAD;

    Walpost__Event__V1__Position position = WALPOST__EVENT__V1__POSITION__INIT;
    position.commit_lsn = context->row->position.lsn;
    position.ordinal = context->row->position.ordinal;
    event.position = position.commit_lsn ? &position : nullptr;
    event.n_headers = record->header_count - builtin_header_count;
    if (event.n_headers > 0)
        event.headers = build_header_list(record->headers + builtin_header_count, event.n_headers,
                                          storage, context->scratch);

    struct buffer *out = scratch_acquire_buffer(context->scratch);
    uint8_t *packed = (uint8_t *)buffer_reserve(out, max_size + record->value.size);
    out->size = walpost__event__v1__event__pack(&event, packed);
    record->value = scratch_get_bytes(out);
    return true;
}
