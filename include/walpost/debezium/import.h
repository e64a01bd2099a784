/* Writes the flags file that makes walpost send what a Debezium connector sends. */
#pragma once

#include "walpost/debezium/import_context.h"

void import_translate(const struct import_context *import);
