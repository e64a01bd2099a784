#include "walpost/postgres/cleanup_executor.h"

#include "walpost/observability/log.h"
#include "walpost/postgres/sqlstate.h"

static constexpr int STATEMENT_TIMEOUT_MS = 120 * 1000;
static constexpr int64_t STATEMENT_MAX_AGE_US = 10 * 1000 * 1000;
/* A transaction keeps its locks, which come from a table of limited size that all sessions share.
 */
static constexpr size_t MAX_TABLES_PER_TRANSACTION = 32;
/* Each is an error in the server's log. Isolating one row of a full batch takes 13. */
static constexpr int MAX_REJECTIONS_PER_BATCH = 64;

struct cleanup_executor {
    const struct config *config;
    const struct cleanup_config *cleanup_config;
    PGconn *conn;
    int64_t now_us;
    int remaining_rejections;
};

/* Rows of one table, in the order of compare_rows(), and the statement's result for them. */
struct table_group {
    struct cleanup_table *table;
    struct cleanup_row **rows;
    size_t row_count;
    PGresult *unprocessed_rows; /* nullptr if the table no longer exists */
    bool skipped_locked;
};

struct cleanup_executor *cleanup_executor_new(const struct config *config,
                                              const struct cleanup_config *cleanup_config)
{
    struct cleanup_executor *executor = memory_new(1, sizeof(*executor));
    *executor = (struct cleanup_executor){.config = config, .cleanup_config = cleanup_config};
    return executor;
}

void cleanup_executor_free(struct cleanup_executor *executor)
{
    if (!executor)
        return;
    PQfinish(executor->conn);
    free(executor);
}

static bool run_command(struct cleanup_executor *executor, const char *sql, struct error *err)
{
    AUTO(pg_result) PGresult *result = pg_execute(executor->conn, sql, STATEMENT_TIMEOUT_MS, err);
    return result != nullptr;
}

static bool ensure_connection(struct cleanup_executor *executor, struct error *err)
{
    if (executor->conn && PQtransactionStatus(executor->conn) == PQTRANS_IDLE)
        return true;
    PQfinish(executor->conn);
    executor->conn = pg_connect(executor->config, nullptr, err);
    if (executor->conn && run_command(executor, CLEANUP_SETTINGS_SQL("SESSION", "20ms"), err))
        return true;
    PQfinish(executor->conn);
    executor->conn = nullptr;
    return error_add_prefix(err, "cannot clean up delivered rows");
}

static int find_partition_column(const struct cleanup_table *table)
{
    const struct cleanup_statement *statement = &table->statement;
    for (size_t i = 0; statement->partition_column && i < table->source_relation->column_count;
         i++) {
        const struct column *column = &table->source_relation->columns[i];
        if (strcmp(column->name, statement->partition_column) == 0 &&
            column->type_oid == statement->partition_type_oid)
            return (int)i;
    }
    return PARTITION_COLUMN_NONE;
}

static bool ensure_statement(struct cleanup_executor *executor, struct cleanup_table *table,
                             struct error *err)
{
    if (table->statement_time_us && table->statement.action_sql &&
        executor->now_us - table->statement_time_us < STATEMENT_MAX_AGE_US)
        return true;
    /* An earlier table's statement in this transaction leaves the role's search_path in force. */
    if (PQtransactionStatus(executor->conn) == PQTRANS_INTRANS &&
        !run_command(executor, SEARCH_PATH_PIN(LOCAL), err))
        return false;
    cleanup_statement_deinit(&table->statement);
    bool is_built = cleanup_statement_init(&table->statement, executor->conn, table->relation,
                                           executor->cleanup_config, err);
    table->statement_time_us = is_built ? executor->now_us : 0;
    table->partition_column_index = find_partition_column(table);
    return is_built;
}

static void append_array_element(struct buffer *elements, const char *text)
{
    buffer_append_string(elements, elements->size ? ",\"" : "\"");
    for (const char *c = text; *c; c++) {
        if (*c == '"' || *c == '\\')
            buffer_append_string(elements, "\\");
        buffer_append(elements, c, 1);
    }
    buffer_append_string(elements, "\"");
}

/* Either both rows have a partition key, or neither has. */
static int compare_ids(const struct cleanup_row *a, const struct cleanup_row *b)
{
    int order = strcmp(a->id, b->id);
    return order || !a->partition_key ? order : strcmp(a->partition_key, b->partition_key);
}

/* Whether the row at `index` starts a new element of the batch's ids. */
static bool has_new_id(const struct table_group *group, size_t index)
{
    return index == 0 || compare_ids(group->rows[index - 1], group->rows[index]) != 0;
}

