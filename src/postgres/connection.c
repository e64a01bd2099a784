/*
 * Makes connections. Hosts are tried here, one by one: libpq's polling interface has no timeout,
 * and gives up on the whole list at a host that accepts and then closes, as a load balancer does.
 */
#include "walpost/postgres/connection.h"

#include "walpost/observability/log.h"
#include "walpost/postgres/connection_error.h"
#include "walpost/postgres/sqlstate.h"
#include "walpost/system/deadline.h"
#include "walpost/system/secret.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

static constexpr int DEFAULT_CONNECT_TIMEOUT_S = 5;
static constexpr int MAX_CONNECT_TIMEOUT_S = 3600;

#define KEEPALIVE_IDLE_S "15"
#define KEEPALIVE_INTERVAL_S "5"
#define KEEPALIVE_COUNT "3"

DEFINE_AUTO(options, PQconninfoOption *, PQconninfoFree)

/* What one attempt overrides in --postgres. NULL and "" leave a value as it is. */
struct connect_params {
    const char *conninfo;
    const char *password;
    const char *host;
    const char *address;
    const char *port;
    const char *target_session_attrs;
    int timeout_s;
};

static const char *get_option_value(const PQconninfoOption *options, const char *keyword)
{
    for (; options && options->keyword; options++)
        if (options->val && strcmp(options->keyword, keyword) == 0)
            return options->val;
    return "";
}

bool pg_validate_conninfo(const char *conninfo, struct error *err)
{
    /* libpq's own message would repeat the password. */
    AUTO(options) PQconninfoOption *options = PQconninfoParse(conninfo, nullptr);
    const char *host = get_option_value(options, "host"), *port = get_option_value(options, "port");
    bool is_uri = strstr(conninfo, "postgres://") == conninfo ||
                  strstr(conninfo, "postgresql://") == conninfo;
    const char *path = is_uri ? strchr(strstr(conninfo, "//") + 2, '/') : nullptr;
    bool split_password = (*host && *host != '/' && strchr(host + 1, '@')) ||
                          (path && memchr(path, '@', strcspn(path, "?")));
    if (options && !split_password && !port[strspn(port, "0123456789, ")])
        return true;

    error_write(err, ERROR_USAGE, "--postgres is not a valid connection string");
    if (strstr(conninfo, "jdbc:") == conninfo)
        return error_set_hint(err,
                              "Leave out \"jdbc:\", and use libpq's names for any parameters.");
    if (is_uri)
        return error_set_hint(err,
                              "Check the port and the parameters' names. In a password, write @ "
                              "as %%40, / as %%2F and %% as %%25.");
    return error_set_hint(err,
                          "Write postgres://user@host:5432/database, or libpq's keywords as in "
                          "\"host=db port=5432 user=app dbname=shop\".");
}

/* The options that libpq would use, from --postgres, a service file and the environment. */
static PQconninfoOption *resolve_options(const char *conninfo)
{
    /* libpq gathers them only to connect. The invalid value stops it before it opens a socket. */
    const char *const keywords[] = {"dbname", "channel_binding", nullptr};
    const char *const values[] = {conninfo, "invalid", nullptr};
    AUTO(pg_connection) PGconn *conn = PQconnectStartParams(keywords, values, 1);
    return PQconninfo(conn);
}

static void log_notice(void *, const PGresult *notice)
{
    const char *message = PQresultErrorField(notice, PG_DIAG_MESSAGE_PRIMARY);
    /* A notice with a context comes from a function or a trigger, and may quote a row. */
    if (PQresultErrorField(notice, PG_DIAG_CONTEXT))
        log_warning("a function or trigger raised a notice with SQLSTATE %s: see the server's log",
                    PQresultErrorField(notice, PG_DIAG_SQLSTATE));
    else
        log_warning("Postgres says: %s", message ? message : PQresultErrorMessage(notice));
}

static PGconn *start_connection(const struct connect_params *params)
{
    /* What comes before dbname is a default, and what follows it overrides the user's value. */
    const char *const pairs[][2] = {
        {"fallback_application_name", "walpost"},
        {"keepalives_idle", KEEPALIVE_IDLE_S},
        {"keepalives_interval", KEEPALIVE_INTERVAL_S},
        {"keepalives_count", KEEPALIVE_COUNT},
        {"dbname", params->conninfo},
        {"replication", "database"},
        {"client_encoding", "UTF8"},
        {"password", params->password},
        {"host", params->host},
        {"hostaddr", params->address},
        {"port", params->port},
        {"target_session_attrs", params->target_session_attrs},
    };
    const char *keywords[ARRAY_LENGTH(pairs) + 1] = {}, *values[ARRAY_LENGTH(pairs) + 1] = {};
    for (size_t i = 0; i < ARRAY_LENGTH(pairs); i++) {
        keywords[i] = pairs[i][0];
        values[i] = pairs[i][1];
    }
    PGconn *conn = PQconnectStartParams(keywords, values, 1);
    if (!conn)
        abort();
    PQsetNoticeReceiver(conn, log_notice, nullptr);
    PQsetErrorVerbosity(conn, PQERRORS_VERBOSE);
    return conn;
}

