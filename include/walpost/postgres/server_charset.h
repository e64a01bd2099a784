/*
 * Rows are read in the database's own encoding, and converted in walpost. If Postgres converted
 * them, one character with no equivalent in UTF-8 would fail the whole stream or scan.
 */
#pragma once

#include "walpost/postgres/connection.h"
#include "walpost/protocol/charset.h"

/* Stops the conversion of output. `scope` is SESSION or LOCAL, as for SEARCH_PATH_USE_ROLE. */
#define CLIENT_ENCODING_USE_SERVER(scope)                                                          \
    "SELECT pg_catalog.set_config('client_encoding',"                                              \
    " pg_catalog.current_setting('server_encoding'), " SEARCH_PATH_IS_LOCAL_##scope ");"

/* Reads the server's own conversion table. `*charset` is nullptr for UTF8 and SQL_ASCII. */
[[nodiscard]] bool server_charset_fetch(PGconn *conn, struct charset **charset, struct error *err);