static void add_to_batch(struct cleanup_batch *batch, const struct cleanup_row *row, bool is_new_id)
{
    if (is_new_id) {
        batch->id_count++;
        append_array_element(&batch->ids, row->id);
        if (row->partition_key)
            append_array_element(&batch->partition_keys, row->partition_key);
    }
    const char *comma = batch->xids.size ? "," : "";
    buffer_printf(&batch->id_ordinals, "%s%zu", comma, batch->id_count);
    buffer_printf(&batch->xids, "%s%" PRIu32, comma, row->xid);
    buffer_append_string(&batch->transaction_delivered_flags, comma);
    buffer_append_string(&batch->transaction_delivered_flags,
                         row->is_transaction_delivered ? "t" : "f");
    buffer_append_string(&batch->digests, comma);
    buffer_append(&batch->digests, row->digest.hex, sizeof(row->digest.hex));
}

static bool execute_group(struct cleanup_executor *executor, struct table_group *group,
                          enum cleanup_lock_policy lock_policy, struct error *err)
{
    PQclear(group->unprocessed_rows);
    group->unprocessed_rows = nullptr;
    group->skipped_locked = lock_policy != CLEANUP_SKIP_NONE;
    if (!ensure_statement(executor, group->table, err))
        return false;
    const struct cleanup_statement *statement = &group->table->statement;
    if (!statement->action_sql)
        return true;

    struct cleanup_batch batch = {};
    for (size_t i = 0; i < group->row_count; i++)
        add_to_batch(&batch, group->rows[i], has_new_id(group, i));
    AUTO(string) char *statement_sql = cleanup_statement_build_sql(statement, &batch, lock_policy);
    cleanup_batch_deinit(&batch);
    /* A table that is emptied as it fills looks small to the planner, however bloated it is. */
    const char *scan_setting = statement->is_indexed ? "off" : "on";
    AUTO(string)
    char *sql = string_format("SET LOCAL enable_seqscan = %s; SET LOCAL enable_hashjoin = %s;"
                              " SET LOCAL enable_mergejoin = %s;" SEARCH_PATH_USE_ROLE(LOCAL) "%s",
                              scan_setting, scan_setting, scan_setting, statement_sql);
    group->unprocessed_rows = pg_execute(executor->conn, sql, STATEMENT_TIMEOUT_MS, err);
    if (!group->unprocessed_rows)
        group->table->statement_time_us = 0;
    return group->unprocessed_rows != nullptr;
}

static void describe_lock(struct cleanup_executor *executor, const char *id, const char *xmax,
                          struct error *err)
{
    AUTO(pg_result)
    PGresult *lock_holder =
        pg_run_query(executor->conn, err,
                     "SELECT pid FROM pg_locks WHERE transactionid = '%s' AND granted", xmax);
    error_write(err, ERROR_UNAVAILABLE, "the row with id %.100s is locked", id);
    error_write_hint(err, "Cleanup resumes once the transaction that holds it ends.");
    if (lock_holder && PQntuples(lock_holder) > 0)
        error_write_hint(err, "%s That is in process %s.", err->hint,
                         pg_get_string(lock_holder, 0, "pid"));
}

static void warn_unprocessed_rows(const struct cleanup_statement *statement, size_t changed_count,
                                  size_t skipped_count)
{
    if (changed_count > 0)
        log_warning("--after-publish leaves rows of table %s that have a delivered event's id but "
                    "not its contents; one that is a new event is cleaned up after its delivery",
                    statement->table_name);
    if (skipped_count > 0)
        log_warning("--after-publish had no effect on some rows of table %s: a trigger skipped "
                    "them, or another session changed them first",
                    statement->table_name);
}

