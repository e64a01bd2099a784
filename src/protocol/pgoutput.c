/* One function reads each message type. Each returns false if the message is invalid. */
#include "walpost/protocol/pgoutput.h"

#include "walpost/protocol/pg_type.h"
#include "walpost/protocol/replication_message.h"
#include "walpost/util/byte_reader.h"

#include <uthash.h>

static constexpr int MAX_COLUMNS = 1664; /* Postgres's own limit */

struct table_entry {
    struct pgoutput_table table;
    UT_hash_handle hh;
};

struct domain_entry {
    uint32_t oid;
    uint32_t base_type_oid;
    UT_hash_handle hh;
};

struct pgoutput {
    struct table_entry *tables;
    struct domain_entry *domains;
    bool in_transaction;
    struct row current_row; /* the open transaction, at its latest ordinal */
    const struct charset *charset;
    struct converted_row converted_row;
    struct buffer converted_name;
    struct bytes values[MAX_COLUMNS];
};

struct pgoutput *pgoutput_new(void)
{
    return memory_new(1, sizeof(struct pgoutput));
}

void pgoutput_free(struct pgoutput *decoder)
{
    if (!decoder)
        return;
    struct table_entry *table = decoder->tables;
    HASH_CLEAR(hh, decoder->tables);
    for (struct table_entry *next; table; table = next) {
        next = table->hh.next;
        relation_free(table->table.relation);
        free(table);
    }
    struct domain_entry *domain = decoder->domains;
    HASH_CLEAR(hh, decoder->domains);
    for (struct domain_entry *next; domain; domain = next) {
        next = domain->hh.next;
        free(domain);
    }
    converted_row_deinit(&decoder->converted_row);
    buffer_deinit(&decoder->converted_name);
    free(decoder);
}

void pgoutput_set_charset(struct pgoutput *decoder, const struct charset *charset)
{
    decoder->charset = charset;
}

/* Valid until the next call. */
static const char *read_name(struct pgoutput *decoder, struct byte_reader *reader)
{
    return charset_convert_name(decoder->charset, byte_reader_read_string(reader),
                                &decoder->converted_name);
}

bool pgoutput_is_in_transaction(const struct pgoutput *decoder)
{
    return decoder->in_transaction;
}

static bool read_begin(struct pgoutput *decoder, struct byte_reader *reader,
                       struct pgoutput_message *out)
{
    decoder->current_row.position = (struct position){.lsn = byte_reader_read_u64(reader)};
    decoder->current_row.commit_time_us = pg_time_to_unix_us(byte_reader_read_u64(reader));
    decoder->current_row.xid = byte_reader_read_u32(reader);
    out->kind = PGOUTPUT_BEGIN;
    out->row = decoder->current_row;
    bool is_nested = decoder->in_transaction;
    decoder->in_transaction = true;
    return !is_nested;
}

static bool read_commit(struct pgoutput *decoder, struct byte_reader *reader,
                        struct pgoutput_message *out)
{
    uint8_t flags = byte_reader_read_u8(reader);
    lsn_t commit_lsn = byte_reader_read_u64(reader);
    out->end_lsn = byte_reader_read_u64(reader);
    byte_reader_read_u64(reader); /* the time, as in Begin */
    out->kind = PGOUTPUT_COMMIT;
    bool was_in_transaction = decoder->in_transaction;
    decoder->in_transaction = false;
    return was_in_transaction && flags == 0 && commit_lsn == decoder->current_row.position.lsn &&
           out->end_lsn > commit_lsn;
}

/* A Type message identifies a domain's base type by name only. */
static bool read_type(struct pgoutput *decoder, struct byte_reader *reader)
{
    uint32_t oid = byte_reader_read_u32(reader);
    bool is_built_in = byte_reader_read_string(reader)[0] == '\0';
    uint32_t base_type_oid = pg_type_find_oid(byte_reader_read_string(reader));
    if (!is_built_in || base_type_oid == 0)
        return true;
    struct domain_entry *domain;
    HASH_FIND_INT(decoder->domains, &oid, domain);
    if (!domain) {
        domain = memory_new(1, sizeof(*domain));
        domain->oid = oid;
        HASH_ADD_INT(decoder->domains, oid, domain);
    }
    domain->base_type_oid = base_type_oid;
    return true;
}

static struct table_entry *find_table(const struct pgoutput *decoder, uint32_t oid)
{
    struct table_entry *entry;
    HASH_FIND_INT(decoder->tables, &oid, entry);
    return entry;
}

