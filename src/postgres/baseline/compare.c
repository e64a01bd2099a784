/* Finds the differences between a baseline and the catalog that can have dropped events. */
#include "walpost/postgres/baseline.h"
#include "walpost/postgres/baseline/json.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/postgres/sqlstate.h"

static const char REPLACEMENT_SQL[] = {
#embed "../queries/replacement.sql"
    , 0};

static const char EARLIER_ROWS_SQL[] = {
#embed "../queries/earlier_rows.sql"
    , 0};

static bool keeps_memberships(const json_t *recorded, const json_t *current)
{
    const json_t *before = json_object_get(recorded, "memberships");
    for (size_t i = 0; i < json_array_size(before); i++)
        if (!baseline_json_contains_string(json_object_get(current, "memberships"),
                                           json_string_value(json_array_get(before, i))))
            return false;
    return baseline_entry_is_published(recorded);
}

/* Such a membership publishes a table from the moment that it has its name. */
static bool shares_implicit_membership(const json_t *recorded, const json_t *current)
{
    const json_t *memberships = json_object_get(current, "memberships");
    for (size_t i = 0; i < json_array_size(memberships); i++) {
        const char *membership = json_string_value(json_array_get(memberships, i));
        if ((strcmp(membership, "all") == 0 || strncmp(membership, "schema ", 7) == 0) &&
            baseline_json_contains_string(json_object_get(recorded, "memberships"), membership))
            return true;
    }
    return false;
}

/*
 * Whether `table` took its name in the transaction that published it, and that transaction
 * inserted nothing before. Only the rows show the latter, so this is the one check that reads the
 * table. It is made until the new table is recorded.
 */
static bool was_published_atomically(PGconn *conn, const struct config *config,
                                     const struct catalog_table *table, bool *is_atomic,
                                     struct error *err)
{
    AUTO(string) char *publication = pg_quote_literal(config->postgres.publication);
    AUTO(pg_result)
    PGresult *membership =
        sql_template_run(conn, err, REPLACEMENT_SQL, {"publication", publication},
                         {"table_oid", sql_format_integer(table->oid).text});
    *is_atomic = membership && PQntuples(membership) > 0 && table->is_readable;
    if (!*is_atomic)
        return membership != nullptr;
    AUTO(pg_result)
    PGresult *rows = sql_template_run(conn, err, EARLIER_ROWS_SQL, {"table", table->sql_name},
                                      {"xmin", pg_get_string(membership, 0, "xmin")},
                                      {"cmin", pg_get_string(membership, 0, "cmin")});
    *is_atomic = rows && PQntuples(rows) == 0;
    return rows || error_has_sqlstate(err, SQLSTATE_QUERY_CANCELED);
}

/* relhassubclass stays set from the first child until an ANALYZE finds none. */
static bool has_gained_children(const json_t *recorded, const json_t *current)
{
    return baseline_json_get_boolean(current, "has_children") &&
           !baseline_json_get_boolean(recorded, "has_children");
}

static char *describe_former_child(const char *sql_name)
{
    return string_format(
        "another table inherited from table %s for a time, and its rows were skipped", sql_name);
}

static char *describe_new_membership(const struct config *config, const char *sql_name)
{
    return string_format("table %s was out of publication \"%s\" for a time, or its row filter or "
                         "column list was replaced",
                         sql_name, config->postgres.publication);
}

static bool compare_table(PGconn *conn, const struct config *config,
                          const struct baseline *baseline, const struct catalog_table *table,
                          char **difference, struct error *err)
{
    const struct oid_key oid = baseline_json_format_oid(table->oid);
    const json_t *recorded = baseline_find_entry(baseline, table);
    const json_t *current = baseline_json_get_entry(baseline->current, oid.text);
    if (!recorded || !current)
        return true;

    if (recorded != baseline_json_get_entry(baseline->reference, oid.text)) {
        bool is_atomic = shares_implicit_membership(recorded, current);
        if (!is_atomic && !was_published_atomically(conn, config, table, &is_atomic, err))
            return false;
        if (!is_atomic)
            *difference =
                string_format("table %s was replaced, and publication \"%s\" may not have "
                              "carried the new table from its first insert",
                              table->sql_name, config->postgres.publication);
    } else if (!keeps_memberships(recorded, current)) {
        *difference = describe_new_membership(config, table->sql_name);
    }
    if (!*difference && !table->has_children && has_gained_children(recorded, current))
        *difference = describe_former_child(table->sql_name);
    return true;
}

/* Through a row of its own, and not as a partition of the table that has replaced it. */
static bool is_explicit_member(const json_t *entry)
{
    const json_t *memberships = json_object_get(entry, "memberships");
    for (size_t i = 0; i < json_array_size(memberships); i++) {
        const char *membership = json_string_value(json_array_get(memberships, i));
        if (strncmp(membership, "table ", 6) == 0 && !strstr(membership, " via "))
            return true;
    }
    return false;
}

/*
 * A table that was replaced or taken out of --table since the last validation may have left the
 * publication for good. If it still exists, it can show a gap from its time as an outbox.
 */
static char *compare_unlisted_tables(const struct config *config, const struct baseline *baseline)
{
    const char *oid;
    json_t *recorded;
    json_object_foreach(baseline_json_get_tables(baseline->reference), oid, recorded)
    {
        const json_t *current = baseline_json_get_entry(baseline->current, oid);
        if (!current || baseline_entry_is_retired(recorded) ||
            baseline_is_oid_listed(baseline, oid))
            continue;
        if (!keeps_memberships(recorded, current) &&
            (is_explicit_member(current) || shares_implicit_membership(recorded, current)))
            return describe_new_membership(config, baseline_json_get_string(recorded, "name"));
        if (has_gained_children(recorded, current))
            return describe_former_child(baseline_json_get_string(recorded, "name"));
    }
    return nullptr;
}

bool baseline_compare(PGconn *conn, const struct config *config, const struct catalog *catalog,
                      const struct baseline *baseline, char **difference, struct error *err)
{
    *difference = nullptr;
    if (baseline->is_unreadable)
        *difference = string_format("the baseline in the comment of publication \"%s\" is damaged, "
                                    "or was written by a later release of walpost",
                                    config->postgres.publication);
    else if (!baseline->reference || !baseline->current)
        return true;
    else if (!baseline_json_has_same_member(baseline->reference, baseline->current, "publication"))
        *difference = string_format("publication \"%s\" was dropped and created again",
                                    config->postgres.publication);
    else if (!baseline_json_has_same_member(baseline->reference, baseline->current,
                                            "publication_xmin"))
        *difference = string_format("publication \"%s\" was altered, and the catalog does not show "
                                    "whether it published inserts throughout",
                                    config->postgres.publication);
    for (size_t i = 0; !*difference && i < catalog->table_count; i++)
        if (!compare_table(conn, config, baseline, &catalog->tables[i], difference, err))
            return false;
    if (!*difference)
        *difference = compare_unlisted_tables(config, baseline);
    return true;
}
