/* A trie over a character's bytes. In every server encoding, all of those are 0x80 or above. */
#include "walpost/protocol/charset.h"

static constexpr unsigned FIRST_NON_ASCII = 0x80;

struct trie_entry {
    uint32_t child_index; /* 0 unless more bytes follow */
    uint8_t utf8_size;    /* 0 unless a character ends here */
    char utf8[7];         /* EUC_JIS_2004 has characters of two code points */
};

struct trie_node {
    struct trie_entry entries[256 - FIRST_NON_ASCII];
};

struct charset {
    char *encoding;
    struct trie_node *nodes; /* the first is the root */
    uint32_t node_count;
};

static uint32_t add_node(struct charset *charset)
{
    charset->nodes =
        memory_resize(charset->nodes, charset->node_count + 1, sizeof(*charset->nodes));
    charset->nodes[charset->node_count] = (struct trie_node){};
    return charset->node_count++;
}

struct charset *charset_new(const char *encoding)
{
    struct charset *charset = memory_new(1, sizeof(*charset));
    charset->encoding = string_copy(encoding);
    add_node(charset);
    return charset;
}

void charset_free(struct charset *charset)
{
    if (!charset)
        return;
    free(charset->encoding);
    free(charset->nodes);
    free(charset);
}

static bool is_ascii(char byte)
{
    return (unsigned char)byte < FIRST_NON_ASCII;
}

static struct trie_entry *get_entry(const struct charset *charset, uint32_t node_index, char byte)
{
    return &charset->nodes[node_index].entries[(unsigned char)byte - FIRST_NON_ASCII];
}

bool charset_add_character(struct charset *charset, struct bytes stored, struct bytes utf8)
{
    uint32_t node_index = 0;
    for (size_t i = 0; i < stored.size && !is_ascii(stored.data[i]); i++) {
        struct trie_entry *entry = get_entry(charset, node_index, stored.data[i]);
        if (i + 1 == stored.size) {
            if (utf8.size == 0 || utf8.size > sizeof(entry->utf8))
                return false;
            memcpy(entry->utf8, utf8.data, utf8.size);
            entry->utf8_size = (uint8_t)utf8.size;
            return true;
        }
        uint32_t child_index = entry->child_index ? entry->child_index : add_node(charset);
        get_entry(charset, node_index, stored.data[i])->child_index = child_index;
        node_index = child_index;
    }
    return false;
}

static size_t count_leading_ascii(struct bytes text)
{
    size_t count = 0;
    while (count < text.size && is_ascii(text.data[count]))
        count++;
    return count;
}

/* Returns false if it appended U+FFFD in place of a character. */
static bool append_utf8(const struct charset *charset, struct bytes text, struct buffer *out)
{
    bool is_converted = true;
    for (const char *cursor = text.data, *end = text.data + text.size; cursor < end;) {
        size_t ascii_size = count_leading_ascii((struct bytes){cursor, (size_t)(end - cursor)});
        buffer_append(out, cursor, ascii_size);
        cursor += ascii_size;
        if (cursor == end)
            break;
        const struct trie_entry *entry = get_entry(charset, 0, *cursor++);
        while (entry->child_index && cursor < end && !is_ascii(*cursor))
            entry = get_entry(charset, entry->child_index, *cursor++);
        if (entry->utf8_size > 0)
            buffer_append(out, entry->utf8, entry->utf8_size);
        else
            buffer_append_string(out, "\uFFFD");
        is_converted &= entry->utf8_size > 0;
    }
    return is_converted;
}

const char *charset_convert_name(const struct charset *charset, const char *name,
                                 struct buffer *out)
{
    if (!charset)
        return name;
    out->size = 0;
    append_utf8(charset, bytes_from_string(name), out);
    return buffer_get_string(out);
}

void charset_convert_row(const struct charset *charset, struct row *row,
                         struct converted_row *storage)
{
    size_t column_count = row->relation->column_count;
    if (storage->value_capacity < column_count) {
        storage->values = memory_resize(storage->values, column_count, sizeof(struct bytes));
        storage->value_capacity = column_count;
    }
    storage->text.size = 0;
    for (size_t i = 0; i < column_count; i++) {
        struct bytes value = storage->values[i] = row->values[i];
        size_t offset = storage->text.size;
        if (count_leading_ascii(value) == value.size)
            continue;
        if (append_utf8(charset, value, &storage->text)) {
            storage->values[i] = (struct bytes){nullptr, storage->text.size - offset};
            continue;
        }
        storage->text.size = offset;
        storage->invalid_reason.size = 0;
        buffer_printf(&storage->invalid_reason,
                      "column \"%s\" has a character in encoding %s with no equivalent in UTF-8",
                      row->relation->columns[i].name, charset->encoding);
        row->invalid_reason = buffer_get_string(&storage->invalid_reason);
    }
    /* The converted values get their addresses now, since the buffer moves as it grows. */
    for (size_t i = 0, offset = 0; i < column_count; i++) {
        if (!storage->values[i].data && storage->values[i].size > 0) {
            storage->values[i].data = storage->text.data + offset;
            offset += storage->values[i].size;
        }
    }
    row->stored_values = row->values;
    row->values = storage->values;
}

void converted_row_deinit(struct converted_row *storage)
{
    buffer_deinit(&storage->text);
    buffer_deinit(&storage->invalid_reason);
    free(storage->values);
    *storage = (struct converted_row){};
}
