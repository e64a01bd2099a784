#include "walpost/model/row.h"

struct relation *relation_new(const char *schema, const char *name)
{
    struct relation *relation = memory_new(1, sizeof(*relation));
    relation->schema = string_copy(schema);
    relation->name = string_copy(name);
    return relation;
}

struct column *relation_add_column(struct relation *relation, const char *name, uint32_t type_oid,
                                   int32_t type_modifier)
{
    relation->columns =
        memory_resize(relation->columns, relation->column_count + 1, sizeof(struct column));
    struct column *column = &relation->columns[relation->column_count++];
    *column = (struct column){
        .name = string_copy(name), .type_oid = type_oid, .type_modifier = type_modifier};
    return column;
}

void relation_free(struct relation *relation)
{
    if (!relation)
        return;
    if (relation->binding)
        relation->binding_free(relation->binding);
    for (size_t i = 0; i < relation->column_count; i++) {
        free(relation->columns[i].name);
        free(relation->columns[i].default_sql);
        string_list_deinit(&relation->columns[i].enum_labels);
    }
    free(relation->columns);
    string_list_deinit(&relation->unpublished_columns);
    free(relation->schema);
    free(relation->name);
    free(relation);
}
