/* Reads the stored and the current baseline, and looks up tables in them. */
#include "walpost/postgres/baseline.h"

#include "walpost/postgres/baseline/json.h"
#include "walpost/postgres/publication_comment.h"
#include "walpost/postgres/sql_template.h"

static const char BASELINE_SQL[] = {
#embed "queries/baseline.sql"
    , 0};

char *baseline_build_query(const struct config *config, const struct catalog *catalog,
                           const char *table_oids)
{
    AUTO(string) char *publication = pg_quote_literal(config->postgres.publication);
    return sql_template_expand(
        BASELINE_SQL, {"publication", publication},
        {"schema_members", catalog_get_schema_members_sql(catalog->server.version)},
        {"table_oids", table_oids});
}

static void add_oids(const json_t *baseline, json_t *oid_set)
{
    json_object_update(oid_set, baseline_json_get_tables(baseline));
}

static char *format_oid_set(json_t *oid_set)
{
    uint32_t *oids = memory_new(json_object_size(oid_set), sizeof *oids);
    size_t count = 0;
    for (void *next = json_object_iter(oid_set); next; next = json_object_iter_next(oid_set, next))
        oids[count++] = (uint32_t)strtoul(json_object_iter_key(next), nullptr, 10);
    char *sql = sql_format_oid_array(oids, count);
    free(oids);
    return sql;
}

/* pg_upgrade and pg_dump copy the comment to a database in which its identifiers mean nothing. */
static bool is_from_this_database(const json_t *stored, const json_t *current)
{
    return baseline_json_has_same_member(stored, current, "system") &&
           baseline_json_has_same_member(stored, current, "database");
}

static void index_names(struct baseline *baseline)
{
    baseline->oids_by_name = json_object();
    const char *oid;
    json_t *entry;
    json_object_foreach(baseline_json_get_tables(baseline->reference), oid, entry)
    {
        if (!baseline_entry_is_retired(entry))
            json_object_set_new(baseline->oids_by_name, baseline_json_get_string(entry, "name"),
                                json_string(oid));
    }
}

bool baseline_read(PGconn *conn, const struct config *config, const struct catalog *catalog,
                   const struct baseline_cache *cache, struct baseline *baseline, struct error *err)
{
    cache = cache ? cache : &(struct baseline_cache){};
    *baseline = (struct baseline){.stored = publication_comment_get_baseline(config, catalog),
                                  .listed_oids = json_object()};
    json_auto_t *stored = baseline_json_parse(baseline->stored);
    json_auto_t *cached = baseline_json_parse(cache->baseline);
    baseline->is_unreadable = baseline->stored && !stored;

    for (size_t i = 0; i < catalog->table_count; i++)
        if (catalog->tables[i].oid)
            json_object_set_new(baseline->listed_oids,
                                baseline_json_format_oid(catalog->tables[i].oid).text, json_true());
    json_auto_t *oid_set = json_copy(baseline->listed_oids);
    add_oids(stored, oid_set);
    add_oids(cached, oid_set);
    AUTO(string) char *oids = format_oid_set(oid_set);
    baseline->query = baseline_build_query(config, catalog, oids);
    AUTO(pg_result) PGresult *result = pg_run_query(conn, err, "%s", baseline->query);
    if (!result)
        return false;
    if (PQntuples(result) > 0 &&
        !(baseline->current = baseline_json_parse(PQgetvalue(result, 0, 0))))
        return error_set(err, ERROR_SETUP, "the name of an outbox table is not valid UTF-8");

    /* The stored one takes over when another process has written it, as --accept-gap does. */
    bool uses_stored = stored && is_from_this_database(stored, baseline->current) &&
                       !(cached && cache->stored && !strcmp(cache->stored, baseline->stored));
    baseline->reference = json_incref(uses_stored ? stored : cached);
    index_names(baseline);
    int64_t recorded_at_s = json_integer_value(json_object_get(baseline->reference, "recorded_at"));
    baseline->intact_at_s =
        recorded_at_s > cache->validated_at_s ? recorded_at_s : cache->validated_at_s;
    return true;
}

void baseline_deinit(struct baseline *baseline)
{
    free(baseline->stored);
    free(baseline->query);
    json_decref(baseline->reference);
    json_decref(baseline->current);
    json_decref(baseline->listed_oids);
    json_decref(baseline->oids_by_name);
    *baseline = (struct baseline){};
}

