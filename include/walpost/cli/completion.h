/* Prints a shell's completion script, generated from the flag and command tables. */
#pragma once

void completion_print_bash(void);
void completion_print_zsh(void);
