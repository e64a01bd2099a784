#include "walpost/model/listen_address.h"

#include "walpost/util/string.h"

#include <stdint.h>
#include <string.h>

void listen_address_write_error(const char *text, const char *reason, struct error *err)
{
    error_write(err, ERROR_USAGE, "cannot listen on \"%s\": %s", text, reason);
    error_write_hint(err, "Give --listen an address such as 127.0.0.1:9782 or [::1]:9782, or "
                          ":9782 for every interface.");
}

struct listen_address *listen_address_parse(const char *text, struct error *err)
{
    const char *colon = strrchr(text, ':');
    int host_size = colon ? (int)(colon - text) : 0;
    bool has_brackets = host_size > 2 && text[0] == '[' && text[host_size - 1] == ']';
    AUTO(string)
    char *host = string_format("%.*s", host_size - 2 * has_brackets, text + has_brackets);
    const char *port = colon ? colon + 1 : "";
    if (!*port || port[strspn(port, "0123456789")] || (!has_brackets && strchr(host, ':'))) {
        listen_address_write_error(text, "it is not of the form ADDR:PORT", err);
        return nullptr;
    }
    if (strtoul(port, nullptr, 10) > UINT16_MAX) {
        listen_address_write_error(text, "the port is above 65535", err);
        return nullptr;
    }
    struct listen_address *address = memory_new(1, sizeof(*address));
    *address = (struct listen_address){.text = string_copy(text),
                                       .host = *host ? string_copy(host) : nullptr,
                                       .port = string_copy(port)};
    return address;
}

void listen_address_free(struct listen_address *address)
{
    if (!address)
        return;
    free(address->text);
    free(address->host);
    free(address->port);
    free(address);
}
