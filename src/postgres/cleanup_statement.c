#include "walpost/postgres/cleanup_statement.h"

#include "walpost/postgres/columns.h"
#include "walpost/postgres/sql_template.h"
#include "walpost/postgres/sqlstate.h"
#include "walpost/record/field.h"

static const char CLEANUP_TABLE_SQL[] = {
#embed "queries/cleanup_table.sql"
    , 0};

static const char PARTITION_KEY_SQL[] = {
#embed "queries/partition_key.sql"
    , 0};

static const char CLEANUP_SQL[] = {
#embed "queries/cleanup.sql"
    , 0};

/* An index scan repeats for each constant, so a larger batch is pruned only at run time. */
static constexpr size_t MAX_CONSTANT_PARTITION_KEYS = 100;

static bool has_compatible_column(const struct relation *current, const struct column *column)
{
    for (size_t i = 0; i < current->column_count; i++) {
        const struct column *other = &current->columns[i];
        if (strcmp(other->name, column->name) == 0)
            return other->type_oid == column->type_oid || other->type_oid >= PG_FIRST_USER_OID ||
                   column->type_oid >= PG_FIRST_USER_OID;
    }
    return false;
}

static char *build_match_sql(const struct relation *row_layout, const struct relation *current)
{
    struct string_list values = {};
    for (size_t i = 0;
         i < row_layout->column_count && has_compatible_column(current, &row_layout->columns[i]);
         i++) {
        AUTO(string) char *name = pg_quote_identifier(row_layout->columns[i].name);
        AUTO(string) char *value = string_format("t.%s", name);
        string_list_add(&values, value);
    }
    /* After a migration of one of those columns, only the id can be compared. */
    bool comparable = values.count == row_layout->column_count;
    AUTO(string) char *digest_sql = cleanup_digest_build_sql(&values);
    string_list_deinit(&values);
    if (!comparable)
        return string_copy("true");
    return string_format(
        "CASE WHEN (b.ordinal, t.xmin::pg_catalog.text) OPERATOR(pg_catalog.=) ANY"
        " (SELECT ordinal, xid::pg_catalog.text FROM events WHERE is_transaction_delivered) THEN "
        "true"
        " ELSE (b.ordinal, %s) OPERATOR(pg_catalog.=) ANY (SELECT ordinal, digest FROM events) END",
        digest_sql);
}

static bool reject_partition_key(PGconn *conn, uint32_t oid, const char *column, struct error *err)
{
    AUTO(string) char *name = pg_quote_literal(column);
    AUTO(pg_result)
    PGresult *found =
        sql_template_run(conn, err, PARTITION_KEY_SQL, {"table_oid", sql_format_integer(oid).text},
                         {"column", name});
    if (!found)
        return false;
    if (PQntuples(found) == 0)
        return true;
    error_write(err, ERROR_SETUP, "column \"%s\" is in the partition key", column);
    return error_set_hint(err,
                          "A row that moves to another partition is published again. Mark another "
                          "column, or use --after-publish delete.");
}

static bool append_assignment(struct buffer *out, PGconn *conn, uint32_t oid,
                              const struct relation *current,
                              const struct cleanup_assignment *assignment, struct error *err)
{
    struct field field;
    if (!field_resolve(&field, current, assignment->column, "--after-publish", PRESENCE_REQUIRED,
                       err))
        return false;
    const char *name = field.column->name;
    if (!reject_partition_key(conn, oid, name, err))
        return false;
    AUTO(string) char *column = pg_quote_identifier(name);
    AUTO(string) char *value = assignment->value ? pg_quote_literal(assignment->value) : nullptr;
    buffer_printf(out, "%s = %s", column,
                  assignment->uses_current_time ? "pg_catalog.now()"
                  : value                       ? value
                                                : "NULL");
    return true;
}

static bool build_action_sql(struct cleanup_statement *statement, PGconn *conn, uint32_t oid,
                             const struct relation *current,
                             const struct cleanup_config *cleanup_config, struct error *err)
{
    if (cleanup_config->action == CLEANUP_DELETE) {
        statement->action_sql =
            string_format("DELETE FROM %s USING batch b", statement->table_reference);
        return true;
    }
    AUTO(buffer) struct buffer assignments = {};
    for (size_t i = 0; i < cleanup_config->assignment_count; i++) {
        buffer_append_string(&assignments, i ? ", " : "");
        if (!append_assignment(&assignments, conn, oid, current, &cleanup_config->assignments[i],
                               err))
            return false;
    }
    statement->action_sql =
        string_format("UPDATE %s SET %s FROM batch b", statement->table_reference,
                      buffer_get_string(&assignments));
    return true;
}

