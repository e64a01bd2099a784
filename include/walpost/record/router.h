/* Converts rows to records. Every command uses it, so all produce identical records. */
#pragma once

#include "walpost/model/record.h"
#include "walpost/model/record_options.h"
#include "walpost/model/row.h"
#include "walpost/util/error.h"

struct record_template;
struct router;

/* `template` must outlive the router, which belongs to one thread. */
struct router *router_new(const struct record_template *template);
void router_free(struct router *router);
DEFINE_AUTO(router, struct router *, router_free)

/* Whether records depend on the parts of `struct column` that only the catalog knows. */
bool router_needs_catalog(const struct router *router);

/* Whether records carry the event's type, and read it from event_type or type by default. */
bool router_uses_default_type_column(const struct router *router);

/* Fails with ERROR_SETUP if a required column of `relation` is missing, ambiguous or unusable. */
[[nodiscard]] bool router_validate_relation(const struct router *router, struct relation *relation,
                                            struct error *err);

/*
 * Fails only with ERROR_BAD_EVENT, including for a row with an `invalid_reason`; the caller adds
 * the event's id and position to the message. `record` is valid while `row` is, until the next
 * call. A relation must be used with only one router.
 */
[[nodiscard]] bool router_route_row(struct router *router, const struct row *row,
                                    struct record *record, struct error *err);

/* Whether records depend on `column_index`. A row of `relation` must have been routed. */
bool router_uses_column(const struct relation *relation, size_t column_index);

/*
 * Returns the event's id, even if router_route_row() fails, or null bytes if it has none. It is
 * valid while `row` is, until the next call.
 */
struct bytes router_get_event_id(struct router *router, const struct row *row);
