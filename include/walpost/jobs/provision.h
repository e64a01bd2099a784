/* One try at `init`: creates what is missing, or with --print prints the SQL. */
#pragma once

#include "walpost/postgres/connection.h"

/* Waits for any other init of this database. After a failure the connection is unusable. */
[[nodiscard]] bool provision_run(PGconn *conn, const struct config *config, struct error *err);