static bool wait_for_connection(PGconn *conn, int timeout_s, struct error *err)
{
    int64_t deadline_ms = deadline_from_timeout(timeout_s * 1000);
    bool timed_out = false;
    PostgresPollingStatusType poll_status = PGRES_POLLING_WRITING;
    while (PQstatus(conn) != CONNECTION_BAD && poll_status != PGRES_POLLING_FAILED) {
        if (poll_status == PGRES_POLLING_OK)
            return true;
        short events = poll_status == PGRES_POLLING_READING ? POLLIN : POLLOUT;
        timed_out = !deadline_poll_fd(deadline_ms, PQsocket(conn), events);
        if (timed_out) {
            if (PQstatus(conn) != CONNECTION_STARTED)
                break;
            /* This fails the pending connect(), so libpq goes on to the host's next address. */
            shutdown(PQsocket(conn), SHUT_RDWR);
            deadline_ms = deadline_from_timeout(timeout_s * 1000);
        }
        poll_status = PQconnectPoll(conn);
    }
    if (!timed_out)
        return connection_error_describe(conn, err);
    error_write(err, ERROR_UNAVAILABLE,
                "could not connect to Postgres at %s:%s: no answer within %d s", PQhost(conn),
                PQport(conn), timeout_s);
    return error_set_hint(err,
                          "Check the host and port in --postgres, and any firewall on the way.");
}

/* Before any SET, which a pooler would leave behind in a session that the application shares. */
static bool check_walsender(PGconn *conn, struct error *err)
{
    if (pg_run_command(conn, err, "IDENTIFY_SYSTEM"))
        return true;
    return error_has_sqlstate(err, SQLSTATE_SYNTAX_ERROR) &&
           connection_error_describe_pooler(conn, err);
}

static bool set_session_parameters(PGconn *conn, struct error *err)
{
    /* From a SQL_ASCII database, UTF8 would make one odd byte an error at every replay. */
    const char *encoding = PQparameterStatus(conn, "server_encoding");
    bool is_sql_ascii = encoding && strcmp(encoding, "SQL_ASCII") == 0;
    return pg_run_command(
        conn, err,
        SEARCH_PATH_SAVE_AND_PIN
        "SET client_encoding = '%s'; SET DateStyle = ISO; SET IntervalStyle = postgres;"
        "SET TimeZone = 'UTC'; SET bytea_output = hex; SET extra_float_digits = 3;"
        "SET client_min_messages = warning; SET standard_conforming_strings = on;"
        "SET quote_all_identifiers = off; SET jit = off;"
        "SET default_transaction_isolation = 'read committed';"
        "SET statement_timeout = 0; SET lock_timeout = 0;"
        "SET idle_in_transaction_session_timeout = 0;%s%s",
        is_sql_ascii ? "SQL_ASCII" : "UTF8",
        PQserverVersion(conn) >= PG_MIN_SUPPORTED_VERSION ? "SET idle_session_timeout = 0;" : "",
        PQserverVersion(conn) >= PG_VERSION_TRANSACTION_TIMEOUT ? "SET transaction_timeout = 0;"
                                                                : "");
}

/*
 * Makes the backend, which occupies one of max_wal_senders, end when walpost does. Keepalives
 * detect a client that is unreachable, and the connection check one that has gone during a
 * statement. A wait for a synchronous standby is never checked, and could take the sender that the
 * standby needs, so commits wait only for the local flush.
 */
static bool bind_backend_to_client(PGconn *conn, struct error *err)
{
    if (!pg_run_command(
            conn, err,
            "SET synchronous_commit = local; SET tcp_keepalives_idle = " KEEPALIVE_IDLE_S
            "; SET tcp_keepalives_interval = " KEEPALIVE_INTERVAL_S
            "; SET tcp_keepalives_count = " KEEPALIVE_COUNT))
        return false;
    /* A server on Windows refuses the value, and one before Postgres 14 the name. */
    struct error failure;
    if (pg_run_command(conn, &failure, "SET client_connection_check_interval = %d",
                       PG_CLIENT_CHECK_INTERVAL_MS) ||
        failure.kind == ERROR_SETUP)
        return true;
    *err = failure;
    return false;
}

static PGconn *connect_to_host(const struct connect_params *params, struct error *err)
{
    PGconn *conn = start_connection(params);
    if (wait_for_connection(conn, params->timeout_s, err)) {
        PQsetErrorVerbosity(conn, PQERRORS_TERSE);
        PQsetnonblocking(conn, 1);
        if (check_walsender(conn, err) && set_session_parameters(conn, err) &&
            bind_backend_to_client(conn, err))
            return conn;
    }
    PQfinish(conn);
    return nullptr;
}

