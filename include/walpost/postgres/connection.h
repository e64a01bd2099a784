/*
 * Makes connections. Any one thread may use one.
 *
 * Each is a `replication=database` one, which does not hold up a smart shutdown and speaks only the
 * simple query protocol: values go into SQL through pg_quote_literal().
 */
#pragma once

#include "walpost/model/config.h"
#include "walpost/postgres/query.h"
#include "walpost/postgres/search_path.h"

#include <netdb.h>

DEFINE_AUTO(pg_connection, PGconn *, PQfinish)

/* ERROR_USAGE, which repeats nothing of `conninfo`, unless libpq reads it as it was meant. */
[[nodiscard]] bool pg_validate_conninfo(const char *conninfo, struct error *err);

/*
 * Connects, with fresh credentials, to the same host as `same_host_as`, or with NULL as --postgres
 * says (the primary, if that lists several). Pins the encoding, search_path and the settings that
 * shape text. Notices go to the log. Fails with ERROR_UNAVAILABLE, or ERROR_SETUP for credentials,
 * privileges, a missing database or a pooler. The connection is in libpq's non-blocking mode.
 */
PGconn *pg_connect(const struct config *config, PGconn *same_host_as, struct error *err);

/* The server that a connection reached. Unlike a PGconn, it can be copied to another thread. */
struct pg_endpoint {
    char host[NI_MAXHOST];
    char address[NI_MAXHOST];
    char port[NI_MAXSERV];
};

struct pg_endpoint pg_get_endpoint(const PGconn *conn);

/* pg_connect() for a thread that does not own the other connection. `endpoint` may be NULL. */
PGconn *pg_connect_to_endpoint(const struct config *config, const struct pg_endpoint *endpoint,
                               struct error *err);
