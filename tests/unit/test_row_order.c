/* The choice of the columns that order a replay. */
#include "unit.h"
#include "walpost/protocol/pg_type.h"
#include "walpost/record/row_order.h"

static void add_column(struct relation *relation, const char *name, uint32_t type,
                       const char *default_sql)
{
    relation_add_column(relation, name, type, -1)->default_sql = string_copy(default_sql);
}

static void only_a_sequence_or_a_creation_time_is_an_order(void **)
{
    const struct string_list none = {};
    AUTO(relation) struct relation *relation = relation_new("public", "outbox");
    add_column(relation, "id", PG_TYPE_BIGINT, nullptr);
    add_column(relation, "updated_at", PG_TYPE_TIMESTAMPTZ, "now()");
    add_column(relation, "label", PG_TYPE_TEXT, "nextval('s'::regclass)");
    struct row_order order = row_order_find(relation, &none, "id");
    assert_null(order.sequence);
    assert_null(order.creation_time);
    assert_string_equal(order.integer_id->name, "id");

    add_column(relation, "CreatedAt", PG_TYPE_TIMESTAMPTZ, nullptr);
    add_column(relation, "n", PG_TYPE_BIGINT, "nextval('s'::regclass)");
    order = row_order_find(relation, &none, "id");
    assert_string_equal(order.creation_time->name, "CreatedAt");
    assert_string_equal(order.sequence->name, "n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_sequence_or_a_creation_time_is_an_order),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
