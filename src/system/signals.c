/* Exiting is safe at any time: the server rolls back any open transaction. */
#include "walpost/system/signals.h"

#include <signal.h>
#include <unistd.h>

static void exit_with_success(int)
{
    _exit(0);
}

static void exit_with_signal_code(int signal_number)
{
    _exit(signal_get_exit_code(signal_number));
}

void signal_install_exit_handlers(bool is_service)
{
    signal(SIGTERM, is_service ? exit_with_success : exit_with_signal_code);
    signal(SIGINT, is_service ? exit_with_success : exit_with_signal_code);
}