static size_t count_list_items(const char *list)
{
    size_t count = *list != '\0';
    for (; *list; list++)
        count += *list == ',';
    return count;
}

/* Keeps every host's reason, and the kind and hint of the one that someone must act on. */
static void merge_failure(struct error *combined, const struct error *next)
{
    AUTO(string) char *combined_message = string_format("%s; %s", combined->message, next->message);
    struct error chosen = combined->kind == ERROR_SETUP ? *combined : *next;
    error_write(combined, chosen.kind, "%s", combined_message);
    error_write_hint(combined, "%s", chosen.hint);
}

static PGconn *connect_to_first_available(struct connect_params params,
                                          const PQconninfoOption *options, struct error *err)
{
    AUTO(string) char *host_list = string_copy(get_option_value(options, "host"));
    AUTO(string) char *address_list = string_copy(get_option_value(options, "hostaddr"));
    AUTO(string) char *port_list = string_copy(get_option_value(options, "port"));
    char *hosts = host_list, *addresses = address_list, *ports = port_list;
    bool has_port_per_host = count_list_items(ports) > 1;
    for (bool first = true; hosts || addresses; first = false) {
        params.host = strsep(&hosts, ",");
        params.address = strsep(&addresses, ",");
        if (has_port_per_host) {
            const char *port = strsep(&ports, ",");
            params.port = port && *port ? port : "5432";
        }
        struct error failure;
        PGconn *conn = connect_to_host(&params, first ? err : &failure);
        if (conn)
            return conn;
        if (!first)
            merge_failure(err, &failure);
    }
    return nullptr;
}

static PGconn *connect_to_any_host(struct connect_params params, const PQconninfoOption *options,
                                   struct error *err)
{
    size_t hosts = count_list_items(get_option_value(options, "host"));
    size_t addresses = count_list_items(get_option_value(options, "hostaddr"));
    size_t ports = count_list_items(get_option_value(options, "port"));
    size_t count = addresses ? addresses : hosts;
    bool lists_differ = (hosts && hosts != count) || (ports > 1 && ports != count);
    if (count <= 1 || lists_differ)
        return connect_to_host(&params, err);

    const char *role = get_option_value(options, "target_session_attrs");
    if (strcmp(role, "prefer-standby") == 0) {
        params.target_session_attrs = "standby";
        PGconn *conn = connect_to_first_available(params, options, err);
        if (conn)
            return conn;
        params.target_session_attrs = "any";
    } else if (!*role || strcmp(role, "any") == 0) {
        params.target_session_attrs = "primary";
    }
    return connect_to_first_available(params, options, err);
}

static bool fetch_password(const struct config *config, char **password, struct error *err)
{
    if (config->postgres.password_file)
        *password =
            secret_read_file(config->postgres.password_file, "--postgres-password-file", err);
    else if (config->postgres.password_command)
        *password =
            secret_run_command(config->postgres.password_command, "--postgres-password-command",
                               SECRET_COMMAND_TIMEOUT_MS, err);
    else
        return true;
    return *password != nullptr;
}

struct pg_endpoint pg_get_endpoint(const PGconn *conn)
{
    struct pg_endpoint endpoint;
    const char *port = PQport(conn);
    snprintf(endpoint.host, sizeof(endpoint.host), "%s", PQhost(conn));
    snprintf(endpoint.address, sizeof(endpoint.address), "%s", PQhostaddr(conn));
    snprintf(endpoint.port, sizeof(endpoint.port), "%s", port && *port ? port : "5432");
    return endpoint;
}

PGconn *pg_connect(const struct config *config, PGconn *same_host_as, struct error *err)
{
    if (!same_host_as)
        return pg_connect_to_endpoint(config, nullptr, err);
    const struct pg_endpoint endpoint = pg_get_endpoint(same_host_as);
    return pg_connect_to_endpoint(config, &endpoint, err);
}

PGconn *pg_connect_to_endpoint(const struct config *config, const struct pg_endpoint *endpoint,
                               struct error *err)
{
    AUTO(secret) char *password = nullptr;
    if (!fetch_password(config, &password, err))
        return nullptr;
    AUTO(options) PQconninfoOption *options = resolve_options(config->postgres.conninfo);
    long timeout_s = strtol(get_option_value(options, "connect_timeout"), nullptr, 10);
    struct connect_params params = {
        .conninfo = config->postgres.conninfo,
        .password = password,
        .timeout_s = timeout_s > 0 && timeout_s <= MAX_CONNECT_TIMEOUT_S
                         ? (int)timeout_s
                         : DEFAULT_CONNECT_TIMEOUT_S,
    };
    if (!endpoint)
        return connect_to_any_host(params, options, err);
    params.host = endpoint->host;
    params.address = endpoint->address;
    params.port = endpoint->port;
    params.target_session_attrs = "any";
    return connect_to_host(&params, err);
}
