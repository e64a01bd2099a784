/* Sends the rows that are in the outbox tables, as the records that `run` would make of them. */
#pragma once

#include "walpost/postgres/connection.h"

struct replay;

/* Connects and checks all that it can on the Postgres side. The slot need not exist. */
struct replay *replay_new(const struct config *config, struct error *err);
void replay_free(struct replay *replay);
DEFINE_AUTO(replay, struct replay *, replay_free)

/* For connecting to the same host. */
PGconn *replay_get_connection(const struct replay *replay);

/* Starts the scan in the exported `snapshot`, or in a new snapshot if that is nullptr. */
[[nodiscard]] bool replay_begin(struct replay *replay, const char *snapshot, struct error *err);

/* True once Kafka has every row, and --after-publish is done. Shows progress. */
[[nodiscard]] bool replay_send_rows(struct replay *replay, struct error *err);
