/* Matches the columns that flags name against a relation. */
#include "walpost/record/column_binding.h"

#include "walpost/util/string_syntax.h"
#include "walpost/util/utf8.h"

size_t column_requirements_add(struct column_requirements *requirements,
                               struct column_requirement requirement)
{
    if (requirement.name) {
        string_list_add(&requirements->names, requirement.name);
        requirement.name = requirements->names.items[requirements->names.count - 1];
    }
    requirements->items =
        memory_resize(requirements->items, requirements->count + 1, sizeof requirement);
    requirements->items[requirements->count] = requirement;
    return requirements->count++;
}

bool column_mapping_parse(const char *argument, const char *flag, char **name, char **column,
                          struct error *err)
{
    size_t size = strcspn(argument, "=");
    const char *rest = argument[size] ? argument + size + 1 : "";
    *name = string_copy_trimmed(argument, size);
    *column = string_copy_trimmed(rest, strlen(rest));
    if (!utf8_is_valid((struct bytes){argument, size}))
        return error_set(err, ERROR_USAGE, "%s has a name that is not UTF-8", flag);
    if (**name && **column)
        return true;
    error_write(err, ERROR_USAGE, "%s \"%s\" has no %s", flag, argument,
                **column ? "name" : "column");
    return error_set_hint(err, "Write %s NAME=COLUMN.", flag);
}

static bool resolve_column(const struct column_requirement *requirement,
                           const struct relation *relation, struct field *field, struct error *err)
{
    if (!requirement->name)
        return true;
    enum column_presence first_presence =
        requirement->alternative_name ? PRESENCE_OPTIONAL : requirement->presence;
    if (!field_resolve(field, relation, requirement->name, requirement->flag, first_presence, err))
        return false;
    if (!field->column && requirement->alternative_name &&
        !field_resolve(field, relation, requirement->alternative_name, requirement->flag,
                       requirement->presence, err)) {
        /* If column `name` exists but is not published, that is the more useful error. */
        if (!field_require_published(relation, requirement->name, "name another column", err))
            error_write_prefix(err, "%s", requirement->flag);
        return false;
    }
    const struct type_constraint *constraint = requirement->type_constraint;
    return !field->column || !constraint || (constraint->kind_mask & FIELD_KIND_BIT(field->kind)) ||
           field_report_unsupported_type(
               field, constraint->required_by ? constraint->required_by : requirement->flag,
               constraint->type_names, err);
}

/* A custom table lacks most of the default column names, so report them all in one error. */
static void report_all_missing_columns(const struct column_requirements *requirements,
                                       const struct relation *relation, struct error *err)
{
    AUTO(buffer) struct buffer names = {};
    AUTO(buffer) struct buffer flags = {};
    size_t count = 0;
    for (const struct column_requirement *requirement = requirements->items;
         requirement < requirements->items + requirements->count; requirement++) {
        struct column_requirement optional_requirement = *requirement;
        optional_requirement.presence = PRESENCE_OPTIONAL;
        struct field field = {};
        struct error ignored_error;
        if (!requirement->name || requirement->presence == PRESENCE_OPTIONAL ||
            !resolve_column(&optional_requirement, relation, &field, &ignored_error) ||
            field.column)
            continue;
        const char *comma = count++ > 0 ? ", " : "";
        buffer_printf(&names, "%s\"%s\"", comma, requirement->name);
        buffer_printf(&flags, "%s%s", comma, requirement->flag);
    }
    if (count > 1)
        field_report_missing_columns(relation, buffer_get_string(&names), buffer_get_string(&flags),
                                     err);
}

struct field *column_requirements_resolve(const struct column_requirements *requirements,
                                          const struct relation *relation, struct error *err)
{
    struct field *fields = memory_new(requirements->count, sizeof *fields);
    for (size_t i = 0; i < requirements->count; i++) {
        if (!resolve_column(&requirements->items[i], relation, &fields[i], err)) {
            if (!relation_is_message(relation) && relation->unpublished_columns.count == 0)
                report_all_missing_columns(requirements, relation, err);
            free(fields);
            return nullptr;
        }
    }
    return fields;
}

void column_requirements_deinit(struct column_requirements *requirements)
{
    free(requirements->items);
    string_list_deinit(&requirements->names);
    *requirements = (struct column_requirements){};
}

bool routing_context_get_utf8(const struct routing_context *context, size_t field_index,
                              struct bytes *text)
{
    return routing_context_get_text(context, field_index, text) &&
           (utf8_is_valid(*text) || field_report_invalid_value(&context->fields[field_index],
                                                               INVALID_UTF8_REASON, context->err));
}
