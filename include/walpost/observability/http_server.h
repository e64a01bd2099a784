/*
 * A TCP server for short exchanges: a request that ends with an empty line, one reply, then the
 * close. Its descriptors, its memory and its time on the event loop are bounded for any client.
 */
#pragma once

#include "walpost/model/listen_address.h"
#include "walpost/util/buffer.h"
#include "walpost/util/error.h"

#include <event2/event.h>
#include <netdb.h>

static constexpr int HTTP_MAX_CONNECTIONS = 64; /* one more closes the oldest */
static constexpr int HTTP_MAX_REQUEST_BYTES = 16384;
static constexpr int HTTP_TIMEOUT_S = 10; /* for a whole exchange */

DEFINE_AUTO(addresses, struct addrinfo *, freeaddrinfo)

/* Returns the socket addresses of `address`, or NULL with ERROR_USAGE. May block on DNS. */
struct addrinfo *http_server_resolve_address(const struct listen_address *address,
                                             struct error *err);

/* `request` is NULL if it was too large. The handler may modify it. */
typedef void http_request_handler(void *context, char *request, struct buffer *response);

struct http_server;

struct http_server *http_server_new(struct event_base *base, const struct listen_address *address,
                                    http_request_handler *handle_request, void *context,
                                    struct error *err);
void http_server_free(struct http_server *server);

/* The port of the first address: the one that the kernel assigned, if port 0 was requested. */
int http_server_get_port(const struct http_server *server);