/* Reads the outcome of a statement that has committed. */
static bool process_result(struct cleanup_executor *executor, struct table_group *group,
                           struct error *err)
{
    const struct cleanup_statement *statement = &group->table->statement;
    for (size_t i = 0; i < group->row_count; i++)
        group->rows[i]->is_done = true;
    if (!group->unprocessed_rows) {
        log_warning("--after-publish skips rows of table %s, as it or its column %s is gone",
                    statement->table_name, statement->id_column);
        return true;
    }
    bool is_statement_current = group->table->statement_time_us == executor->now_us;
    bool finished = true;
    size_t changed_count = 0;
    size_t skipped_count = 0;
    const PGresult *result = group->unprocessed_rows;
    int result_index = 0;
    int64_t ordinal = 0;
    for (size_t i = 0; i < group->row_count; i++) {
        ordinal += has_new_id(group, i);
        while (result_index < PQntuples(result) &&
               pg_get_integer(result, result_index, "ordinal") < ordinal)
            result_index++;
        if (result_index == PQntuples(result))
            break;
        if (pg_get_integer(result, result_index, "ordinal") != ordinal)
            continue;
        struct cleanup_row *row = group->rows[i];
        const char *state = pg_get_string(result, result_index, "state");
        const char *xid = pg_get_string(result, result_index, "xid");
        if (strcmp(state, "invisible") == 0) {
            row->is_done = false;
            error_write(err, ERROR_UNAVAILABLE, "transaction %s is not visible yet", xid);
            error_write_hint(err, "Its commit may be waiting for a synchronous standby.");
        } else if (strcmp(state, "absent") == 0) {
            row->is_done = !row->partition_key;
            row->key_candidates = nullptr;
            if (!row->is_done && finished)
                error_write(err, ERROR_UNAVAILABLE, "a row's partition key may have changed");
        } else if (strcmp(state, "changed") == 0 && !is_statement_current) {
            row->is_done = false;
            group->table->statement_time_us = 0;
            error_write(err, ERROR_UNAVAILABLE, "its columns may have changed");
        } else if (strcmp(state, "changed") == 0) {
            changed_count++;
        } else if (group->skipped_locked) {
            row->is_done = false;
            row->was_locked = true;
            if (finished)
                describe_lock(executor, row->id, xid, err);
        } else {
            skipped_count++;
        }
        finished = finished && row->is_done;
    }
    warn_unprocessed_rows(statement, changed_count, skipped_count);
    return finished || cleanup_statement_describe_error(statement, executor->cleanup_config, err);
}

/* A lock timeout writes an error to the server's log, so a row known to be locked is skipped. */
static enum cleanup_lock_policy get_initial_lock_policy(const struct table_group *group)
{
    for (size_t i = 0; i < group->row_count; i++)
        if (group->rows[i]->was_locked)
            return CLEANUP_SKIP_LOCKED;
    return CLEANUP_SKIP_NONE;
}

/* Whether a constraint or a trigger failed, which may be due to a single row. */
static bool is_rejection(const struct error *err)
{
    return err->is_user_message || error_has_sqlstate(err, SQLSTATE_CLASS_DATA_EXCEPTION) ||
           error_has_sqlstate(err, SQLSTATE_CLASS_INTEGRITY_CONSTRAINT_VIOLATION) ||
           error_has_sqlstate(err, SQLSTATE_CLASS_EXTERNAL_ROUTINE_EXCEPTION) ||
           error_has_sqlstate(err, SQLSTATE_CLASS_PLPGSQL_ERROR);
}

static bool describe_rejection(const struct cleanup_executor *executor,
                               const struct table_group *group, struct error *err)
{
    /* Only a constraint's own message is known to quote no value. */
    if (err->is_user_message ||
        !error_has_sqlstate(err, SQLSTATE_CLASS_INTEGRITY_CONSTRAINT_VIOLATION))
        error_write(err, ERROR_SETUP, "a trigger or a value caused SQLSTATE %.5s", err->sqlstate);
    if (group->row_count == 1)
        error_write_prefix(err, "the row with id %.100s", group->rows[0]->id);
    error_write_hint(err, "The server's log has the details. The slot does not advance until the "
                          "statement succeeds or the row is removed.");
    return cleanup_statement_describe_error(&group->table->statement, executor->cleanup_config,
                                            err);
}

static bool process_group(struct cleanup_executor *executor, struct table_group *group,
                          struct error *err);

/* Bisects the group, so that a rejected row keeps no other row from being processed. */
// NOLINTNEXTLINE(misc-no-recursion): each level halves the group.
static bool handle_rejection(struct cleanup_executor *executor, struct table_group *group,
                             struct error *err)
{
    struct cleanup_row *first_row = group->rows[0];
    /* One row that is rejected again shows that the cause remains, and ends the batch's retries. */
    executor->remaining_rejections =
        first_row->rejection_count > 0 ? 0 : executor->remaining_rejections - 1;
    describe_rejection(executor, group, err);
    if (group->row_count == 1) {
        first_row->rejection_count++;
        first_row->key_candidates = nullptr;
        return false;
    }
    size_t first_count = group->row_count / 2;
    struct table_group halves[] = {
        {.table = group->table, .rows = group->rows, .row_count = first_count},
        {.table = group->table,
         .rows = group->rows + first_count,
         .row_count = group->row_count - first_count},
    };
    bool finished = true;
    for (size_t i = 0; i < ARRAY_LENGTH(halves); i++) {
        if (executor->remaining_rejections <= 0)
            return false;
        struct error reason;
        if (!process_group(executor, &halves[i], &reason) && finished) {
            *err = reason;
            finished = false;
        }
        PQclear(halves[i].unprocessed_rows);
    }
    return finished;
}

