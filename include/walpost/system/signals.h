/* SIGINT and SIGTERM, while no event loop handles them. */
#pragma once

/* The shell's convention for an interrupted command; 0 if `signal_number` is 0. */
static inline int signal_get_exit_code(int signal_number)
{
    return signal_number == 0 ? 0 : 128 + signal_number;
}

/*
 * Makes either signal exit the process immediately, also as PID 1 in a container. The exit code is
 * 0 if `is_service`, since a signal is how a service is normally stopped.
 */
void signal_install_exit_handlers(bool is_service);
