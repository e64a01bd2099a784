/*
 * libevent 2.1's HTTP server can neither limit its connections nor time out a slow client, and its
 * listener accepts in an unbounded loop, so this is built on plain events. Each callback makes one
 * accept, read or write, and then yields to the event loop.
 */
#include "walpost/observability/http_server.h"

#include "walpost/observability/log.h"

#include <errno.h>
#include <netinet/in.h>
#include <unistd.h>

static constexpr int MAX_ADDRESSES = 4;
static constexpr int LISTEN_BACKLOG = 128;
static constexpr int MAX_LINGER_BYTES = 4 * HTTP_MAX_REQUEST_BYTES;

struct connection {
    struct http_server *server;
    struct event *io_event; /* NULL if this element is unused */
    struct event *timeout_timer;
    uint64_t sequence_number;
    struct buffer request;
    size_t received_bytes;
    struct buffer response;
    size_t sent_bytes;
};

struct http_server {
    struct event_base *base;
    http_request_handler *handle_request;
    void *context;
    struct event *listeners[MAX_ADDRESSES];
    size_t listener_count;
    struct event *resume_timer;
    uint64_t accepted_count;
    struct connection connections[HTTP_MAX_CONNECTIONS];
};

static void close_socket(struct event *event)
{
    int fd = event_get_fd(event);
    event_free(event);
    close(fd);
}

static void close_connection(struct connection *connection)
{
    if (!connection->io_event)
        return;
    close_socket(connection->io_event);
    event_free(connection->timeout_timer);
    buffer_deinit(&connection->request);
    buffer_deinit(&connection->response);
    *connection = (struct connection){};
}

static bool is_transient_errno(int code)
{
    return code == EAGAIN || code == EINTR;
}

static void read_request(struct connection *connection, int fd)
{
    char data[4096];
    ssize_t size = recv(fd, data, sizeof(data), 0);
    if (size < 0 && is_transient_errno(errno))
        return;
    if (size <= 0 || (connection->received_bytes += (size_t)size) > MAX_LINGER_BYTES) {
        close_connection(connection);
        return;
    }
    /* Closing with input unread would reset the connection, and could discard the response. */
    if (connection->response.size > 0)
        return;

    struct buffer *request = &connection->request;
    size_t search_offset = request->size < 2 ? 0 : request->size - 2;
    buffer_append(request, data, (size_t)size);
    bool is_complete =
        memmem(request->data + search_offset, request->size - search_offset, "\n\r\n", 3) ||
        memmem(request->data + search_offset, request->size - search_offset, "\n\n", 2);
    if (is_complete || request->size >= HTTP_MAX_REQUEST_BYTES)
        connection->server->handle_request(connection->server->context,
                                           is_complete ? buffer_get_string(request) : nullptr,
                                           &connection->response);
}

static void write_response(struct connection *connection, int fd)
{
    const struct buffer *response = &connection->response;
    ssize_t size = send(fd, response->data + connection->sent_bytes,
                        response->size - connection->sent_bytes, MSG_NOSIGNAL);
    if (size < 0 && !is_transient_errno(errno))
        close_connection(connection);
    else if (size > 0 && (connection->sent_bytes += (size_t)size) == response->size)
        shutdown(fd, SHUT_WR);
}

static void on_socket_ready(evutil_socket_t fd, short events, void *context)
{
    struct connection *connection = context;
    if (events & EV_READ)
        read_request(connection, fd);
    if (connection->sent_bytes < connection->response.size)
        write_response(connection, fd);
    if (!connection->io_event)
        return;
    event_assign(connection->io_event, connection->server->base, fd,
                 connection->sent_bytes < connection->response.size ? EV_WRITE : EV_READ,
                 on_socket_ready, context);
    event_add(connection->io_event, nullptr);
}

static void on_timeout(evutil_socket_t, short, void *context)
{
    close_connection(context);
}

static void on_resume_timer(evutil_socket_t, short, void *context)
{
    struct http_server *server = context;
    for (size_t i = 0; i < server->listener_count; i++)
        event_add(server->listeners[i], nullptr);
}

