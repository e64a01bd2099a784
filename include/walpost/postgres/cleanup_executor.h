/* Deletes or marks rows for --after-publish. Blocks; one thread at a time uses an executor. */
#pragma once

#include "walpost/postgres/cleanup_statement.h"

/* The values of `partition_column_index` that are not an index. */
static constexpr int PARTITION_COLUMN_UNKNOWN = -1;
static constexpr int PARTITION_COLUMN_NONE = -2;

/* One column layout of a table's rows. */
struct cleanup_table {
    struct relation *relation;        /* the id column, then the other columns of the digest */
    struct relation *source_relation; /* all columns, as the rows have them */
    /* In `source_relation`. The executor sets it, and any thread may read it. */
    _Atomic int partition_column_index;

    /* Owned by the executor. */
    struct cleanup_statement statement;
    int64_t statement_time_us;
};

struct cleanup_row {
    struct cleanup_table *table;
    const char *id;
    /*
     * A string for each column of `source_relation`, one after the other: its value if that may be
     * the partition key, and otherwise empty. NULL to search every partition.
     */
    const char *key_candidates;
    const char *partition_key; /* chosen by the executor */
    struct cleanup_digest digest;
    uint32_t xid;                  /* the transaction that inserted it, or 0 */
    uint32_t rejection_count;      /* how often a constraint or a trigger has rejected it alone */
    bool is_transaction_delivered; /* so is every other event of that transaction */
    bool was_locked;               /* at the last attempt */
    bool is_done;                  /* processed, absent, or skipped with a warning */
};

struct cleanup_executor;

/* Both arguments must outlive it. It connects when it needs to. */
struct cleanup_executor *cleanup_executor_new(const struct config *config,
                                              const struct cleanup_config *cleanup_config);
void cleanup_executor_free(struct cleanup_executor *executor);

/*
 * Sets `is_done` on each row whose work is committed, and sorts `rows` by table and id. False, with
 * one of the reasons, if any must be tried again. Its lock_timeout is 20 ms.
 */
[[nodiscard]] bool cleanup_executor_process_rows(struct cleanup_executor *executor,
                                                 struct cleanup_row **rows, size_t row_count,
                                                 int64_t now_us, struct error *err);
