/* Resolves the column that a flag names, and classifies its type. */
#include "walpost/record/field.h"

#include <ctype.h>

/* A user-defined type is treated as text, as is the OID 0 of a type that is not known yet. */
static bool is_built_in_type(uint32_t oid)
{
    return oid > 0 && oid < PG_FIRST_USER_OID;
}

static enum field_kind get_field_kind(uint32_t type_oid)
{
    switch (type_oid) {
    case PG_TYPE_TEXT:
    case PG_TYPE_VARCHAR:
    case PG_TYPE_BPCHAR:
    case PG_TYPE_CHAR:
    case PG_TYPE_NAME:
        return FIELD_TEXT;
    case PG_TYPE_JSON:
    case PG_TYPE_JSONB:
        return FIELD_JSON;
    case PG_TYPE_UUID:
        return FIELD_UUID;
    case PG_TYPE_SMALLINT:
        return FIELD_INT16;
    case PG_TYPE_INTEGER:
        return FIELD_INT32;
    case PG_TYPE_BIGINT:
        return FIELD_INT64;
    case PG_TYPE_BOOLEAN:
        return FIELD_BOOLEAN;
    case PG_TYPE_BYTEA:
        return FIELD_BYTEA;
    case PG_TYPE_TIMESTAMP:
        return FIELD_TIMESTAMP;
    case PG_TYPE_TIMESTAMPTZ:
        return FIELD_TIMESTAMPTZ;
    case PG_TYPE_DATE:
        return FIELD_DATE;
    case PG_TYPE_TIME:
        return FIELD_TIME;
    case PG_TYPE_TIMETZ:
        return FIELD_TIMETZ;
    case PG_TYPE_REAL:
    case PG_TYPE_DOUBLE:
        return FIELD_FLOAT;
    case PG_TYPE_OID:
    case PG_TYPE_OID_ARRAY:
    case PG_TYPE_TID:
    case PG_TYPE_REFCURSOR:
        return FIELD_REFERENCE;
    default:
        return is_built_in_type(type_oid) ? FIELD_OTHER : FIELD_TEXT;
    }
}

static bool is_exact_match(const char *column, const char *name)
{
    return strcmp(column, name) == 0;
}

static bool is_normalized_match(const char *column, const char *name)
{
    for (;; column++, name++) {
        column += strspn(column, "_");
        name += strspn(name, "_");
        if (tolower((unsigned char)*column) != tolower((unsigned char)*name))
            return false;
        if (!*name)
            return true;
    }
}

static bool is_quoted_match(const char *column, const char *name)
{
    for (name++; *column; column++, name++) {
        name += name[0] == '"' && name[1] == '"';
        if (*column != *name)
            return false;
    }
    return strcmp(name, "\"") == 0;
}

bool field_report_missing_columns(const struct relation *relation, const char *column_names,
                                  const char *flags, struct error *err)
{
    AUTO(buffer) struct buffer columns = {};
    for (size_t i = 0; i < relation->column_count; i++)
        buffer_printf(&columns, "%s%s", i > 0 ? ", " : "", relation->columns[i].name);
    error_write(err, ERROR_SETUP, "table \"%s.%s\" has no column %s", relation->schema,
                relation->name, column_names);
    return error_set_hint(err, "Say which to use with %s.%s Its columns are: %s.", flags,
                          strstr(flags, "--key-column") ? " For no key, pass --key-column none."
                                                        : "",
                          buffer_get_string(&columns));
}

bool field_require_published(const struct relation *relation, const char *name,
                             const char *alternative, struct error *err)
{
    for (size_t i = 0; i < relation->unpublished_columns.count; i++) {
        if (!is_normalized_match(relation->unpublished_columns.items[i], name))
            continue;
        error_write(err, ERROR_SETUP, "column \"%s\" of table \"%s.%s\" is not published",
                    relation->unpublished_columns.items[i], relation->schema, relation->name);
        return error_set_hint(
            err,
            "Add it to the publication's column list, or %s. A generated column can "
            "be published only if it is stored, on Postgres 18 or later; otherwise, "
            "make it an ordinary column.",
            alternative);
    }
    return true;
}

/* A logical message's member names are part of its payload, so errors never list them. */
static bool report_missing_column(const struct relation *relation, const char *name,
                                  const char *flag, struct error *err)
{
    if (relation_is_message(relation)) {
        error_write(err, ERROR_SETUP, "the message has no member \"%s\"", name);
        return error_set_hint(err, "Add it to the message, or name another member with %s.", flag);
    }
    AUTO(string) char *alternative = string_format("name another with %s", flag);
    if (!field_require_published(relation, name, alternative, err))
        return false;
    AUTO(string) char *quoted = string_format("\"%s\"", name);
    return field_report_missing_columns(relation, quoted, flag, err);
}

bool field_resolve(struct field *field, const struct relation *relation, const char *name,
                   const char *flag, enum column_presence presence, struct error *err)
{
    bool (*const matchers[])(const char *, const char *) = {
        is_exact_match, name[0] == '"' ? is_quoted_match : is_normalized_match};
    *field = (struct field){};
    for (size_t matcher_index = 0; matcher_index < ARRAY_LENGTH(matchers) && !field->column;
         matcher_index++) {
        for (size_t i = 0; i < relation->column_count; i++) {
            const struct column *column = &relation->columns[i];
            if (!matchers[matcher_index](column->name, name))
                continue;
            if (field->column) {
                error_write(err, ERROR_SETUP,
                            "\"%s\" matches both column \"%s\" and column \"%s\" of \"%s\"", name,
                            field->column->name, column->name, relation->name);
                return error_set_hint(err, "Give the exact name of one of them to %s.", flag);
            }
            int precision =
                column->type_modifier >= 0 && column->type_modifier < 6 ? column->type_modifier : 6;
            *field = (struct field){.column = column,
                                    .column_index = i,
                                    .kind = get_field_kind(column->type_oid),
                                    .precision = precision};
        }
    }
    if (field->column || presence == PRESENCE_OPTIONAL ||
        (presence == PRESENCE_REQUIRED_IN_TABLES && relation_is_message(relation)))
        return true;
    return report_missing_column(relation, name, flag, err);
}

bool field_report_unsupported_type(const struct field *field, const char *flag,
                                   const char *supported_types, struct error *err)
{
    uint32_t oid = field->column->type_oid;
    const char *display_name = is_built_in_type(oid) ? pg_type_get_display_name(oid) : "text";
    AUTO(string)
    char *name = display_name ? string_copy(display_name) : string_format("OID %u", oid);
    error_write(err, ERROR_SETUP, "%s cannot use column \"%s\": its type is %s", flag,
                field->column->name, name);
    return error_set_hint(err, "Use a column of type %s.", supported_types);
}

bool field_report_invalid_value(const struct field *field, const char *invalid_reason,
                                struct error *err)
{
    return error_set(err, ERROR_BAD_EVENT, "column \"%s\" %s", field->column->name, invalid_reason);
}
