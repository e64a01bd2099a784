/* Turns a failed connection attempt into an error with a kind and a hint. */
#pragma once

#include "walpost/util/error.h"

#include <libpq-fe.h>

/* Describes `conn`, which failed to connect with verbose errors on. Always false. */
bool connection_error_describe(const PGconn *conn, struct error *err);

/* Describes a connection that reached the server as an ordinary one. Always false. */
bool connection_error_describe_pooler(const PGconn *conn, struct error *err);
