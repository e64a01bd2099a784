/* Deletes the checkpoints of the default mode, and the baseline that is stored with them. */
#pragma once

#include "walpost/postgres/connection.h"

/* Fails if the slot is in use. Also tells whether Kafka has an exactly-once checkpoint. Blocks. */
[[nodiscard]] bool checkpoint_retirement_run(PGconn *conn, const struct config *config,
                                             bool *has_transactional_checkpoint, struct error *err);
