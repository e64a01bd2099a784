/* The order in which a table's rows were most likely written. */
#pragma once

#include "walpost/model/row.h"

/* Candidate sort columns, most reliable first. Each may be nullptr. */
struct row_order {
    const struct column *sequence;      /* also orders the rows of one transaction */
    const struct column *creation_time; /* may be equal within a transaction */
    const struct column *integer_id;    /* only breaks ties */
};

/* `relation` must include catalog data. `identity_columns` names its identity columns. */
struct row_order row_order_find(const struct relation *relation,
                                const struct string_list *identity_columns, const char *id_column);
