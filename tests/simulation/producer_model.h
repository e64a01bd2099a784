/* kafka/producer.h over the broker model: librdkafka's batching, retries and delivery reports. */
#pragma once

#include "walpost/relay/delivery/environment.h"

struct producer_operations producer_model_get_operations(void);
