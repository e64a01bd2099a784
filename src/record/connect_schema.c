/*
 * The schema that Debezium derives from a column, as JsonConverter prints it. It is part of a key's
 * bytes, so even Debezium's approximate parsing of DEFAULT expressions is reproduced.
 */
#include "walpost/record/converter.h"
#include "walpost/record/json_text.h"
#include "walpost/util/string_syntax.h"

#include <strings.h>

static const struct connect_type {
    const char *type;
    const char *name;
    const char *placeholder; /* replaces a computed default */
} connect_types[] = {
    [FIELD_TEXT] = {"string", nullptr, ""},
    [FIELD_JSON] = {"string", "data.Json", "{}"},
    [FIELD_UUID] = {"string", "data.Uuid", "00000000-0000-0000-0000-000000000000"},
    [FIELD_INT16] = {"int16", nullptr, "0"},
    [FIELD_INT32] = {"int32", nullptr, "0"},
    [FIELD_INT64] = {"int64", nullptr, "0"},
    [FIELD_BOOLEAN] = {"boolean", nullptr, "false"},
    [FIELD_BYTEA] = {"bytes", nullptr, nullptr},
    [FIELD_TIMESTAMP] = {"int64", "time.MicroTimestamp", "1970-01-01"},
    [FIELD_TIMESTAMPTZ] = {"string", "time.ZonedTimestamp", "1970-01-01"},
};

static bool is_computed_default(const char *sql)
{
    static const char *const keywords[] = {"current_timestamp", "current_time", "current_date",
                                           "localtime", "localtimestamp"};
    for (size_t i = 0; i < ARRAY_LENGTH(keywords); i++)
        if (strcasecmp(sql, keywords[i]) == 0)
            return true;
    sql += *sql == '(';
    size_t name_length =
        strspn(sql, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.");
    return name_length > 0 && sql[name_length] == '(';
}

static bool is_parsable_default(const struct field *field, struct bytes text)
{
    int64_t number = 0;
    if (field->kind >= FIELD_INT16 && field->kind <= FIELD_INT64)
        return integer_parse(text, &number);
    if (field->kind == FIELD_TIMESTAMPTZ ||
        (field->kind == FIELD_TIMESTAMP && field->precision <= 3))
        return !bytes_equal(text, bytes_from_string("infinity")) &&
               !bytes_equal(text, bytes_from_string("-infinity"));
    return true;
}

/* Returns the default in Postgres's text form, or null bytes. It may point into `literal`. */
static struct bytes get_default_value(const struct field *field, struct buffer *literal)
{
    const char *sql = field->column->default_sql;
    const char *placeholder = connect_types[field->kind].placeholder;
    if (!sql || !placeholder || strncmp(sql, "NULL::", strlen("NULL::")) == 0)
        return (struct bytes){};
    /* Only a domain's default comes as a CAST, and Debezium reads none of those. */
    if (strncmp(sql, "CAST(", strlen("CAST(")) == 0)
        return (struct bytes){};

    const char *opening_quote = strchr(sql, '\'');
    if (field->column->enum_labels.count > 0) {
        const char *closing_quote = strrchr(sql, '\'');
        return opening_quote == sql && closing_quote > opening_quote
                   ? (struct bytes){opening_quote + 1, (size_t)(closing_quote - opening_quote - 1)}
                   : (struct bytes){};
    }
    if (field->column->type_oid >= PG_FIRST_USER_OID)
        return (struct bytes){};
    if (is_computed_default(sql))
        return bytes_from_string(placeholder);
    if (opening_quote)
        string_unquote(opening_quote, literal);
    struct bytes text = bytes_from_string(opening_quote ? buffer_get_string(literal) : sql);
    return is_parsable_default(field, text) ? text : (struct bytes){};
}

static void append_enum_labels(struct buffer *out, const struct string_list *labels)
{
    AUTO(buffer) struct buffer allowed = {};
    for (size_t i = 0; i < labels->count; i++)
        buffer_printf(&allowed, "%s%s", i > 0 ? "," : "", labels->items[i]);
    size_t previous_size = out->size;
    buffer_append_string(out, ",\"parameters\":{\"allowed\":");
    if (json_text_quote(out, bytes_from_string(buffer_get_string(&allowed))))
        buffer_append_string(out, "}");
    else
        out->size = previous_size;
}

char *converter_build_schema(const struct field *field)
{
    const struct column *column = field->column;
    struct connect_type type = connect_types[field->kind];
    if (column->enum_labels.count > 0)
        type.name = "data.Enum";
    if (field->kind == FIELD_TIMESTAMP && field->precision <= 3)
        type.name = "time.Timestamp";

    struct buffer out = {};
    buffer_printf(&out, "{\"schema\":{\"type\":\"%s\",\"optional\":%s", type.type,
                  column->not_null ? "false" : "true");
    if (type.name)
        buffer_printf(&out, ",\"name\":\"io.debezium.%s\",\"version\":1", type.name);
    if (column->enum_labels.count > 0)
        append_enum_labels(&out, &column->enum_labels);

    /* Debezium, too, leaves out a default that it cannot read. */
    struct error ignored_error;
    AUTO(buffer) struct buffer literal = {};
    struct bytes value = get_default_value(field, &literal);
    size_t previous_size = out.size;
    buffer_append_string(&out, ",\"default\":");
    if (!value.data || !converter_write_json(field, value, false, &out, &ignored_error))
        out.size = previous_size;
    buffer_append_string(&out, "},\"payload\":");
    return buffer_take_string(&out);
}
