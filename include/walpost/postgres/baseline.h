/*
 * The baseline: the state of the catalog rows that decide whether an insert is published, as last
 * accepted. A table that leaves the publication and returns is invisible in the stream, so only a
 * comparison with the baseline shows that events may be missing.
 *
 * It is a JSON object in the publication's comment. queries/baseline.sql gives the catalog's part.
 * The other members are:
 *   recorded_at, confirmed_flush_lsn   when it was accepted, and the slot's position at that time
 *   generation                         the slot generation: see model/position.h
 *   messages                           the --messages prefix that `init` was given
 *   gap                                a reported gap whose cause may leave no trace
 *   unsent                             tables whose existing rows `init` has yet to handle
 *   tables.OID.retired_lsn             the WAL position at which the table had left --table
 */
#pragma once

#include "walpost/postgres/catalog.h"

#include <jansson.h>

/* What a relay keeps between connections, since the comment may be lost or not writable. */
struct baseline_cache {
    char *baseline;
    char *stored;           /* what the comment held when `baseline` was derived */
    int64_t validated_at_s; /* the server's time at the last validation that found no change */
};

void baseline_cache_deinit(struct baseline_cache *cache);

struct baseline {
    char *stored;         /* the comment's JSON text, or nullptr */
    bool is_unreadable;   /* `stored` is damaged, or has a later format version */
    json_t *reference;    /* what the catalog is compared with; nullptr if there is none */
    json_t *current;      /* the catalog's state; nullptr if the publication does not exist */
    json_t *listed_oids;  /* the set of the OIDs of --table */
    json_t *oids_by_name; /* of the reference's tables that are not retired */
    int64_t intact_at_s;  /* no insert that committed before this time is missing; 0 if unknown */
    char *query;          /* returns `current` */
};

/* `cache` may be nullptr. Release `baseline` either way. */
[[nodiscard]] bool baseline_read(PGconn *conn, const struct config *config,
                                 const struct catalog *catalog, const struct baseline_cache *cache,
                                 struct baseline *baseline, struct error *err);
void baseline_deinit(struct baseline *baseline);
static inline void auto_baseline(struct baseline *baseline)
{
    baseline_deinit(baseline);
}

/* queries/baseline.sql for `table_oids`, an expression of type oid[]. The caller frees it. */
char *baseline_build_query(const struct config *config, const struct catalog *catalog,
                           const char *table_oids);

/* The table's own entry; else that of the table whose name it took; else its own retired entry. */
const json_t *baseline_find_entry(const struct baseline *baseline,
                                  const struct catalog_table *table);

/* Whether the table with this OID, given as text, is in --table. */
bool baseline_is_oid_listed(const struct baseline *baseline, const char *oid);
/* Whether it is not in --table, although it is still published under the name in `recorded`. */
bool baseline_is_oid_omitted(const struct baseline *baseline, const char *oid,
                             const json_t *recorded);

/* Whether the reference has an outbox table of this qualified name, or with this OID. */
bool baseline_has_name(const struct baseline *baseline, const char *sql_name);
bool baseline_has_table(const struct baseline *baseline, const struct catalog_table *table);

/* The present name of the table that was recorded as `sql_name`, or nullptr if it was dropped. */
const char *baseline_get_current_name(const struct baseline *baseline, const char *sql_name);

/* The recorded name of the table with this OID, given as text, or nullptr. */
const char *baseline_get_recorded_name(const struct baseline *baseline, const char *oid);

/*
 * Whether the baseline has none of --table, and the slot has not moved since it was recorded: the
 * slot was replaced by a copy, or an earlier run with other tables confirmed nothing.
 */
bool baseline_is_unused(const struct baseline *baseline, const struct catalog *catalog);

/* A recorded table that is still published under the same name, but not in --table; or nullptr. */
const char *baseline_find_omitted_table(const struct baseline *baseline);

/* Whether `table`, or the table that it replaces, had a column named event_type or type. */
bool baseline_had_type_column(const struct baseline *baseline, const struct catalog_table *table);

uint64_t baseline_get_generation(const struct baseline *baseline);

/* The members of the same names. Each returns nullptr or false if it is absent. */
const char *baseline_get_message_prefix(const struct baseline *baseline);
const char *baseline_get_gap(const struct baseline *baseline);
bool baseline_has_unsent_rows(const struct baseline *baseline, const struct catalog_table *table);

/*
 * Sets `*difference`, which the caller frees, to the first difference between the reference and
 * the catalog that can have dropped events, or to nullptr. False if a query fails.
 */
[[nodiscard]] bool baseline_compare(PGconn *conn, const struct config *config,
                                    const struct catalog *catalog, const struct baseline *baseline,
                                    char **difference, struct error *err);

/* Calls `visit` for each recorded table that is not in --table, whose events may be in the WAL. */
void baseline_visit_retired_tables(const struct baseline *baseline,
                                   void (*visit)(void *context, uint32_t oid, const char *sql_name),
                                   void *context);

/* The JSON text of the baseline that follows each outcome of a validation. The caller frees it. */
char *baseline_format_refreshed(const struct baseline *baseline, const struct catalog *catalog);
char *baseline_format_unchanged(const struct baseline *baseline, const char *gap);

/* SQL expressions for a `struct comment_edit`. The caller frees them. */

/* `replacement`, unless the stored baseline is no longer `expected`. */
char *baseline_format_exchange_sql(const char *expected, const char *replacement);

/*
 * Records the catalog as it is when the statement runs. Without `resets`, a stored baseline only
 * gains the tables that it lacks.
 */
char *baseline_format_record_sql(const struct config *config, const struct catalog *catalog,
                                 const struct baseline *baseline, bool resets,
                                 const struct string_list *unsent_tables);

#define BASELINE_CLEAR_UNSENT_SQL "stored::jsonb - 'unsent'"

#define BASELINE_NEW_GENERATION_SQL                                                                \
    "jsonb_build_object('generation', (extract(epoch FROM clock_timestamp()) * 1000000)::bigint)"
#define BASELINE_RENEW_GENERATION_SQL "stored::jsonb || " BASELINE_NEW_GENERATION_SQL
#define BASELINE_CLEAR_GENERATION_SQL "stored::jsonb || jsonb_build_object('generation', 0)"
