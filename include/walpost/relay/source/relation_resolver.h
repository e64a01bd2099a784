/*
 * Decides whether a relation in the stream is an outbox table, and sets its role.
 *
 * It matches by OID or by name, since either may have changed since the row was written. A row that
 * was written before the publication had publish_via_partition_root names its partition, so an
 * unknown relation's ancestors are queried too.
 */
#pragma once

#include "walpost/postgres/session.h"
#include "walpost/protocol/pgoutput.h"
#include "walpost/record/router.h"
#include "walpost/relay/source/query_queue.h"

enum resolve_result {
    RESOLVE_DONE,
    RESOLVE_QUERYING,         /* `on_resume` is called when the table is resolved */
    RESOLVE_NEEDS_VISIBILITY, /* call again once the row's transaction is visible */
};

struct relation_resolver;

/* Borrows every argument. */
struct relation_resolver *relation_resolver_new(const struct inspection *inspection,
                                                const struct router *router,
                                                struct query_queue *query_queue,
                                                void (*on_resume)(void *context), void *context);
void relation_resolver_free(struct relation_resolver *resolver);

/*
 * `table` must stay valid until it is resolved. `is_visible` means that other sessions see the
 * row's transaction, and so any partition that it created.
 */
[[nodiscard]] enum resolve_result
relation_resolver_resolve_table(struct relation_resolver *resolver, struct pgoutput_table *table,
                                bool is_visible);