// NOLINTNEXTLINE(misc-no-recursion): see handle_rejection().
static bool process_group(struct cleanup_executor *executor, struct table_group *group,
                          struct error *err)
{
    for (enum cleanup_lock_policy lock_policy = get_initial_lock_policy(group);
         lock_policy <= CLEANUP_SKIP_EVER_LOCKED; lock_policy++) {
        if (execute_group(executor, group, lock_policy, err))
            return process_result(executor, group, err);
        if (lock_policy != CLEANUP_SKIP_LOCKED &&
            !error_has_sqlstate(err, SQLSTATE_LOCK_NOT_AVAILABLE))
            break;
    }
    if (is_rejection(err))
        return handle_rejection(executor, group, err);
    return cleanup_statement_describe_error(&group->table->statement, executor->cleanup_config,
                                            err);
}

/* One commit for many tables. False if each table must be retried in its own transaction. */
static bool execute_in_transaction(struct cleanup_executor *executor, struct table_group *groups,
                                   size_t count)
{
    struct error err;
    bool executed = run_command(executor, "BEGIN", &err);
    for (size_t i = 0; executed && i < count; i++)
        executed = execute_group(executor, &groups[i], get_initial_lock_policy(&groups[i]), &err);
    /* Deferred triggers fire at COMMIT. */
    return run_command(executor, executed ? SEARCH_PATH_USE_ROLE(LOCAL) "COMMIT" : "ROLLBACK",
                       &err) &&
           executed;
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Rejected rows come last, and take turns at being the first of those. */
static int compare_groups(const struct cleanup_row *a, const struct cleanup_row *b)
{
    if (a->rejection_count != b->rejection_count)
        return COMPARE(a->rejection_count, b->rejection_count);
    if (a->table != b->table)
        return COMPARE((uintptr_t)a->table, (uintptr_t)b->table);
    return (a->partition_key != nullptr) - (b->partition_key != nullptr);
}

static int compare_rows(const void *left, const void *right)
{
    const struct cleanup_row *a = *(struct cleanup_row *const *)left;
    const struct cleanup_row *b = *(struct cleanup_row *const *)right;
    int order = compare_groups(a, b);
    return order ? order : compare_ids(a, b);
}

static const char *find_partition_key(struct cleanup_executor *executor,
                                      const struct cleanup_row *row)
{
    /* execute_group() tries again, and reports the error. */
    struct error ignored_error;
    if (row->table->partition_column_index == PARTITION_COLUMN_UNKNOWN)
        ensure_statement(executor, row->table, &ignored_error);
    int column_index = row->table->partition_column_index;
    const char *value = row->key_candidates;
    if (!value || column_index < 0)
        return nullptr;
    for (int i = 0; i < column_index; i++)
        value += strlen(value) + 1;
    return *value ? value : nullptr;
}

static bool is_rejected(const struct table_group *group)
{
    return group->rows[0]->rejection_count > 0;
}

/* How many of the first groups can share a transaction. */
static size_t count_combinable_groups(const struct table_group *groups, size_t group_count)
{
    size_t count = 1;
    while (count < group_count && count < MAX_TABLES_PER_TRANSACTION &&
           !is_rejected(&groups[count]))
        count++;
    return count;
}

bool cleanup_executor_process_rows(struct cleanup_executor *executor, struct cleanup_row **rows,
                                   size_t row_count, int64_t now_us, struct error *err)
{
    executor->now_us = now_us;
    executor->remaining_rejections = MAX_REJECTIONS_PER_BATCH;
    if (!ensure_connection(executor, err))
        return false;

    for (size_t i = 0; i < row_count; i++)
        rows[i]->partition_key = find_partition_key(executor, rows[i]);
    qsort(rows, row_count, sizeof(struct cleanup_row *), compare_rows);
    struct table_group *groups = memory_new(row_count, sizeof(*groups));
    size_t group_count = 0;
    for (size_t i = 0; i < row_count; i++) {
        if (i == 0 || rows[i]->rejection_count > 0 || compare_groups(rows[i - 1], rows[i]) != 0)
            groups[group_count++] = (struct table_group){.table = rows[i]->table, .rows = &rows[i]};
        groups[group_count - 1].row_count++;
    }

    bool finished = true;
    bool committed = false;
    for (size_t i = 0, transaction_end = 0; i < group_count; i++) {
        if (is_rejected(&groups[i]) && executor->remaining_rejections <= 0 && !finished)
            break;
        if (i == transaction_end) {
            size_t count = count_combinable_groups(&groups[i], group_count - i);
            transaction_end = i + count;
            committed = count > 1 && execute_in_transaction(executor, &groups[i], count);
        }
        struct error reason;
        if (!(committed ? process_result : process_group)(executor, &groups[i], &reason) &&
            finished) {
            *err = reason;
            finished = false;
        }
        PQclear(groups[i].unprocessed_rows);
    }
    free(groups);
    return finished;
}