bool cleanup_statement_init(struct cleanup_statement *statement, PGconn *conn,
                            const struct relation *row_layout,
                            const struct cleanup_config *cleanup_config, struct error *err)
{
    AUTO(string) char *schema = pg_quote_identifier(row_layout->schema);
    AUTO(string) char *name = pg_quote_identifier(row_layout->name);
    *statement = (struct cleanup_statement){
        .table_name = string_format("%s.%s", schema, name),
        .id_column = pg_quote_identifier(row_layout->columns[0].name),
    };
    AUTO(string) char *schema_literal = pg_quote_literal(row_layout->schema);
    AUTO(string) char *name_literal = pg_quote_literal(row_layout->name);
    AUTO(string) char *id_literal = pg_quote_literal(row_layout->columns[0].name);
    AUTO(pg_result)
    PGresult *table = sql_template_run(conn, err, CLEANUP_TABLE_SQL, {"schema", schema_literal},
                                       {"name", name_literal}, {"id_column", id_literal});
    if (!table || PQntuples(table) == 0)
        return table != nullptr;

    uint32_t oid = (uint32_t)pg_get_integer(table, 0, "oid");
    AUTO(string) char *query = columns_build_query(oid);
    AUTO(pg_result) PGresult *columns = pg_run_query(conn, err, "%s", query);
    if (!columns)
        return false;
    AUTO(relation)
    struct relation *current =
        columns_parse_relation(columns, row_layout->schema, row_layout->name);
    statement->table_reference = string_format(
        "%s%s t", pg_get_bool(table, 0, "is_partitioned") ? "" : "ONLY ", statement->table_name);
    statement->id_type = string_copy(pg_get_string(table, 0, "id_type"));
    statement->id_equals = string_copy(pg_get_string(table, 0, "id_equals"));
    statement->is_indexed = pg_get_bool(table, 0, "is_indexed");
    if (*pg_get_string(table, 0, "partition_column")) {
        statement->partition_column = string_copy(pg_get_string(table, 0, "partition_column"));
        statement->partition_type = string_copy(pg_get_string(table, 0, "partition_type"));
        statement->partition_type_oid = (uint32_t)pg_get_integer(table, 0, "partition_type_oid");
        statement->has_partition_key_index = pg_get_bool(table, 0, "has_partition_key_index");
    }
    statement->match_sql = build_match_sql(row_layout, current);
    return build_action_sql(statement, conn, oid, current, cleanup_config, err);
}

void cleanup_statement_deinit(struct cleanup_statement *statement)
{
    free(statement->table_name);
    free(statement->table_reference);
    free(statement->action_sql);
    free(statement->id_column);
    free(statement->id_type);
    free(statement->id_equals);
    free(statement->match_sql);
    free(statement->partition_column);
    free(statement->partition_type);
    *statement = (struct cleanup_statement){};
}

static char *quote_array(struct buffer *elements)
{
    AUTO(string) char *array = string_format("{%s}", buffer_get_string(elements));
    return pg_quote_literal(array);
}

/* With constants, the planner neither plans nor locks the other partitions. */
static void append_pruning_sql(struct buffer *out, const struct cleanup_statement *statement,
                               const char *partition_keys, size_t key_count)
{
    AUTO(string) char *column = pg_quote_identifier(statement->partition_column);
    bool uses_constants = key_count <= MAX_CONSTANT_PARTITION_KEYS;
    if (uses_constants)
        buffer_printf(out, " AND t.%s OPERATOR(pg_catalog.=) ANY (%s::%s[])", column,
                      partition_keys, statement->partition_type);
    if (uses_constants || !statement->has_partition_key_index)
        buffer_printf(out, " AND t.%s OPERATOR(pg_catalog.=) b.partition_key", column);
}

