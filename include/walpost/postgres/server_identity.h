/* The system identifier and timeline history of a connection's server. */
#pragma once

#include "walpost/policy/timeline.h"
#include "walpost/postgres/connection.h"

/* The caller frees `identity->timeline_history`. */
[[nodiscard]] bool server_identity_fetch(PGconn *conn, struct server_identity *identity,
                                         struct error *err);

/* The name of the relay that reads `slot` there. The caller frees it. */
char *relay_id_format(const PGconn *conn, uint64_t system_id, const char *slot);

/* The same, for a caller that has no system identifier yet; NULL if that fails. */
char *relay_id_fetch(PGconn *conn, const char *slot, struct error *err);
