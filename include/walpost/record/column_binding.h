/*
 * The columns that the flags refer to. Each part of a record registers its requirements once and
 * stores their indexes. Resolving them against a relation yields one array of fields, with the same
 * indexes.
 */
#pragma once

#include "walpost/record/field.h"

#define FIELD_KIND_BIT(kind) (1U << (kind))

/* The kinds of column that a requirement accepts. */
struct type_constraint {
    unsigned kind_mask;
    const char *type_names;  /* completes "a column of type ..." */
    const char *required_by; /* for messages; nullptr: the requirement's flag */
};

struct column_requirement {
    const char *name;             /* copied; nullptr resolves to no column */
    const char *alternative_name; /* another name to try, or nullptr */
    const char *flag;
    enum column_presence presence;
    const struct type_constraint *type_constraint; /* nullptr: any */
};

/* Zero-initialise before use. */
struct column_requirements {
    struct column_requirement *items;
    size_t count;
    struct string_list names;
};

/* Returns the requirement's index in the result of column_requirements_resolve(). */
size_t column_requirements_add(struct column_requirements *requirements,
                               struct column_requirement requirement);

/* Splits NAME=COLUMN. The caller frees both parts. ERROR_USAGE if either is empty. */
[[nodiscard]] bool column_mapping_parse(const char *argument, const char *flag, char **name,
                                        char **column, struct error *err);

/*
 * Returns an array with one field for each requirement, which the caller frees. Returns nullptr,
 * with ERROR_SETUP, if a column is missing, ambiguous or of an unsupported type.
 */
struct field *column_requirements_resolve(const struct column_requirements *requirements,
                                          const struct relation *relation, struct error *err);

void column_requirements_deinit(struct column_requirements *requirements);

/* The state shared by the steps that convert one row to a record. */
struct routing_context {
    const struct row *row;
    const struct field *fields;
    struct scratch *scratch;
    struct error *err;
};

[[nodiscard]] static inline bool routing_context_get_text(const struct routing_context *context,
                                                          size_t field_index, struct bytes *text)
{
    return field_get_text(&context->fields[field_index], context->row, context->scratch, text,
                          context->err);
}

/* Like routing_context_get_text(), but fails unless the value is valid UTF-8. */
[[nodiscard]] bool routing_context_get_utf8(const struct routing_context *context,
                                            size_t field_index, struct bytes *text);
