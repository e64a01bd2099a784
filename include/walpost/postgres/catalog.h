/*
 * What the catalog says about the server, the slot, the publication and the tables, with no
 * validation. A role with only LOGIN and REPLICATION can read it all, and it locks no user table.
 * No text is NULL: what is absent is "".
 */
#pragma once

#include "walpost/model/position.h"
#include "walpost/postgres/connection.h"

struct catalog_server {
    int version; /* as 150020 */
    const char *database;
    const char *application_name;
    const char *wal_level;
    const char *synchronous_standby_names;
    const char *synchronized_slots; /* synchronized_standby_slots */
    const char *idle_slot_timeout;  /* "" if there is none */
    const char *inactive_slot;      /* an inactive slot of another plugin in this database */
    const char *inactive_slot_plugin;
    bool in_recovery;
    bool hot_standby_feedback;
    bool unlimited_retention;
    bool has_standbys; /* there is a physical slot */
    int wal_sender_timeout_ms;
    int max_wal_senders;
    int max_replication_slots;
    int free_slot_count;
    lsn_t wal_end;
    int64_t time_s;
};

struct catalog_slot {
    bool exists;
    const char *plugin; /* "" for a physical slot */
    const char *database;
    const char *invalidation_reason; /* why it can no longer be used */
    bool is_unreserved;              /* the next checkpoint may invalidate it */
    bool is_beyond_wal_end;          /* it is confirmed beyond the end of the WAL */
    bool two_phase;
    bool failover;
    bool synced;
    int active_pid;
    lsn_t confirmed_lsn; /* 0 while it is being created */
};

struct catalog_publication {
    bool exists;
    bool publishes_inserts;
    bool publishes_updates_or_deletes;
    const char *other_operations; /* what it publishes beside inserts: ", update, delete" */
    bool via_partition_root;
    bool is_empty;
    const char *comment;
    bool is_writable;            /* this session may set its comment */
    const char *unlisted_tables; /* JSON, from OID to name: members that are not in --table */
};

struct catalog_table {
    uint32_t oid; /* 0 if it is missing; the names then say where it would be created */
    const char *schema;
    const char *name;
    const char *sql_name;
    const char *similar_table; /* of a missing table: one in another schema or letter case */
    char relkind;
    const char *unlogged_table;    /* itself or a partition whose rows never reach the WAL */
    const char *unsupported_child; /* a table that inherits from it and is not among the tables */
    /* a partition into which an old snapshot can insert unpublished rows */
    const char *detaching_partition;
    bool has_children;
    bool has_message_function; /* NAME_emit_message */
    bool has_replica_identity;
    bool is_readable; /* this role sees all its rows */
    bool is_published;
    /* the columns that are not published, each between line feeds */
    const char *unpublished_columns;
    const char *published_as; /* the ancestor under whose name its rows are sent */
    const char *row_filter;
    const char *filter_columns; /* JSON: [name, type, not null] of those that a filter may use */

    /* Set by row_filter_analyze(). */
    bool filter_differs;        /* from --row-filter */
    bool filter_drops_null_key; /* --row-filter is NULL where the key column is */
};

struct catalog {
    struct catalog_server server;
    struct catalog_slot slot;
    struct catalog_publication publication;
    struct catalog_table *tables; /* one for each --table, less repeats */
    size_t table_count;

    /* The queries that gave `publication` and `tables`, which the monitor repeats. */
    char *publication_query;
    char *tables_query;
    PGresult *results[3];
};

/* Release `catalog` either way. */
[[nodiscard]] bool catalog_read(PGconn *conn, const struct config *config, struct catalog *catalog,
                                struct error *err);
void catalog_deinit(struct catalog *catalog);
static inline void auto_catalog(struct catalog *catalog)
{
    catalog_deinit(catalog);
}

/* A relation like pg_publication_namespace, which is empty on a server that lacks that catalog. */
const char *catalog_get_schema_members_sql(int server_version);
