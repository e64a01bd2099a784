/* The delivery's environment in the program: libevent, librdkafka, threads and the real clocks. */
#pragma once

#include "walpost/relay/delivery/environment.h"

#include <event2/event.h>

struct delivery_environment system_environment_create(struct event_base *base);