char *cleanup_statement_build_sql(const struct cleanup_statement *statement,
                                  struct cleanup_batch *batch, enum cleanup_lock_policy lock_policy)
{
    /* In the statement's snapshot, a row that it has just processed has its own xid as xmax. */
    static const char *const lock_predicates[] = {
        [CLEANUP_SKIP_NONE] = "true",
        [CLEANUP_SKIP_LOCKED] =
            "t.xmax OPERATOR(pg_catalog.<>) ALL (ARRAY(SELECT transactionid FROM locks))",
        [CLEANUP_SKIP_EVER_LOCKED] =
            ("(t.xmax OPERATOR(pg_catalog.=) 0 OR t.xmax OPERATOR(pg_catalog.=)"
             " pg_catalog.pg_current_xact_id()::pg_catalog.xid)"),
    };
    AUTO(string) char *ids = quote_array(&batch->ids);
    AUTO(string) char *partition_keys = quote_array(&batch->partition_keys);
    bool has_partition_keys = statement->partition_column && batch->partition_keys.size > 0;
    /* With the cast, no operator that is declared for a domain is a closer match. */
    AUTO(buffer) struct buffer same_id = {};
    buffer_printf(&same_id, "t.%s::%s %s b.id", statement->id_column, statement->id_type,
                  statement->id_equals);
    if (has_partition_keys)
        append_pruning_sql(&same_id, statement, partition_keys, batch->id_count);
    return sql_template_expand(
        CLEANUP_SQL, {"id_type", statement->id_type}, {"ids", ids},
        {"partition_key_type", has_partition_keys ? statement->partition_type : "pg_catalog.text"},
        {"partition_keys", partition_keys}, {"id_ordinals", buffer_get_string(&batch->id_ordinals)},
        {"xids", buffer_get_string(&batch->xids)},
        {"transaction_delivered_flags", buffer_get_string(&batch->transaction_delivered_flags)},
        {"digests", buffer_get_string(&batch->digests)}, {"action", statement->action_sql},
        {"table", statement->table_reference}, {"same_id", buffer_get_string(&same_id)},
        {"same_row", statement->match_sql}, {"is_unlocked", lock_predicates[lock_policy]});
}

void cleanup_batch_deinit(struct cleanup_batch *batch)
{
    buffer_deinit(&batch->ids);
    buffer_deinit(&batch->partition_keys);
    buffer_deinit(&batch->id_ordinals);
    buffer_deinit(&batch->xids);
    buffer_deinit(&batch->transaction_delivered_flags);
    buffer_deinit(&batch->digests);
}

bool cleanup_statement_describe_error(const struct cleanup_statement *statement,
                                      const struct cleanup_config *cleanup_config,
                                      struct error *err)
{
    bool is_delete = cleanup_config->action == CLEANUP_DELETE;
    const char *table = statement->table_name;
    if (error_has_sqlstate(err, SQLSTATE_LOCK_NOT_AVAILABLE)) {
        error_write(err, ERROR_UNAVAILABLE, "another session has locked it");
        error_write_hint(err, "Cleanup resumes once that transaction ends; pg_locks shows it.");
    } else if (error_has_sqlstate(err, SQLSTATE_INSUFFICIENT_PRIVILEGE)) {
        error_write_hint(err,
                         "The relay's role needs: GRANT SELECT, %s ON %s, and USAGE on its schema. "
                         "Where the table has row security, it also needs BYPASSRLS.",
                         is_delete ? "DELETE" : "UPDATE", table);
    } else if (error_has_sqlstate(err, SQLSTATE_OBJECT_NOT_IN_PREREQUISITE_STATE) ||
               error_has_sqlstate(err, SQLSTATE_INVALID_COLUMN_REFERENCE)) {
        error_write_hint(err,
                         "A publication of this table publishes more than inserts. Run: ALTER "
                         "PUBLICATION name SET (publish = 'insert'), or else: ALTER TABLE %s "
                         "REPLICA IDENTITY FULL. After altering walpost's own publication, run "
                         "`walpost init --accept-gap`.",
                         table);
    } else if (error_has_sqlstate(err, SQLSTATE_READ_ONLY_SQL_TRANSACTION)) {
        error_write_hint(err, "--after-publish writes, so --postgres must reach the primary, with "
                              "default_transaction_read_only off.");
    } else if (!is_delete && (error_has_sqlstate(err, SQLSTATE_DATATYPE_MISMATCH) ||
                              error_has_sqlstate(err, SQLSTATE_CLASS_DATA_EXCEPTION))) {
        error_write_hint(err, "In --after-publish, a bare column gets the time. Give any other a "
                              "value of its type, as in mark:published=true.");
    }
    return error_add_prefix(err, "cannot %s delivered rows of table %s",
                            is_delete ? "delete" : "mark", table);
}

void cleanup_statement_describe_missing_index(const struct cleanup_statement *statement,
                                              struct error *warning)
{
    error_write_warning(
        warning,
        "no index of table %s starts with column %s, so every batch of --after-publish "
        "reads the whole table",
        statement->table_name, statement->id_column);
    error_write_hint(warning, "Its cost grows with the table. Run: CREATE INDEX ON %s (%s).",
                     statement->table_name, statement->id_column);
}
