#include "walpost/relay/source/relation_resolver.h"

#include "walpost/observability/log.h"
#include "walpost/postgres/columns.h"
#include "walpost/postgres/sql_template.h"

static const char ANCESTORS_SQL[] = {
#embed "../../postgres/queries/ancestors.sql"
    , 0};

struct relation_resolver {
    const struct inspection *inspection;
    const struct router *router;
    struct query_queue *query_queue;
    void (*on_resume)(void *context);
    void *context;
    struct pgoutput_table *table; /* the one that is being resolved */
};

static void on_columns(void *context, const PGresult *result)
{
    const struct relation_resolver *resolver = context;
    columns_annotate_relation(result, resolver->table->relation);
    resolver->on_resume(resolver->context);
}

static enum resolve_result bind_outbox_table(struct relation_resolver *resolver,
                                             const struct outbox_table *outbox,
                                             enum table_role role)
{
    struct pgoutput_table *table = resolver->table;
    free(table->relation->schema);
    free(table->relation->name);
    table->relation->schema = string_copy(outbox->relation->schema);
    table->relation->name = string_copy(outbox->relation->name);
    table->role = role;
    if (!table->has_domains && !router_needs_catalog(resolver->router))
        return RESOLVE_DONE;
    AUTO(string) char *sql = columns_build_annotation_query(outbox->oid, table->relation);
    query_queue_submit(resolver->query_queue, sql, false, on_columns, resolver);
    return RESOLVE_QUERYING;
}

static bool has_outbox_columns(const struct relation *relation, const struct relation *outbox)
{
    /* The outbox may have gained columns since. */
    size_t common_count = 0;
    for (size_t i = 0; i < relation->column_count; i++)
        for (size_t j = 0; j < outbox->column_count; j++)
            common_count += strcmp(relation->columns[i].name, outbox->columns[j].name) == 0;
    return common_count == relation->column_count && common_count * 2 > outbox->column_count;
}

static enum table_role classify_unrelated_table(const struct inspection *inspection,
                                                const struct relation *relation, bool exists)
{
    bool matches_outbox = false;
    for (size_t i = 0; i < inspection->table_count && !matches_outbox; i++)
        matches_outbox = inspection->tables[i].is_partitioned &&
                         has_outbox_columns(relation, inspection->tables[i].relation);
    if (matches_outbox && !exists)
        return TABLE_DROPPED;
    if (matches_outbox)
        log_warning("skipping the rows of table \"%s\".\"%s\": it has the outbox's columns, "
                    "but is not one of its partitions",
                    relation->schema, relation->name);
    return TABLE_OTHER;
}

static void on_ancestors(void *context, const PGresult *result)
{
    struct relation_resolver *resolver = context;
    const struct outbox_table *outbox = nullptr;
    for (int row = 0; row < PQntuples(result) && !outbox; row++)
        outbox = inspection_find_table_by_oid(resolver->inspection,
                                              (uint32_t)pg_get_integer(result, row, "oid"));
    if (!outbox)
        resolver->table->role = classify_unrelated_table(
            resolver->inspection, resolver->table->relation, PQntuples(result) > 0);
    else if (bind_outbox_table(resolver, outbox, TABLE_OUTBOX) == RESOLVE_QUERYING)
        return;
    resolver->on_resume(resolver->context);
}

enum resolve_result relation_resolver_resolve_table(struct relation_resolver *resolver,
                                                    struct pgoutput_table *table, bool is_visible)
{
    const struct inspection *inspection = resolver->inspection;
    resolver->table = table;
    const struct outbox_table *outbox = inspection_find_table_by_oid(inspection, table->oid);
    if (!outbox)
        outbox = inspection_find_table_by_name(inspection, table->relation);
    if (outbox)
        return bind_outbox_table(resolver, outbox, TABLE_OUTBOX);
    const struct outbox_table *retired =
        inspection_find_retired_table(inspection, table->oid, table->relation);
    if (retired)
        return bind_outbox_table(resolver, retired, TABLE_RETIRED);
    if (!inspection->has_partitioned_table) {
        table->role = TABLE_OTHER;
        return RESOLVE_DONE;
    }
    if (!is_visible)
        return RESOLVE_NEEDS_VISIBILITY;
    AUTO(string) char *oid = string_format("%" PRIu32, table->oid);
    AUTO(string) char *sql = sql_template_expand(ANCESTORS_SQL, {"oid", oid});
    query_queue_submit(resolver->query_queue, sql, false, on_ancestors, resolver);
    return RESOLVE_QUERYING;
}

struct relation_resolver *relation_resolver_new(const struct inspection *inspection,
                                                const struct router *router,
                                                struct query_queue *query_queue,
                                                void (*on_resume)(void *context), void *context)
{
    struct relation_resolver *resolver = memory_new(1, sizeof(*resolver));
    *resolver = (struct relation_resolver){.inspection = inspection,
                                           .router = router,
                                           .query_queue = query_queue,
                                           .on_resume = on_resume,
                                           .context = context};
    return resolver;
}

void relation_resolver_free(struct relation_resolver *resolver)
{
    if (!resolver)
        return;
    query_queue_cancel_callbacks(resolver->query_queue, resolver);
    free(resolver);
}
