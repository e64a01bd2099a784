/* Selects dead letters: those that the arguments name, or else all of this relay's. */
#include "walpost/cli/commands/dead_letters.h"
#include "walpost/observability/log.h"
#include "walpost/observability/printable.h"

#include <libpq-fe.h>
#include <uthash.h>

/* A relay id is walpost/SYSTEM/DATABASE/SLOT. Any other sender's id also ends in /SLOT. */
#define RELAY_ID_PREFIX "walpost/"

static bool has_relay_prefix(struct bytes relay_id)
{
    return relay_id.size > strlen(RELAY_ID_PREFIX) &&
           memcmp(relay_id.data, RELAY_ID_PREFIX, strlen(RELAY_ID_PREFIX)) == 0;
}

char *dead_letters_get_database(const char *relay_id)
{
    const char *start = has_relay_prefix(bytes_from_string(relay_id))
                            ? strchr(relay_id + strlen(RELAY_ID_PREFIX), '/')
                            : nullptr;
    const char *end = strrchr(relay_id, '/');
    return start && start < end ? string_format("%.*s", (int)(end - start - 1), start + 1)
                                : nullptr;
}

/* The suffix of this relay's id that the flags determine without a connection. */
static char *build_relay_id_suffix(const struct config *config)
{
    PQconninfoOption *options =
        PQconninfoParse(config->postgres.conninfo ? config->postgres.conninfo : "", nullptr);
    const char *database = getenv("PGDATABASE");
    for (const PQconninfoOption *option = options; option && option->keyword; option++)
        if (strcmp(option->keyword, "dbname") == 0 && option->val)
            database = option->val;
    char *suffix = database ? string_format("/%s/%s", database, config->postgres.slot)
                            : string_format("/%s", config->postgres.slot);
    PQconninfoFree(options);
    return suffix;
}

/* Relays may share the topic, and one relay's flags would misroute another's events. */
static bool matches_relay_id(struct bytes relay_id, const char *suffix)
{
    struct bytes expected_suffix =
        bytes_from_string(has_relay_prefix(relay_id) ? suffix : strrchr(suffix, '/'));
    return relay_id.size >= expected_suffix.size &&
           memcmp(relay_id.data + relay_id.size - expected_suffix.size, expected_suffix.data,
                  expected_suffix.size) == 0;
}

static bool select_by_relay_id(const struct config *config, const struct dead_letter_store *store,
                               struct dead_letter_selection *selection, struct error *err)
{
    AUTO(string) char *suffix = build_relay_id_suffix(config);
    size_t count;
    const struct dead_letter_entry *entries = dead_letter_store_get_entries(store, &count);
    struct bytes first_relay_id = {};
    for (size_t i = 0; i < count; i++) {
        struct bytes relay_id = dead_letter_get_relay_id(entries[i].name);
        if (!matches_relay_id(relay_id, suffix))
            continue;
        if (has_relay_prefix(relay_id) && first_relay_id.data &&
            !bytes_equal(relay_id, first_relay_id)) {
            error_write(err, ERROR_USAGE,
                        "two relays left dead letters for slot \"%s\": %.*s and %.*s",
                        config->postgres.slot, (int)first_relay_id.size, first_relay_id.data,
                        (int)relay_id.size, relay_id.data);
            return error_set_hint(
                err, "Pass the relay id that these flags belong to, instead of an event id.");
        }
        first_relay_id = has_relay_prefix(relay_id) ? relay_id : first_relay_id;
        selection->entries[selection->count++] = &entries[i];
    }
    if (selection->count < count)
        log_info("skipping %zu dead letters of other slots or databases", count - selection->count);
    return true;
}

/* An argument after the subcommand. */
struct selector {
    bool is_matched;
    UT_hash_handle hh;
};

static struct selector *find_selector(struct selector *selectors, struct bytes text)
{
    struct selector *selector;
    HASH_FIND(hh, selectors, text.data, (unsigned)text.size, selector);
    return selector;
}

/* Whether some argument equals `text`, either raw or escaped as `list` prints it. */
static bool match_selector(struct selector *selectors, struct bytes text)
{
    if (text.size == 0)
        return false;
    AUTO(buffer) struct buffer escaped = {};
    printable_append_bytes(&escaped, text, " ");
    struct selector *exact_match = find_selector(selectors, text);
    struct selector *escaped_match =
        find_selector(selectors, bytes_from_string(buffer_get_string(&escaped)));
    if (exact_match)
        exact_match->is_matched = true;
    if (escaped_match)
        escaped_match->is_matched = true;
    return exact_match || escaped_match;
}

static bool select_by_arguments(const struct config *config, struct dead_letter_store *store,
                                bool include_other_relays, struct dead_letter_selection *selection,
                                struct error *err)
{
    const struct string_list *arguments = &config->command.arguments;
    AUTO(string) char *suffix = build_relay_id_suffix(config);
    struct selector *selector_storage = memory_new(arguments->count, sizeof(*selector_storage)),
                    *selectors = nullptr;
    for (size_t i = 1; i < arguments->count; i++) {
        struct bytes text = bytes_from_string(arguments->items[i]);
        if (!find_selector(selectors, text))
            HASH_ADD_KEYPTR(hh, selectors, text.data, (unsigned)text.size, &selector_storage[i]);
    }
    size_t count;
    const struct dead_letter_entry *entries = dead_letter_store_get_entries(store, &count);
    bool is_reachable = true;
    for (size_t i = 0; i < count && is_reachable; i++) {
        struct bytes relay_id = dead_letter_get_relay_id(entries[i].name);
        bool is_selected = match_selector(selectors, entries[i].name);
        is_selected |= match_selector(selectors, relay_id);
        if (include_other_relays || matches_relay_id(relay_id, suffix)) {
            AUTO(dead_letter)
            struct dead_letter *dead_letter = dead_letter_store_read(store, &entries[i], err);
            is_reachable = dead_letter || err->kind == ERROR_BAD_EVENT;
            is_selected |= dead_letter && match_selector(selectors, dead_letter->event_id);
        }
        if (is_selected)
            selection->entries[selection->count++] = &entries[i];
    }
    /* Not a failure: an earlier attempt may have deleted it. */
    for (const struct selector *selector = selectors; selector && is_reachable;
         selector = selector->hh.next)
        if (!selector->is_matched)
            log_warning("slot \"%s\" has no dead letter \"%s\"", config->postgres.slot,
                        arguments->items[selector - selector_storage]);
    HASH_CLEAR(hh, selectors);
    free(selector_storage);
    return is_reachable;
}

bool dead_letters_select(const struct config *config, struct dead_letter_store *store,
                         bool include_other_relays, struct dead_letter_selection *selection,
                         struct error *err)
{
    size_t count;
    const struct dead_letter_entry *entries = dead_letter_store_get_entries(store, &count);
    *selection = (struct dead_letter_selection){.entries = memory_new(count, sizeof(void *))};
    if (config->command.arguments.count > 1)
        return select_by_arguments(config, store, include_other_relays, selection, err);
    if (!include_other_relays)
        return select_by_relay_id(config, store, selection, err);
    for (size_t i = 0; i < count; i++)
        selection->entries[selection->count++] = &entries[i];
    return true;
}
