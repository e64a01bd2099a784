/*
 * The statement that cleans up a batch of one table's rows.
 *
 * An id alone does not prove that a row was delivered, since ids can be used again. So the row must
 * also have been written by the event's own transaction, or still give the same record. The second
 * test covers savepoints, replays and updates to other columns.
 */
#pragma once

#include "walpost/model/cleanup_config.h"
#include "walpost/postgres/connection.h"
#include "walpost/record/cleanup_digest.h"
#include "walpost/util/buffer.h"

/* Zeroed, it is safe to release. */
struct cleanup_statement {
    char *table_name;      /* qualified and quoted */
    char *table_reference; /* the table as the statement names it */
    /* the statement up to its WHERE; NULL if the table or its id column is gone */
    char *action_sql;
    char *id_column; /* the id column, quoted */
    char *id_type;   /* qualified; for a domain, its base type */
    char *id_equals; /* the qualified equality operator of `id_type` */
    char *match_sql; /* whether a row with the right id is the one that was delivered */
    bool is_indexed;

    /* The first column of the partition key; NULL if no value can select a partition. */
    char *partition_column;
    char *partition_type; /* qualified */
    uint32_t partition_type_oid;
    bool has_partition_key_index; /* which the planner could prefer to the id's */
};

/* A batch, as the elements of parallel arrays. All zeros is empty. */
struct cleanup_batch {
    /* One element for each distinct id and partition key. */
    size_t id_count;
    struct buffer ids;
    struct buffer partition_keys; /* empty to search every partition */

    /* One element for each event. */
    struct buffer id_ordinals; /* the element of `ids`, from 1 */
    struct buffer xids;
    struct buffer transaction_delivered_flags;
    struct buffer digests;
};

/* Which rows to skip. SKIP LOCKED would need the UPDATE privilege, even to delete. */
enum cleanup_lock_policy {
    CLEANUP_SKIP_NONE,
    CLEANUP_SKIP_LOCKED,      /* those that one running transaction has locked */
    CLEANUP_SKIP_EVER_LOCKED, /* also multixact locks, which look like released locks */
};

/* What a connection needs before it runs the statement. `scope` is SESSION or LOCAL. */
#define CLEANUP_SETTINGS_SQL(scope, lock_timeout)                                                  \
    "SET " scope " row_security = off; SET " scope " work_mem = '16MB'; SET " scope                \
    " lock_timeout = '" lock_timeout "'"

/* `row_layout` has the id column, then the digest's others. Release `statement` either way. */
[[nodiscard]] bool cleanup_statement_init(struct cleanup_statement *statement, PGconn *conn,
                                          const struct relation *row_layout,
                                          const struct cleanup_config *cleanup_config,
                                          struct error *err);
void cleanup_statement_deinit(struct cleanup_statement *statement);

/*
 * The statement returns each unprocessed element of `ids`: its `ordinal` from 1, a `state` and an
 * `xid`. The state is 'invisible' if an event's transaction `xid` is not visible yet, 'skipped' if
 * a trigger or a lock of transaction `xid` prevented the action, 'changed' if the row with the id
 * is not the delivered one, or 'absent'. The caller frees it, and runs it under the role's
 * search_path, which the table's triggers need.
 */
char *cleanup_statement_build_sql(const struct cleanup_statement *statement,
                                  struct cleanup_batch *batch,
                                  enum cleanup_lock_policy lock_policy);
void cleanup_batch_deinit(struct cleanup_batch *batch);

/* Adds the table and the fix to an error from the statement. Always false. */
bool cleanup_statement_describe_error(const struct cleanup_statement *statement,
                                      const struct cleanup_config *cleanup_config,
                                      struct error *err);

/* The warning for a statement that is not `is_indexed`. */
void cleanup_statement_describe_missing_index(const struct cleanup_statement *statement,
                                              struct error *warning);
