/* Translates the Postgres and Kafka settings. Only settings known to hold no secret are printed. */
#pragma once

#include "walpost/debezium/import_context.h"

void import_translate_connections(const struct import_context *import);
