/* The parsed value of --listen. */
#pragma once

#include "walpost/util/error.h"

struct listen_address {
    char *text; /* the input to the parser, for messages */
    char *host; /* a name or an address without brackets; NULL for every interface */
    char *port; /* decimal, from 0 to 65535 */
};

/*
 * Parses `ADDR:PORT`, `[IPV6]:PORT` or `:PORT`, without resolving a name. Returns NULL with
 * ERROR_USAGE for any other text.
 */
struct listen_address *listen_address_parse(const char *text, struct error *err);
void listen_address_free(struct listen_address *address);
DEFINE_AUTO(listen_address, struct listen_address *, listen_address_free)

/* Writes the ERROR_USAGE for a --listen value `text` that is invalid because of `reason`. */
void listen_address_write_error(const char *text, const char *reason, struct error *err);
