/*
 * Each sequence of member names and types is a relation. Relations are cached, so a message costs
 * one pass over its text even if its layout differs from the previous message's.
 */
#include "walpost/record/logical_message.h"

#include "walpost/record/field.h"
#include "walpost/record/json_members.h"
#include "walpost/record/json_text.h"
#include "walpost/util/utf8.h"

#include <endian.h>
#include <uthash.h>
#include <uuid/uuid.h>

static constexpr int MAX_MEMBERS = 1600; /* as many as a table's columns */
static constexpr size_t MAX_CACHE_BYTES = (size_t)8 << 20;

struct message_layout {
    char *signature; /* for each member: its type code, its name and a NUL */
    struct relation *relation;
    size_t id_index;
    UT_hash_handle hh;
};

struct logical_message_parser {
    const char *id_column;
    struct relation *malformed_relation; /* its one column is the whole content */
    struct message_layout *layouts;
    size_t cache_bytes;

    struct buffer signature;
    struct buffer strings;
    struct buffer invalid_reason;
    struct bytes values[MAX_MEMBERS + 1];
    size_t value_count;
    char derived_id[UUID_STR_LEN];
};

static const char type_codes[] = "tjbin";
static const uint32_t type_oids[] = {PG_TYPE_TEXT, PG_TYPE_JSON, PG_TYPE_BOOLEAN, PG_TYPE_BIGINT,
                                     PG_TYPE_NUMERIC};

struct logical_message_parser *logical_message_parser_new(const struct record_options *options,
                                                          const char *prefix)
{
    struct logical_message_parser *parser = memory_new(1, sizeof *parser);
    parser->id_column = options->id_column;
    parser->malformed_relation = relation_new("", prefix);
    relation_add_column(parser->malformed_relation, "content", PG_TYPE_TEXT, -1);
    return parser;
}

static void clear_layout_cache(struct logical_message_parser *parser)
{
    struct message_layout *layout = parser->layouts;
    HASH_CLEAR(hh, parser->layouts);
    while (layout) {
        struct message_layout *next = layout->hh.next;
        relation_free(layout->relation);
        free(layout->signature);
        free(layout);
        layout = next;
    }
    parser->cache_bytes = 0;
}

void logical_message_parser_free(struct logical_message_parser *parser)
{
    if (!parser)
        return;
    clear_layout_cache(parser);
    relation_free(parser->malformed_relation);
    buffer_deinit(&parser->signature);
    buffer_deinit(&parser->strings);
    buffer_deinit(&parser->invalid_reason);
    free(parser);
}

/* Converts `value` from JSON to column text. Returns its type code, or 0 if it is invalid. */
static char read_value(struct logical_message_parser *parser, struct bytes *value)
{
    int64_t number = 0;
    switch (value->data[0]) {
    case '"':
        *value = json_text_unquote(&parser->strings, *value);
        return value->data ? 't' : 0;
    case 'n':
        *value = (struct bytes){};
        return 't';
    case '{':
    case '[':
        return 'j';
    case 't':
    case 'f':
        return 'b';
    default:
        return integer_parse(*value, &number) ? 'i' : 'n';
    }
}

/* Sets the parser's values and signature. Returns why `content` is invalid, or nullptr. */
static const char *read_members(struct logical_message_parser *parser, struct bytes content)
{
    parser->value_count = parser->signature.size = parser->strings.size = 0;
    buffer_reserve(&parser->strings, content.size);
    buffer_reserve(&parser->signature, 0);
    struct json_member_iterator members = json_members_begin(content);
    struct bytes name;
    struct bytes value;
    while (json_members_read_next(&members, &name, &value)) {
        if (parser->value_count == MAX_MEMBERS)
            return "has more than 1600 members";
        name = json_text_unquote(&parser->strings, name);
        char type_code = read_value(parser, &value);
        if (!name.data || !type_code)
            return "has half of a surrogate pair";
        if (memchr(name.data, '\0', name.size))
            return "has a NUL in a member's name";
        buffer_append(&parser->signature, &type_code, 1);
        buffer_append(&parser->signature, name.data, name.size);
        buffer_append(&parser->signature, "", 1);
        parser->values[parser->value_count++] = value;
    }
    if (members.invalid_reason && !utf8_is_valid(content))
        return "is not UTF-8: emit it as convert_to(content, 'UTF8')";
    return members.invalid_reason;
}

static struct message_layout *add_layout(struct logical_message_parser *parser)
{
    const struct buffer *signature = &parser->signature;
    if (parser->cache_bytes > MAX_CACHE_BYTES)
        clear_layout_cache(parser);
    parser->cache_bytes += 2 * signature->size + 128 * (parser->value_count + 8);

    struct message_layout *layout = memory_new(1, sizeof *layout);
    layout->signature =
        memcpy(memory_new(signature->size + 1, 1), signature->data, signature->size);
    layout->relation = relation_new("", parser->malformed_relation->name);
    for (const char *cursor = layout->signature; *cursor; cursor += strlen(cursor) + 1)
        relation_add_column(layout->relation, cursor + 1,
                            type_oids[strchr(type_codes, *cursor) - type_codes], -1);

    /* If two members match, the router reports the ambiguity. */
    struct error ignored_error;
    struct field id;
    if (field_resolve(&id, layout->relation, parser->id_column, "", PRESENCE_OPTIONAL,
                      &ignored_error) &&
        !id.column) {
        id.column_index = parser->value_count;
        relation_add_column(layout->relation, parser->id_column, PG_TYPE_UUID, -1);
    }
    layout->id_index = id.column_index;
    HASH_ADD_KEYPTR(hh, parser->layouts, layout->signature, (unsigned)signature->size, layout);
    return layout;
}

/* Two clusters can reach the same position, so the UUID also hashes the commit time and xid. */
static struct bytes derive_id(struct logical_message_parser *parser, const struct row *row)
{
    static const uuid_t uuid_namespace = {0x6b, 0x1f, 0x3c, 0x52, 0x9a, 0x47, 0x4e, 0x0d,
                                          0xb8, 0x65, 0x27, 0xd1, 0xc4, 0x90, 0x7e, 0xa3};
    const uint64_t name[] = {htobe64(row->position.lsn), htobe64(row->position.ordinal),
                             htobe64((uint64_t)row->commit_time_us), htobe64(row->xid)};
    uuid_t id;
    uuid_generate_sha1(id, uuid_namespace, (const char *)name, sizeof name);
    uuid_unparse_lower(id, parser->derived_id);
    return (struct bytes){parser->derived_id, UUID_STR_LEN - 1};
}

void logical_message_parse(struct logical_message_parser *parser, struct bytes content,
                           struct row *row)
{
    content.data = content.data ? content.data : "";
    row->values = parser->values;
    row->invalid_reason = read_members(parser, content);
    if (row->invalid_reason) {
        parser->invalid_reason.size = 0;
        buffer_printf(&parser->invalid_reason, "the message's content %s", row->invalid_reason);
        row->invalid_reason = buffer_get_string(&parser->invalid_reason);
        row->relation = parser->malformed_relation;
        parser->values[0] = content;
        return;
    }

    struct message_layout *layout = nullptr;
    HASH_FIND(hh, parser->layouts, parser->signature.data, (unsigned)parser->signature.size,
              layout);
    if (!layout)
        layout = add_layout(parser);
    row->relation = layout->relation;
    if (layout->id_index == parser->value_count || !parser->values[layout->id_index].data)
        parser->values[layout->id_index] = derive_id(parser, row);
}
