/* `walpost dead-letters list`. It never prints a row's column values. */
#include "walpost/cli/commands/dead_letters.h"
#include "walpost/observability/log.h"
#include "walpost/observability/printable.h"
#include "walpost/record/datetime.h"
#include "walpost/record/field.h"

#include <jansson.h>
#include <stdio.h>

static void set_string_member(json_t *object, const char *name, struct bytes text)
{
    AUTO(buffer) struct buffer escaped = {};
    printable_append_bytes(&escaped, text, " ");
    json_object_set_new(object, name,
                        text.data ? json_string(buffer_get_string(&escaped)) : json_null());
}

static void set_row_members(json_t *object, const struct row *row)
{
    const struct relation *relation = row->relation;
    AUTO(string) char *table = string_format("%s.%s", relation->schema, relation->name);
    AUTO(string) char *position = string_format(POSITION_FORMAT, POSITION_ARGS(row->position));
    AUTO(buffer) struct buffer committed = {};
    instant_format(&committed, instant_from_us(row->commit_time_us), 0);
    size_t size = 0;
    for (size_t i = 0; i < relation->column_count; i++)
        size += row->values[i].size;
    set_string_member(object, "table",
                      bytes_from_string(relation_is_message(relation) ? nullptr : table));
    if (relation_is_message(relation))
        set_string_member(object, "prefix", bytes_from_string(relation->name));
    set_string_member(object, "position",
                      bytes_from_string(row->position.lsn ? position : nullptr));
    set_string_member(
        object, "committed",
        bytes_from_string(row->commit_time_us ? buffer_get_string(&committed) : nullptr));
    json_object_set_new(object, "bytes", json_integer((json_int_t)size));
}

static const char *get_string_member(const json_t *object, const char *name)
{
    return json_string_value(json_object_get(object, name));
}

static void print_text(const json_t *object, bool is_readable)
{
    const char *id = get_string_member(object, "id"),
               *committed = get_string_member(object, "committed");
    if (is_readable) {
        printf("event %s", id ? id : "with no id");
        if (get_string_member(object, "table"))
            printf(" in %s", get_string_member(object, "table"));
        else
            printf(" in a logical message with prefix %s", get_string_member(object, "prefix"));
        if (committed)
            printf(", committed %s", committed);
    }
    printf("%s %s\n  name:   %s\n",
           is_readable ? "\n  reason:" : "unreadable:", get_string_member(object, "reason"),
           get_string_member(object, "name"));
}

/* If `dead_letter` is NULL, `failure` is the reason. */
static void print_dead_letter(const struct config *config, const struct dead_letter_entry *entry,
                              const struct dead_letter *dead_letter, const struct error *failure)
{
    json_t *object = json_object();
    set_string_member(object, "id",
                      dead_letter ? dead_letter->event_id : bytes_from_string(nullptr));
    set_string_member(object, "reason",
                      bytes_from_string(dead_letter ? dead_letter->reason : failure->message));
    json_object_set_new(object, "readable", json_boolean(dead_letter));
    if (dead_letter)
        set_row_members(object, dead_letter->row);
    set_string_member(object, "origin", dead_letter_get_relay_id(entry->name));
    set_string_member(object, "name", entry->name);
    if (config->command.json) {
        json_dumpf(object, stdout, JSON_COMPACT);
        putchar('\n');
    } else {
        print_text(object, dead_letter != nullptr);
    }
    json_decref(object);
}

int dead_letters_list(const struct config *config, struct dead_letter_store *store,
                      const struct dead_letter_selection *selection)
{
    size_t printed_count = 0;
    struct error err;
    for (size_t i = 0; i < selection->count; i++) {
        const struct dead_letter_entry *entry = selection->entries[i];
        if (entry->is_partially_deleted)
            continue;
        AUTO(dead_letter)
        struct dead_letter *dead_letter = dead_letter_store_read(store, entry, &err);
        if (!dead_letter && err.kind != ERROR_BAD_EVENT)
            return log_fatal_error(&err);
        print_dead_letter(config, entry, dead_letter, &err);
        printed_count++;
    }
    if (printed_count == 0 && !config->command.json)
        puts("no dead letters");
    return 0;
}
