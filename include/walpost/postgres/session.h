/* Connects, validates the catalog and acquires the slot. It blocks, so `run` calls it on a worker
 * thread. */
#pragma once

#include "walpost/policy/timeline.h"
#include "walpost/postgres/server_charset.h"
#include "walpost/postgres/slot_status.h"

/* A server process. The start time guards against a reused pid. */
struct walsender_id {
    int pid;
    char backend_start[48];
    int64_t server_start_us;
};

/* What one session hands to the next. All zeros before the first. */
struct reconnect_state {
    struct walsender_id walsender;
    struct baseline_cache baseline_cache;
    bool is_baseline_in_kafka; /* so a new process finds the gaps that `baseline_cache` shows */
    /* A server with another start time may have another history, so `start_lsn` is not used. */
    int64_t verified_server_start_us;
    struct error rewind_error; /* kept, since the WAL soon grows past the position that showed it */
    lsn_t startup_lsn; /* set once, if asked for: every commit before that moment lies below it */
};

struct session_request {
    const struct config *config;
    bool use_slot_copy;     /* stream a temporary copy of the slot, and leave the slot alone */
    bool needs_startup_lsn; /* see reconnect_state */
    bool is_reconnect;      /* an earlier session passed the validation */
    int64_t validated_at_s; /* when the monitor last found the catalog unchanged, or 0 */
    struct resume_point resume_point;
    lsn_t start_lsn; /* at or before `resume_point`; 0 for the slot's own position */
    struct reconnect_state *reconnect_state;
};

enum session_outcome {
    SESSION_STREAMING,
    SESSION_SLOT_ACTIVE,   /* in another process; only `query_conn` is open */
    SESSION_FAILED,        /* see `err` */
    SESSION_INVALID_SETUP, /* see `err` and the inspection's diagnostics */
    SESSION_DIVERGED, /* a gap that only `resume_point` or the cached baseline shows; see `err` */
};

struct session {
    enum session_outcome outcome;
    struct error err;

    PGconn *query_conn;
    PGconn *stream_conn;
    struct inspection inspection;
    struct charset *charset; /* NULL unless the stream's text needs conversion */
    struct server_identity identity;
    struct position valid_limit; /* from timeline_find_valid_limit() */
    char *relay_id;              /* the relay's name: system id, database and slot */
    int walsender_pid;
    int64_t server_start_us;
    lsn_t stream_start_lsn; /* the stream has every commit at or after this */
    /* With one of the inspection's deferred errors: an LSN above every earlier commit. */
    lsn_t stop_lsn;
    struct slot_status slot_status; /* taken last, if the session got that far */
};

/* Never NULL. */
struct session *session_open(const struct session_request *request);
void session_free(struct session *session);

/*
 * Closes `old_conn` and streams the slot on a new connection, leaving it inactive too briefly for a
 * standby relay to acquire it. With `advance_restart_lsn`, it first calls
 * slot_advance_restart_lsn(). Blocks.
 */
PGconn *session_restart_stream(const struct config *config, const struct pg_endpoint *endpoint,
                               PGconn *old_conn, lsn_t lsn, bool advance_restart_lsn,
                               struct reconnect_state *reconnect_state, struct error *err);
