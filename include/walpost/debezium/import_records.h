/* The outbox router's options and the converters, which decide every byte of a record. */
#pragma once

#include "walpost/debezium/import_context.h"

void import_translate_records(const struct import_context *import);