void baseline_cache_deinit(struct baseline_cache *cache)
{
    free(cache->baseline);
    free(cache->stored);
    *cache = (struct baseline_cache){};
}

static const json_t *find_by_name(const struct baseline *baseline, const char *sql_name)
{
    return baseline_json_get_entry(baseline->reference,
                                   baseline_json_get_string(baseline->oids_by_name, sql_name));
}

const json_t *baseline_find_entry(const struct baseline *baseline,
                                  const struct catalog_table *table)
{
    const json_t *own =
        baseline_json_get_entry(baseline->reference, baseline_json_format_oid(table->oid).text);
    const json_t *replaced = find_by_name(baseline, table->sql_name);
    return replaced && (!own || baseline_entry_is_retired(own)) ? replaced : own;
}

bool baseline_has_name(const struct baseline *baseline, const char *sql_name)
{
    return find_by_name(baseline, sql_name) != nullptr;
}

bool baseline_has_table(const struct baseline *baseline, const struct catalog_table *table)
{
    return baseline_find_entry(baseline, table) != nullptr;
}

const char *baseline_get_current_name(const struct baseline *baseline, const char *sql_name)
{
    return baseline_json_get_string(
        baseline_json_get_entry(baseline->current,
                                baseline_json_get_string(baseline->oids_by_name, sql_name)),
        "name");
}

const char *baseline_get_recorded_name(const struct baseline *baseline, const char *oid)
{
    return baseline_json_get_string(baseline_json_get_entry(baseline->reference, oid), "name");
}

bool baseline_is_oid_listed(const struct baseline *baseline, const char *oid)
{
    return json_object_get(baseline->listed_oids, oid) != nullptr;
}

bool baseline_is_oid_omitted(const struct baseline *baseline, const char *oid,
                             const json_t *recorded)
{
    const json_t *current = baseline_json_get_entry(baseline->current, oid);
    return !baseline_is_oid_listed(baseline, oid) && baseline_entry_is_published(current) &&
           baseline_json_has_same_member(recorded, current, "name");
}

bool baseline_is_unused(const struct baseline *baseline, const struct catalog *catalog)
{
    for (size_t i = 0; i < catalog->table_count; i++)
        if (baseline_find_entry(baseline, &catalog->tables[i]))
            return false;
    const char *recorded_lsn = baseline_json_get_string(baseline->reference, "confirmed_flush_lsn");
    return recorded_lsn && catalog->slot.confirmed_lsn <= lsn_parse(recorded_lsn);
}

const char *baseline_find_omitted_table(const struct baseline *baseline)
{
    const char *oid;
    json_t *entry;
    json_object_foreach(baseline_json_get_tables(baseline->reference), oid, entry)
    {
        if (!baseline_entry_is_retired(entry) && baseline_is_oid_omitted(baseline, oid, entry))
            return baseline_json_get_string(entry, "name");
    }
    return nullptr;
}

bool baseline_had_type_column(const struct baseline *baseline, const struct catalog_table *table)
{
    return baseline_json_get_boolean(baseline_find_entry(baseline, table), "has_type_column");
}

uint64_t baseline_get_generation(const struct baseline *baseline)
{
    const json_t *generation = json_object_get(baseline->reference, "generation");
    return generation ? (uint64_t)json_integer_value(generation) : GENERATION_INITIAL;
}

const char *baseline_get_message_prefix(const struct baseline *baseline)
{
    return baseline_json_get_string(baseline->reference, "messages");
}

const char *baseline_get_gap(const struct baseline *baseline)
{
    return baseline_json_get_string(baseline->reference, "gap");
}

bool baseline_has_unsent_rows(const struct baseline *baseline, const struct catalog_table *table)
{
    return baseline_json_contains_string(json_object_get(baseline->reference, "unsent"),
                                         table->sql_name);
}

void baseline_visit_retired_tables(const struct baseline *baseline,
                                   void (*visit)(void *context, uint32_t oid, const char *sql_name),
                                   void *context)
{
    const char *oid;
    json_t *entry;
    json_object_foreach(baseline_json_get_tables(baseline->reference), oid, entry)
    {
        if (!baseline_is_oid_listed(baseline, oid))
            visit(context, (uint32_t)strtoul(oid, nullptr, 10),
                  baseline_json_get_string(entry, "name"));
    }
}
