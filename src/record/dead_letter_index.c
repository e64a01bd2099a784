/* The result is the same whether or not Kafka has compacted the topic. */
#include "walpost/record/dead_letter_index.h"

#include "walpost/record/dead_letter.h"
#include "walpost/util/buffer.h"

#include <uthash.h>

struct key_entry {
    UT_hash_handle hh;
    struct dead_letter_key parsed;
    int64_t offset;
    bool is_live;
    size_t key_size;
    char key[];
};

struct dead_letter_index {
    struct key_entry *keys;
    struct dead_letter_entry *dead_letters;
    size_t dead_letter_count;
};

struct dead_letter_index *dead_letter_index_new(void)
{
    return memory_new(1, sizeof(struct dead_letter_index));
}

void dead_letter_index_free(struct dead_letter_index *index)
{
    if (!index)
        return;
    struct key_entry *entry = index->keys;
    HASH_CLEAR(hh, index->keys);
    while (entry) {
        struct key_entry *next = entry->hh.next;
        free(entry);
        entry = next;
    }
    for (size_t i = 0; i < index->dead_letter_count; i++)
        free(index->dead_letters[i].chunks);
    free(index->dead_letters);
    free(index);
}

void dead_letter_index_add_record(struct dead_letter_index *index, struct bytes key, int64_t offset,
                                  bool is_tombstone)
{
    if (!key.data)
        return;
    struct key_entry *entry;
    HASH_FIND(hh, index->keys, key.data, (unsigned)key.size, entry);
    if (!entry) {
        entry = memory_new(1, sizeof(*entry) + key.size + 1);
        memcpy(entry->key, key.data, key.size);
        entry->key_size = key.size;
        entry->parsed = dead_letter_parse_key((struct bytes){entry->key, key.size});
        HASH_ADD_KEYPTR(hh, index->keys, entry->key, (unsigned)key.size, entry);
    }
    entry->offset = offset;
    entry->is_live = !is_tombstone;
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_name_and_chunk_set(const void *left, const void *right)
{
    const struct dead_letter_key *a = &(*(struct key_entry *const *)left)->parsed;
    const struct dead_letter_key *b = &(*(struct key_entry *const *)right)->parsed;
    int order = COMPARE(a->name.size, b->name.size);
    order = order ? order : memcmp(a->name.data, b->name.data, a->name.size);
    order = order ? order : COMPARE(a->chunk_set_id, b->chunk_set_id);
    return order ? order : COMPARE(a->chunk_count, b->chunk_count);
}

static int compare_chunk_offsets(const void *left, const void *right)
{
    const struct dead_letter_chunk *a = left;
    const struct dead_letter_chunk *b = right;
    return COMPARE(a->offset, b->offset);
}

static int compare_entry_offsets(const void *left, const void *right)
{
    const struct dead_letter_entry *a = left;
    const struct dead_letter_entry *b = right;
    return compare_chunk_offsets(a->chunks, b->chunks);
}

/* Returns the first entry of the most recently written complete chunk set, or nullptr. */
static struct key_entry **find_complete_chunk_set(struct key_entry **entries, size_t count)
{
    struct key_entry **latest = nullptr;
    for (size_t start = 0, end = 0; start < count; start = end) {
        size_t live_count = 0;
        for (; end < count && compare_name_and_chunk_set(&entries[start], &entries[end]) == 0;
             end++)
            live_count += entries[end]->is_live;
        if (live_count == entries[start]->parsed.chunk_count &&
            (!latest || entries[start]->offset > (*latest)->offset))
            latest = &entries[start];
    }
    return latest;
}

/* `entries` are all the keys of one name. The result has no chunks if all are tombstones. */
static struct dead_letter_entry build_entry(struct key_entry **entries, size_t count)
{
    struct key_entry **complete_set = find_complete_chunk_set(entries, count);
    struct dead_letter_entry dead_letter = {
        .name = entries[0]->parsed.name,
        .chunks = memory_new(count, sizeof(struct dead_letter_chunk)),
        .complete_chunk_count = complete_set ? (*complete_set)->parsed.chunk_count : 0,
    };
    size_t complete_index = 0;
    size_t other_index = dead_letter.complete_chunk_count;
    int64_t last_written_offset = -1;
    int64_t last_deleted_offset = -1;
    for (size_t i = 0; i < count; i++) {
        const struct key_entry *entry = entries[i];
        int64_t *last = entry->is_live ? &last_written_offset : &last_deleted_offset;
        *last = entry->offset > *last ? entry->offset : *last;
        if (!entry->is_live)
            continue;
        bool in_complete_set =
            complete_set && compare_name_and_chunk_set(complete_set, &entries[i]) == 0;
        dead_letter.chunks[in_complete_set ? complete_index++ : other_index++] =
            (struct dead_letter_chunk){.key = {entry->key, entry->key_size},
                                       .offset = entry->offset,
                                       .number = entry->parsed.chunk_number};
    }
    dead_letter.chunk_count = other_index;
    dead_letter.is_partially_deleted = !complete_set && last_deleted_offset > last_written_offset;
    qsort(dead_letter.chunks, dead_letter.complete_chunk_count, sizeof(*dead_letter.chunks),
          compare_chunk_offsets);
    return dead_letter;
}

const struct dead_letter_entry *dead_letter_index_finish(struct dead_letter_index *index,
                                                         size_t *count)
{
    size_t key_count = HASH_COUNT(index->keys);
    struct key_entry **sorted = memory_new(key_count, sizeof(void *));
    size_t end = 0;
    for (struct key_entry *entry = index->keys; entry; entry = entry->hh.next)
        sorted[end++] = entry;
    qsort(sorted, key_count, sizeof(void *), compare_name_and_chunk_set);

    index->dead_letters = memory_new(key_count, sizeof(*index->dead_letters));
    for (size_t start = 0; start < key_count; start = end) {
        end = start + 1;
        while (end < key_count && bytes_equal(sorted[start]->parsed.name, sorted[end]->parsed.name))
            end++;
        struct dead_letter_entry dead_letter = build_entry(sorted + start, end - start);
        if (dead_letter.chunk_count > 0)
            index->dead_letters[index->dead_letter_count++] = dead_letter;
        else
            free(dead_letter.chunks);
    }
    free(sorted);
    qsort(index->dead_letters, index->dead_letter_count, sizeof(*index->dead_letters),
          compare_entry_offsets);
    *count = index->dead_letter_count;
    return index->dead_letters;
}
