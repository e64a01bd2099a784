#include "walpost/jobs/checkpoint_retirement.h"

#include "walpost/kafka/checkpoint_writer.h"
#include "walpost/postgres/catalog.h"
#include "walpost/postgres/server_identity.h"

bool checkpoint_retirement_run(PGconn *conn, const struct config *config,
                               bool *has_transactional_checkpoint, struct error *err)
{
    AUTO(catalog) struct catalog catalog = {};
    if (!catalog_read(conn, config, &catalog, err))
        return false;
    if (catalog.slot.active_pid) {
        error_write(err, ERROR_SETUP, "cannot retire the checkpoint: slot \"%s\" is in use",
                    config->postgres.slot);
        return error_set_hint(err, "Stop the relay and its standbys first.");
    }
    AUTO(string) char *relay_id = relay_id_fetch(conn, config->postgres.slot, err);
    return relay_id &&
           checkpoint_writer_retire(config, relay_id, has_transactional_checkpoint, err);
}
