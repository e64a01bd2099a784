/* Prints the help and reference that are generated from the flag table, to standard output. */
#pragma once

#include "walpost/cli/flags.h"

void help_print_usage(void);
void help_print_version(void);
void help_print_generated(enum generated_format format);
