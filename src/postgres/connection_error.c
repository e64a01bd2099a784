/* libpq gives no code for a failed connection, so this parses its verbose message. */
#include "walpost/postgres/connection_error.h"

#include "walpost/postgres/query.h"
#include "walpost/postgres/sqlstate.h"
#include "walpost/util/buffer.h"
#include "walpost/util/string.h"

#include <stdio.h>

/* The server's errors read "FATAL:  28P01: text", in its language. */
static const char *find_sqlstate(const char *line)
{
    for (const char *cursor = line; (cursor = strstr(cursor, ":  ")); cursor++) {
        const char *sqlstate = cursor + 3;
        if (strspn(sqlstate, "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") == 5 && sqlstate[5] == ':' &&
            sqlstate[6])
            return sqlstate;
    }
    return nullptr;
}

/* Takes the reason from each attempt's line, leaving out advice and source locations. */
static void parse_reasons(const char *message, struct buffer *reasons, char sqlstate[6])
{
    AUTO(string) char *copy = string_copy(message);
    char *rest = copy;
    for (const char *line; (line = strsep(&rest, "\n"));) {
        if (!*line || *line == '\t' || strstr(line, "LOCATION:  ") == line)
            continue;
        const char *found = find_sqlstate(line), *failed = strstr(line, " failed: ");
        if (found) {
            snprintf(sqlstate, 6, "%.5s", found);
            line = found + 7;
        } else if (failed && strstr(line, "connection to server ") == line) {
            line = failed + strlen(" failed: ");
        }
        if (!strstr(buffer_get_string(reasons), line))
            buffer_printf(reasons, "%s%s", reasons->size ? "; " : "", line);
    }
}

static const char password_hint[] =
    "Check the user in --postgres, and give its password by --postgres-password-file, "
    "--postgres-password-command or PGPASSWORD.";
static const char tls_hint[] =
    "Check sslmode, sslrootcert, sslcert and sslkey in --postgres, and that the host is named as "
    "in the server's certificate.";

/* The first match applies. An empty `sqlstate` stands for libpq's own errors. */
static const struct error_pattern {
    const char *sqlstate;
    const char *substring;
    enum error_kind kind;
    const char *hint;
} error_patterns[] = {
    {SQLSTATE_INVALID_PASSWORD, "", ERROR_SETUP, password_hint},
    {SQLSTATE_INVALID_AUTHORIZATION_SPECIFICATION, "certificate", ERROR_SETUP, tls_hint},
    {SQLSTATE_INVALID_AUTHORIZATION_SPECIFICATION, "pg_hba.conf", ERROR_SETUP,
     "Add a line for this host, database and user to pg_hba.conf and reload Postgres. Logical "
     "replication needs the database's name there, not the word replication."},
    {SQLSTATE_INVALID_AUTHORIZATION_SPECIFICATION, "", ERROR_SETUP, password_hint},
    {SQLSTATE_INVALID_CATALOG_NAME, "", ERROR_SETUP, "Name the outbox's database in --postgres."},
    {SQLSTATE_INSUFFICIENT_PRIVILEGE, "CONNECT", ERROR_SETUP,
     "Run: GRANT CONNECT ON DATABASE name TO role;"},
    {SQLSTATE_TOO_MANY_CONNECTIONS, "(currently 0)", ERROR_SETUP,
     "Run: ALTER SYSTEM SET wal_level = logical; ALTER SYSTEM SET max_wal_senders = 10; then "
     "restart Postgres."},
    {SQLSTATE_TOO_MANY_CONNECTIONS, "max_wal_senders", ERROR_UNAVAILABLE,
     "Raise max_wal_senders (ALTER SYSTEM SET max_wal_senders = 20;) and restart Postgres."},
    {SQLSTATE_PROTOCOL_VIOLATION, "authentication failed", ERROR_SETUP, password_hint},
    {SQLSTATE_INVALID_PARAMETER_VALUE, "", ERROR_SETUP,
     "Correct the options in --postgres or PGOPTIONS."},
    {SQLSTATE_UNDEFINED_OBJECT, "", ERROR_SETUP, "Correct the options in --postgres or PGOPTIONS."},
    {"", "no password supplied", ERROR_SETUP, password_hint},
    {"", "certificate", ERROR_SETUP, tls_hint},
    {"", "private key", ERROR_SETUP, tls_hint},
    {"", "unknown ca", ERROR_SETUP, tls_hint},
    {"", "does not support SSL", ERROR_SETUP, tls_hint},
    {"", "channel binding", ERROR_SETUP, tls_hint},
    {"", "invalid ", ERROR_SETUP, "Correct --postgres, or libpq's PG* variables."},
    {"", "could not match", ERROR_SETUP, "Give --postgres one port, or one for each host."},
    {"", "hot standby", ERROR_UNAVAILABLE, "One of the hosts in --postgres must be the primary."},
    {"", "", ERROR_UNAVAILABLE, "Check the host and port in --postgres, and that Postgres is up."},
};

bool connection_error_describe_pooler(const PGconn *conn, struct error *err)
{
    error_write(err, ERROR_SETUP,
                "%s:%s does not pass on replication connections: a pooler is in the way",
                PQhost(conn), PQport(conn));
    return error_set_hint(err, "Give --postgres a direct connection to the server, or go through "
                               "PgBouncer 1.23 or later.");
}

bool connection_error_describe(const PGconn *conn, struct error *err)
{
    AUTO(buffer) struct buffer buffer = {};
    char sqlstate[6] = "";
    parse_reasons(PQerrorMessage(conn), &buffer, sqlstate);
    const char *reasons = buffer_get_string(&buffer);
    if (strstr(reasons, "unsupported startup parameter"))
        return connection_error_describe_pooler(conn, err);

    const char *host = PQhost(conn), *port = PQport(conn);
    AUTO(string)
    char *address = *host && port ? string_format(" at %s:%s", host, port) : string_copy("");
    error_write(err, ERROR_UNAVAILABLE, "could not connect to Postgres%s: %s", address, reasons);
    memcpy(err->sqlstate, sqlstate, sizeof(err->sqlstate));
    for (const struct error_pattern *pattern = error_patterns;
         pattern < error_patterns + ARRAY_LENGTH(error_patterns); pattern++) {
        if (strcmp(sqlstate, pattern->sqlstate) == 0 && strstr(reasons, pattern->substring)) {
            err->kind = pattern->kind;
            return error_set_hint(err, "%s", pattern->hint);
        }
    }
    if (!error_has_sqlstate(err, SQLSTATE_INSUFFICIENT_PRIVILEGE))
        return false;
    AUTO(string) char *role = pg_quote_identifier(PQuser(conn));
    err->kind = ERROR_SETUP;
    return error_set_hint(
        err, "Run: ALTER ROLE %s REPLICATION; or on RDS: GRANT rds_replication TO %s;", role, role);
}
