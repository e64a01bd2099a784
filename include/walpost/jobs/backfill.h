/* `init --existing-rows send`: the rows that are older than the slot, and then the slot. */
#pragma once

#include "walpost/postgres/catalog.h"

/*
 * Sends the tables' rows (--where, --order-by) from the snapshot of a temporary slot. Only once
 * Kafka has them all does it create --slot, at that snapshot, and as a failover slot where the
 * server has those. The tables and the publication must be committed. It makes its own connections.
 */
[[nodiscard]] bool backfill_run(const struct config *config, const struct catalog *catalog,
                                struct error *err);
