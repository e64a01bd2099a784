/* `walpost import`: prints a complete flags file, or nothing on any error. */
#include "walpost/debezium/import.h"
#include "walpost/cli/commands.h"
#include "walpost/cli/usage_errors.h"
#include "walpost/observability/log.h"
#include "walpost/system/file.h"

#include <stdio.h>

static bool load_config(struct connect_config *connect_config, const char *path,
                        const char *description, struct error *err)
{
    AUTO(string) char *text = file_read_text(path, description, ERROR_USAGE, err);
    return text && (connect_config_parse(connect_config, bytes_from_string(text), err) ||
                    error_add_prefix(err, "%s", path));
}

void command_validate_import(const struct config *config, struct diagnostics *usage_errors)
{
    if (config->command.arguments.count != 1)
        usage_errors_add(usage_errors, nullptr, nullptr,
                         "import takes one file, the connector's configuration");
}

int command_execute_import(const struct config *config)
{
    struct error err;
    AUTO(connect_config) struct connect_config connector = {};
    AUTO(connect_config) struct connect_config worker = {};
    if (!load_config(&connector, config->command.arguments.items[0], "connector file", &err) ||
        (config->command.worker_file &&
         !load_config(&worker, config->command.worker_file, "--worker", &err)))
        return log_fatal_error(&err);

    AUTO(buffer) struct buffer out = {};
    AUTO(diagnostics) struct diagnostics errors = {};
    import_translate(&(struct import_context){&connector, &worker, &out, &errors});
    log_diagnostics(&errors);
    if (errors.count > 0)
        return ERROR_USAGE;
    fputs(buffer_get_string(&out), stdout);
    return 0;
}
