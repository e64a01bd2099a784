/* Formats the next baseline, as JSON text or as an SQL expression that computes it. */
#include "walpost/postgres/baseline.h"
#include "walpost/postgres/baseline/json.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/util/buffer.h"

static const char RECORD_BASELINE_SQL[] = {
#embed "../queries/record_baseline.sql"
    , 0};

static const char TABLE_OID_SQL[] = {
#embed "../queries/table_oid.sql"
    , 0};

static char *format_json(const json_t *json)
{
    return json_dumps(json, JSON_COMPACT | JSON_SORT_KEYS);
}

/* The stored text if it equals `next`, since Postgres formats JSON differently from jansson. */
static char *format_successor(const struct baseline *baseline, const json_t *next)
{
    json_auto_t *stored = baseline_json_parse(baseline->stored);
    return json_equal(next, stored) ? string_copy(baseline->stored) : format_json(next);
}

/* The recorded tables that are not in --table, for as long as the slot may have their events. */
static json_t *collect_retired_tables(const struct baseline *baseline,
                                      const struct catalog *catalog)
{
    json_t *retired = json_object();
    const char *oid;
    json_t *entry;
    json_object_foreach(baseline_json_get_tables(baseline->reference), oid, entry)
    {
        bool is_consumed =
            baseline_entry_is_retired(entry) &&
            catalog->slot.confirmed_lsn >
                lsn_parse(baseline_json_get_string(entry, "retired_lsn")) &&
            !baseline_entry_is_published(baseline_json_get_entry(baseline->current, oid));
        if (baseline_is_oid_listed(baseline, oid) || is_consumed ||
            baseline_is_oid_omitted(baseline, oid, entry))
            continue;
        json_t *copy = json_copy(entry);
        if (!baseline_entry_is_retired(copy))
            json_object_set_new(copy, "retired_lsn",
                                json_sprintf(LSN_FORMAT, LSN_ARGS(catalog->server.wal_end)));
        json_object_set_new(retired, oid, copy);
    }
    return retired;
}

static void set_recording_time(json_t *baseline, const struct catalog *catalog)
{
    json_object_set_new(baseline, "recorded_at", json_integer(catalog->server.time_s));
    json_object_set_new(baseline, "confirmed_flush_lsn",
                        json_sprintf(LSN_FORMAT, LSN_ARGS(catalog->slot.confirmed_lsn)));
}

char *baseline_format_refreshed(const struct baseline *baseline, const struct catalog *catalog)
{
    json_t *tables = collect_retired_tables(baseline, catalog);
    const char *oid;
    json_t *entry;
    json_object_foreach(baseline_json_get_tables(baseline->current), oid, entry)
    {
        if (baseline_is_oid_listed(baseline, oid))
            json_object_set(tables, oid, entry);
    }

    json_auto_t *next = json_copy(baseline->reference ? baseline->reference : baseline->current);
    json_object_set_new(next, "tables", tables);
    if (!json_equal(next, baseline->reference))
        set_recording_time(next, catalog);
    return format_successor(baseline, next);
}

char *baseline_format_unchanged(const struct baseline *baseline, const char *gap)
{
    if (!baseline->reference)
        return nullptr;
    json_auto_t *next = json_copy(baseline->reference);
    if (gap && !baseline_get_gap(baseline))
        json_object_set_new(next, "gap", json_string(gap));
    return format_successor(baseline, next);
}

char *baseline_format_exchange_sql(const char *expected, const char *replacement)
{
    AUTO(string) char *before = expected ? pg_quote_literal(expected) : string_copy("NULL");
    AUTO(string) char *after = pg_quote_literal(replacement);
    return string_format("CASE WHEN stored IS NOT DISTINCT FROM %s THEN %s ELSE stored END", before,
                         after);
}

static char *format_json_literal(const json_t *json)
{
    AUTO(string) char *text = format_json(json);
    return pg_quote_literal(text);
}

/* By name, since the same transaction may create the tables. */
static char *format_listed_oids_sql(const struct catalog *catalog)
{
    struct buffer sql = {};
    buffer_append_string(&sql, "ARRAY[");
    for (size_t i = 0; i < catalog->table_count; i++) {
        AUTO(string) char *name = pg_quote_literal(catalog->tables[i].name);
        AUTO(string) char *schema = pg_quote_literal(catalog->tables[i].schema);
        AUTO(string)
        char *oid = sql_template_expand(TABLE_OID_SQL, {"name", name}, {"schema", schema});
        buffer_printf(&sql, "%s%s", i > 0 ? ", " : "", oid);
    }
    buffer_append_string(&sql, "]::oid[]");
    return buffer_take_string(&sql);
}

char *baseline_format_record_sql(const struct config *config, const struct catalog *catalog,
                                 const struct baseline *baseline, bool resets,
                                 const struct string_list *unsent_tables)
{
    json_auto_t *members = json_object();
    if (config->postgres.message_prefix)
        json_object_set_new(members, "messages", json_string(config->postgres.message_prefix));
    json_auto_t *unsent = json_array();
    for (size_t i = 0; i < unsent_tables->count; i++)
        json_array_append_new(unsent, json_string(unsent_tables->items[i]));
    if (unsent_tables->count > 0)
        json_object_set(members, "unsent", unsent);
    json_auto_t *retired = json_pack("{so}", "tables", collect_retired_tables(baseline, catalog));

    AUTO(string) char *oids = format_listed_oids_sql(catalog);
    AUTO(string) char *query = baseline_build_query(config, catalog, oids);
    AUTO(string) char *added = format_json_literal(members);
    AUTO(string) char *retired_literal = format_json_literal(retired);
    AUTO(string) char *slot = pg_quote_literal(config->postgres.slot);
    bool keeps_stored = !resets && (baseline->reference || !baseline->stored);
    return sql_template_expand(RECORD_BASELINE_SQL, {"slot", slot}, {"added", added},
                               {"generation", resets ? BASELINE_NEW_GENERATION_SQL : "'{}'"},
                               {"kept", keeps_stored ? "stored" : retired_literal},
                               {"baseline_query", query});
}
