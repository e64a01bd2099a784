/* Parses the flags and dispatches to a command. */
#include "walpost/cli/help.h"
#include "walpost/cli/output.h"
#include "walpost/observability/log.h"
#include "walpost/system/signals.h"

#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <unistd.h>

static int dispatch_command(const struct invocation *invocation,
                            const struct diagnostics *usage_errors)
{
    if (invocation->help) {
        help_print_usage();
    } else if (invocation->version) {
        help_print_version();
    } else if (invocation->generate) {
        help_print_generated(invocation->generate);
    } else if (usage_errors->count > 0) {
        log_diagnostics(usage_errors);
        return (int)diagnostics_find_error(usage_errors)->kind;
    } else if (invocation->command) {
        signal_install_exit_handlers(invocation->command->is_streaming &&
                                     !config_is_one_shot(&invocation->config));
        return invocation->command->execute(&invocation->config);
    } else {
        struct error err;
        error_write(&err, ERROR_USAGE, "missing command: expected one such as init, check or run");
        error_write_hint(&err, "See walpost --help.");
        return log_fatal_error(&err);
    }
    return 0;
}

/*
 * Keeps a socket from getting the number of a closed standard stream. Reads and writes on an O_PATH
 * descriptor fail as they do on a closed one.
 */
static void reserve_standard_descriptors(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/", O_PATH) != fd)
            abort();
}

int main(int, char **argv)
{
    reserve_standard_descriptors();
    signal(SIGPIPE, SIG_IGN);
    /* Records are freed in large batches, for which fast bins only defer the consolidation. */
    mallopt(M_MXFAST, 0);
    AUTO(diagnostics) struct diagnostics usage_errors = {};
    AUTO(invocation) struct invocation invocation;
    flags_parse(argv, environ, &invocation, &usage_errors);
    log_configure(invocation.config.observability.log_format,
                  invocation.config.observability.log_level);

    int exit_code = dispatch_command(&invocation, &usage_errors);
    struct error err;
    if (exit_code == 0 && output_flush(&err) == OUTPUT_FAILED)
        return log_fatal_error(&err);
    return exit_code;
}
