/* Validates a catalog, with no I/O. Each check adds diagnostics whose hints contain the fix. */
#pragma once

#include "walpost/postgres/baseline.h"

struct validation_context {
    const struct config *config;
    const struct catalog *catalog;
    struct diagnostics *diagnostics;

    /* The rest is optional. */
    const struct baseline *baseline;
    struct diagnostics *deferred_diagnostics; /* takes the recorded tables that no longer exist */
    struct error *table_gap;                  /* set to the first gap in a recorded table */
};

/* Settings without which no slot can be created or read. */
void validation_check_server(const struct validation_context *context);
/* Whether the table can be an outbox at all. */
void validation_check_table(const struct validation_context *context,
                            const struct catalog_table *table);
/* The slot, and that it and the publication exist. */
void validation_check_slot(const struct validation_context *context);
/* Whether an existing publication sends all the tables' events. */
void validation_check_publication(const struct validation_context *context);
/* Whether --row-filter is NULL for a NULL key. Part of validation_check_publication(). */
void validation_check_null_keys(const struct validation_context *context,
                                const struct catalog_table *table);
/* Whether the flags leave out events that the publication or the baseline says are this slot's. */
void validation_check_omissions(const struct validation_context *context);
/* Reports the baseline's stored gap, or else `difference`, if either exists. */
void validation_check_baseline(const struct validation_context *context, const char *difference);
/* Transient conditions that make `run` wait, and warnings about settings. */
void validation_check_risks(const struct validation_context *context);

/* Copies the first error of `diagnostics` to `err`. True if it has only warnings. */
[[nodiscard]] bool validation_check_no_errors(const struct diagnostics *diagnostics,
                                              struct error *err);

/* Sets the hint for an unusable slot: replace it and resend the rows. Returns false. */
bool validation_set_gap_hint(const struct config *config, struct error *err);
