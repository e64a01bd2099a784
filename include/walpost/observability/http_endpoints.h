/* Serves /healthz, /readyz and /metrics on the relay's loop. */
#pragma once

#include "walpost/model/listen_address.h"
#include "walpost/observability/metrics.h"
#include "walpost/util/error.h"

#include <event2/event.h>

struct http_endpoints;

/* `fill_gauges` fills in the gauges for each request. Returns NULL if binding `address` fails. */
struct http_endpoints *
http_endpoints_new(struct event_base *base, const struct listen_address *address,
                   const struct metrics *metrics,
                   void (*fill_gauges)(void *context, struct relay_gauges *gauges), void *context,
                   struct error *err);
void http_endpoints_free(struct http_endpoints *endpoints);

int http_endpoints_get_port(const struct http_endpoints *endpoints);