static void on_accept(evutil_socket_t listener, short, void *context)
{
    struct http_server *server = context;
    int fd = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) {
        if (is_transient_errno(errno) || errno == ECONNABORTED)
            return;
        /* Out of descriptors, the listener stays readable and would spin the loop. */
        log_warning("could not accept an HTTP connection: %s", strerror(errno));
        for (size_t i = 0; i < server->listener_count; i++)
            event_del(server->listeners[i]);
        evtimer_add(server->resume_timer, &(struct timeval){.tv_sec = 1});
        return;
    }

    /* Rejecting the newest instead would let idle clients block the liveness probe. */
    struct connection *oldest = &server->connections[0];
    for (size_t i = 1; i < HTTP_MAX_CONNECTIONS; i++)
        if (server->connections[i].sequence_number < oldest->sequence_number)
            oldest = &server->connections[i];
    close_connection(oldest);
    *oldest = (struct connection){
        .server = server,
        .io_event = event_new(server->base, fd, EV_READ, on_socket_ready, oldest),
        .timeout_timer = evtimer_new(server->base, on_timeout, oldest),
        .sequence_number = ++server->accepted_count,
    };
    event_add(oldest->io_event, nullptr);
    evtimer_add(oldest->timeout_timer, &(struct timeval){.tv_sec = HTTP_TIMEOUT_S});
}

struct addrinfo *http_server_resolve_address(const struct listen_address *address,
                                             struct error *err)
{
    struct addrinfo *resolved = nullptr;
    struct addrinfo hints = {.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
    int code = getaddrinfo(address->host, address->port, &hints, &resolved);
    if (code != 0)
        listen_address_write_error(address->text, gai_strerror(code), err);
    return resolved;
}

/* Returns an errno value, or 0. */
static int add_listener(struct http_server *server, const struct addrinfo *address)
{
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    evutil_make_listen_socket_reuseable(fd);
    /* `:PORT` has a socket for each family, while `[::]:PORT` takes both on one. */
    int ipv6_only = server->listener_count > 0 || address->ai_next;
    if (address->ai_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &ipv6_only, sizeof(ipv6_only));
    if (bind(fd, address->ai_addr, address->ai_addrlen) != 0 || listen(fd, LISTEN_BACKLOG) != 0) {
        int code = errno;
        close(fd);
        return code;
    }
    struct event *listener = event_new(server->base, fd, EV_READ | EV_PERSIST, on_accept, server);
    event_add(listener, nullptr);
    server->listeners[server->listener_count++] = listener;
    return 0;
}

/* A hosts file may give a name the same address twice. */
static bool is_duplicate_address(const struct addrinfo *first, const struct addrinfo *address)
{
    for (; first != address; first = first->ai_next)
        if (first->ai_addrlen == address->ai_addrlen &&
            memcmp(first->ai_addr, address->ai_addr, address->ai_addrlen) == 0)
            return true;
    return false;
}

/* Returns an errno value, or 0. One family is enough, since a machine may lack the other. */
static int add_listeners(struct http_server *server, const struct addrinfo *addresses)
{
    int code = 0;
    for (const struct addrinfo *address = addresses; address; address = address->ai_next) {
        if (server->listener_count == MAX_ADDRESSES || is_duplicate_address(addresses, address))
            continue;
        code = add_listener(server, address);
        if (code != 0 && code != EAFNOSUPPORT && code != EADDRNOTAVAIL)
            return code;
    }
    return server->listener_count > 0 ? 0 : code;
}

struct http_server *http_server_new(struct event_base *base, const struct listen_address *address,
                                    http_request_handler *handle_request, void *context,
                                    struct error *err)
{
    AUTO(addresses) struct addrinfo *addresses = http_server_resolve_address(address, err);
    if (!addresses)
        return nullptr;
    struct http_server *server = memory_new(1, sizeof(*server));
    server->base = base;
    server->handle_request = handle_request;
    server->context = context;
    server->resume_timer = evtimer_new(base, on_resume_timer, server);
    int code = add_listeners(server, addresses);
    if (code == 0)
        return server;

    http_server_free(server);
    error_write(err, ERROR_SETUP, "cannot listen on \"%s\": %s", address->text, strerror(code));
    error_write_hint(err, "Give --listen an address of this machine and a free port above 1023. "
                          "Each walpost on a machine needs a port of its own.");
    return nullptr;
}

void http_server_free(struct http_server *server)
{
    if (!server)
        return;
    for (size_t i = 0; i < HTTP_MAX_CONNECTIONS; i++)
        close_connection(&server->connections[i]);
    for (size_t i = 0; i < server->listener_count; i++)
        close_socket(server->listeners[i]);
    event_free(server->resume_timer);
    free(server);
}

int http_server_get_port(const struct http_server *server)
{
    /* The port has the same offset in both families. */
    struct sockaddr_in6 address = {};
    socklen_t size = sizeof(address);
    getsockname(event_get_fd(server->listeners[0]), (struct sockaddr *)&address, &size);
    return ntohs(address.sin6_port);
}
