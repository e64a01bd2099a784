#include "walpost/postgres/catalog.h"

#include "walpost/model/table_name.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/util/buffer.h"

static const char SERVER_SQL[] = {
#embed "queries/server.sql"
    , 0};

static const char PUBLICATION_SQL[] = {
#embed "queries/publication.sql"
    , 0};

static const char TABLES_SQL[] = {
#embed "queries/tables.sql"
    , 0};

static void read_server(const PGresult *row, struct catalog *catalog)
{
    catalog->server = (struct catalog_server){
        .database = pg_get_string(row, 0, "current_database"),
        .application_name = pg_get_string(row, 0, "application_name"),
        .wal_level = pg_get_string(row, 0, "wal_level"),
        .synchronous_standby_names = pg_get_string(row, 0, "synchronous_standby_names"),
        .synchronized_slots = pg_get_string(row, 0, "synchronized_slots"),
        .idle_slot_timeout = pg_get_string(row, 0, "idle_slot_timeout"),
        .inactive_slot = pg_get_string(row, 0, "inactive_slot"),
        .inactive_slot_plugin = pg_get_string(row, 0, "inactive_slot_plugin"),
        .in_recovery = pg_get_bool(row, 0, "in_recovery"),
        .hot_standby_feedback = pg_get_bool(row, 0, "hot_standby_feedback"),
        .unlimited_retention = pg_get_bool(row, 0, "unlimited_retention"),
        .has_standbys = pg_get_bool(row, 0, "has_standbys"),
        .wal_sender_timeout_ms = (int)pg_get_integer(row, 0, "wal_sender_timeout_ms"),
        .max_wal_senders = (int)pg_get_integer(row, 0, "max_wal_senders"),
        .max_replication_slots = (int)pg_get_integer(row, 0, "max_replication_slots"),
        .free_slot_count = (int)(pg_get_integer(row, 0, "max_replication_slots") -
                                 pg_get_integer(row, 0, "used_slot_count")),
        .wal_end = lsn_parse(pg_get_string(row, 0, "wal_end")),
        .time_s = pg_get_integer(row, 0, "time_s"),
    };
    catalog->slot = (struct catalog_slot){
        .exists = pg_get_bool(row, 0, "slot_exists"),
        .plugin = pg_get_string(row, 0, "plugin"),
        .database = pg_get_string(row, 0, "database"),
        .invalidation_reason = pg_get_string(row, 0, "invalidation_reason"),
        .is_unreserved = pg_get_bool(row, 0, "is_unreserved"),
        .is_beyond_wal_end = pg_get_bool(row, 0, "is_beyond_wal_end"),
        .two_phase = pg_get_bool(row, 0, "two_phase"),
        .failover = pg_get_bool(row, 0, "failover"),
        .synced = pg_get_bool(row, 0, "synced"),
        .active_pid = (int)pg_get_integer(row, 0, "active_pid"),
        .confirmed_lsn = lsn_parse(pg_get_string(row, 0, "confirmed_flush_lsn")),
    };
}

static void read_publication(const PGresult *row, const char *comment, struct catalog *catalog)
{
    catalog->publication = (struct catalog_publication){
        .exists = pg_get_integer(row, 0, "oid") != 0,
        .publishes_inserts = pg_get_bool(row, 0, "pubinsert"),
        .publishes_updates_or_deletes = pg_get_bool(row, 0, "publishes_updates_or_deletes"),
        .other_operations = pg_get_string(row, 0, "other_operations"),
        .via_partition_root = pg_get_bool(row, 0, "pubviaroot"),
        .is_empty = pg_get_bool(row, 0, "is_empty"),
        .comment = comment,
        .is_writable = pg_get_bool(row, 0, "is_writable"),
        .unlisted_tables = pg_get_string(row, 0, "unlisted_tables"),
    };
}

static void list_requested_tables(const struct config *config, struct buffer *out)
{
    for (size_t i = 0; i < config->postgres.tables.count; i++) {
        const struct table_name *table = &config->postgres.tables.items[i];
        AUTO(string)
        char *schema = table->schema ? pg_quote_literal(table->schema) : string_copy("NULL");
        AUTO(string) char *name = pg_quote_literal(table->name);
        buffer_printf(out, "%s(%zu, %s::name, %s::name)", i ? ", " : "", i, schema, name);
    }
}

const char *catalog_get_schema_members_sql(int server_version)
{
    return server_version >= PG_VERSION_ROW_FILTERS
               ? "pg_publication_namespace"
               : "(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid WHERE false)";
}