static bool read_relation(struct pgoutput *decoder, struct byte_reader *reader)
{
    struct pgoutput_table table = {.oid = byte_reader_read_u32(reader)};
    AUTO(string) char *schema = string_copy(read_name(decoder, reader));
    const char *name = read_name(decoder, reader);
    byte_reader_read_u8(reader); /* replica identity */
    uint16_t column_count = byte_reader_read_u16(reader);
    if (column_count > MAX_COLUMNS)
        return false;

    table.relation = relation_new(schema[0] ? schema : "pg_catalog", name);
    for (; column_count > 0 && !reader->failed; column_count--) {
        byte_reader_read_u8(reader); /* whether it is part of the key */
        const char *column = read_name(decoder, reader);
        uint32_t type = byte_reader_read_u32(reader);
        int32_t modifier = (int32_t)byte_reader_read_u32(reader);
        struct domain_entry *domain;
        HASH_FIND_INT(decoder->domains, &type, domain);
        table.has_domains |= domain != nullptr;
        struct column *column_entry = relation_add_column(
            table.relation, column, domain ? domain->base_type_oid : type, modifier);
        column_entry->declared_type_oid = type;
    }

    struct table_entry *entry = find_table(decoder, table.oid);
    if (!entry) {
        entry = memory_new(1, sizeof(*entry));
        entry->table.oid = table.oid;
        HASH_ADD_INT(decoder->tables, table.oid, entry);
    }
    relation_free(entry->table.relation);
    entry->table = table;
    return true;
}

static bool read_values(struct pgoutput *decoder, struct byte_reader *reader, struct row *row)
{
    uint8_t tag = byte_reader_read_u8(reader);
    uint16_t column_count = byte_reader_read_u16(reader);
    if (tag != 'N' || column_count != row->relation->column_count)
        return false;
    for (uint16_t i = 0; i < column_count; i++) {
        uint8_t kind = byte_reader_read_u8(reader);
        decoder->values[i] = (struct bytes){};
        if (kind == 't')
            decoder->values[i] = byte_reader_read_bytes(reader, byte_reader_read_u32(reader));
        else if (kind == 'u')
            row->invalid_reason = "Postgres left a TOASTed value out of the insert";
        else if (kind != 'n')
            return false;
    }
    row->values = decoder->values;
    if (decoder->charset && !reader->failed)
        charset_convert_row(decoder->charset, row, &decoder->converted_row);
    return true;
}

static bool skip_remaining(struct byte_reader *reader)
{
    byte_reader_read_bytes(reader, reader->remaining);
    return true;
}

static bool read_insert(struct pgoutput *decoder, struct byte_reader *reader,
                        struct pgoutput_message *out)
{
    struct table_entry *entry = find_table(decoder, byte_reader_read_u32(reader));
    if (!entry || !decoder->in_transaction)
        return false;
    decoder->current_row.position.ordinal++;
    if (entry->table.role == TABLE_OTHER)
        return skip_remaining(reader);
    out->kind = PGOUTPUT_INSERT;
    out->table = &entry->table;
    out->row = decoder->current_row;
    out->row.relation = entry->table.relation;
    return read_values(decoder, reader, &out->row);
}

static bool read_message(struct pgoutput *decoder, struct byte_reader *reader,
                         struct pgoutput_message *out)
{
    uint8_t transactional = byte_reader_read_u8(reader);
    byte_reader_read_u64(reader); /* its own LSN */
    out->prefix = read_name(decoder, reader);
    out->content = byte_reader_read_bytes(reader, byte_reader_read_u32(reader));
    if (transactional == 0) {
        out->kind = PGOUTPUT_NON_TRANSACTIONAL_MESSAGE;
        return true;
    }
    decoder->current_row.position.ordinal++;
    out->kind = PGOUTPUT_LOGICAL_MESSAGE;
    out->row = decoder->current_row;
    return transactional == 1 && decoder->in_transaction;
}

static bool read_body(struct pgoutput *decoder, uint8_t tag, struct byte_reader *reader,
                      struct pgoutput_message *out)
{
    switch (tag) {
    case 'B':
        return read_begin(decoder, reader, out);
    case 'C':
        return read_commit(decoder, reader, out);
    case 'Y':
        return read_type(decoder, reader);
    case 'R':
        return read_relation(decoder, reader);
    case 'I':
        return read_insert(decoder, reader, out);
    case 'M':
        return read_message(decoder, reader, out);
    case 'U': /* update */
    case 'D': /* delete */
    case 'T': /* truncate */
    case 'O': /* origin */
        return skip_remaining(reader);
    default:
        return false;
    }
}

bool pgoutput_decode(struct pgoutput *decoder, struct bytes message, struct pgoutput_message *out,
                     struct error *err)
{
    struct byte_reader reader = byte_reader_from_bytes(message);
    out->kind = PGOUTPUT_NONE;
    uint8_t tag = byte_reader_read_u8(&reader);
    if (!read_body(decoder, tag, &reader, out) || !byte_reader_is_at_end(&reader))
        return error_set(err, ERROR_UNAVAILABLE,
                         "Postgres sent a malformed or misplaced pgoutput message of type 0x%02x",
                         tag);
    return true;
}
