/*
 * The publication's comment, where walpost stores what must outlive its process.
 *
 * In a publication that `init` created, the comment starts with a line that names the slot, and
 * has a line for each table that `init` has added. In any publication, it ends with one line for
 * each slot that has a baseline. Other text is the user's, and is preserved.
 */
#pragma once

#include "walpost/postgres/catalog.h"
#include "walpost/util/buffer.h"

enum publication_ownership {
    OWNERSHIP_NONE,       /* walpost did not create it */
    OWNERSHIP_OTHER_SLOT, /* it was created for another slot */
    OWNERSHIP_PENDING,    /* it was created for this slot, which did not exist yet */
    OWNERSHIP_THIS_SLOT,
};

enum publication_ownership publication_comment_get_ownership(const struct config *config,
                                                             const struct catalog *catalog);

/* Whether `init` once added `table`, so that its absence from the publication is a gap. */
bool publication_comment_lists_table(const struct catalog *catalog,
                                     const struct catalog_table *table);

/* The JSON text of --slot's baseline, or nullptr. The caller frees it. */
char *publication_comment_get_baseline(const struct config *config, const struct catalog *catalog);

/* An empty edit changes nothing. */
struct comment_edit {
    bool sets_ownership;
    /* OWNERSHIP_NONE removes the ownership line and the list of tables */
    enum publication_ownership ownership;
    bool lists_tables; /* adds those of --table that the catalog's comment lacks */

    /* An SQL expression for the new baseline, as text, in which `stored` is the present one. */
    const char *baseline_sql;
};

/*
 * Adds one statement, which only the publication's owner can run. It applies the edit to the
 * comment as it is at that time, so it is safe beside the edits of other processes.
 */
void publication_comment_append_edit_sql(const struct config *config, const struct catalog *catalog,
                                         const struct comment_edit *edit, struct buffer *sql);

/* Precedes a relay's edit, which must wait for neither a lock nor a synchronous standby. */
#define RELAY_COMMENT_SETTINGS_SQL                                                                 \
    "SET LOCAL lock_timeout = '2s'; SET LOCAL synchronous_commit = local;" SEARCH_PATH_USE_FOR_DDL