static char *format_tables_query(const struct config *config, const struct catalog *catalog,
                                 const char *publication)
{
    AUTO(buffer) struct buffer requested = {};
    list_requested_tables(config, &requested);
    return sql_template_expand(
        TABLES_SQL, {"requested", buffer_get_string(&requested)}, {"publication", publication},
        {"member_options", catalog->server.version >= PG_VERSION_ROW_FILTERS
                               ? "prqual, prattrs::int2[]"
                               : "NULL::pg_node_tree AS prqual, NULL::int2[] AS prattrs"},
        {"schema_members", catalog_get_schema_members_sql(catalog->server.version)},
        {"has_row_filter", config->postgres.row_filter ? "true" : "false"});
}

static struct catalog_table read_table(const PGresult *rows, int row)
{
    return (struct catalog_table){
        .oid = (uint32_t)pg_get_integer(rows, row, "oid"),
        .schema = pg_get_string(rows, row, "schema"),
        .name = pg_get_string(rows, row, "name"),
        .sql_name = pg_get_string(rows, row, "sql_name"),
        .similar_table = pg_get_string(rows, row, "similar_table"),
        .relkind = pg_get_string(rows, row, "relkind")[0],
        .unlogged_table = pg_get_string(rows, row, "unlogged_table"),
        .unsupported_child = pg_get_string(rows, row, "unsupported_child"),
        .detaching_partition = pg_get_string(rows, row, "detaching_partition"),
        .has_children = pg_get_bool(rows, row, "has_children"),
        .has_message_function = pg_get_bool(rows, row, "has_message_function"),
        .has_replica_identity = pg_get_bool(rows, row, "has_replica_identity"),
        .is_readable = pg_get_bool(rows, row, "is_readable"),
        .is_published = pg_get_bool(rows, row, "is_published"),
        .unpublished_columns = pg_get_string(rows, row, "unpublished_columns"),
        .published_as = pg_get_string(rows, row, "published_as"),
        .row_filter = pg_get_string(rows, row, "row_filter"),
        .filter_columns = pg_get_string(rows, row, "filter_columns"),
    };
}

bool catalog_read(PGconn *conn, const struct config *config, struct catalog *catalog,
                  struct error *err)
{
    *catalog = (struct catalog){};
    int version = PQserverVersion(conn);
    if (version > 0 && version < PG_MIN_SUPPORTED_VERSION) {
        error_write(err, ERROR_SETUP, "Postgres %d is too old", version / 10000);
        return error_set_hint(err, "Upgrade the server to 14 or later.");
    }
    AUTO(string) char *slot = pg_quote_literal(config->postgres.slot);
    AUTO(string) char *publication = pg_quote_literal(config->postgres.publication);
    AUTO(string)
    char *server_query =
        sql_template_expand(SERVER_SQL, {"slot", slot}, {"publication", publication});
    if (!(catalog->results[0] = pg_run_query(conn, err, "%s", server_query)))
        return false;
    read_server(catalog->results[0], catalog);
    catalog->server.version = version;

    catalog->publication_query = sql_template_expand(
        PUBLICATION_SQL, {"publication", publication},
        {"has_no_tables", config->postgres.tables.count == 0 ? "true" : "false"});
    if (!(catalog->results[1] = pg_run_query(conn, err, "%s", catalog->publication_query)))
        return false;
    read_publication(catalog->results[1], pg_get_string(catalog->results[0], 0, "comment"),
                     catalog);
    if (config->postgres.tables.count == 0)
        return true;

    catalog->tables_query = format_tables_query(config, catalog, publication);
    const PGresult *rows = catalog->results[2] =
        pg_run_query(conn, err, "%s", catalog->tables_query);
    if (!rows)
        return false;
    catalog->publication.unlisted_tables = pg_get_string(rows, 0, "unlisted_tables");
    catalog->tables = memory_new((size_t)PQntuples(rows), sizeof(struct catalog_table));
    for (int row = 0; row < PQntuples(rows); row++)
        catalog->tables[catalog->table_count++] = read_table(rows, row);
    return true;
}

void catalog_deinit(struct catalog *catalog)
{
    for (size_t i = 0; i < ARRAY_LENGTH(catalog->results); i++)
        PQclear(catalog->results[i]);
    free(catalog->tables);
    free(catalog->publication_query);
    free(catalog->tables_query);
    *catalog = (struct catalog){};
}
