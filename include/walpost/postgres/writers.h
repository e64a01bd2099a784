/* Waits for the transactions that may have written under an earlier state of the catalog. */
#pragma once

#include "walpost/postgres/query.h"

/* Returns once every transaction that has an ID now has ended, and logs what it waits for. */
[[nodiscard]] bool writers_wait(PGconn *conn, struct error *err);
