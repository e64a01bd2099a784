/* A column that a flag names, resolved in one relation, and the formatting of its values. */
#pragma once

#include "walpost/model/row.h"
#include "walpost/protocol/pg_type.h"
#include "walpost/record/scratch.h"
#include "walpost/util/error.h"

enum field_kind {
    /* Up to FIELD_OTHER, Postgres's text output is used unchanged. */
    FIELD_TEXT,
    FIELD_JSON,
    FIELD_UUID,
    FIELD_INT16,
    FIELD_INT32,
    FIELD_INT64,
    FIELD_REFERENCE, /* it identifies data that is stored elsewhere, such as a large object */
    FIELD_OTHER,
    /* These are converted by field_format_value(). */
    FIELD_BOOLEAN,
    FIELD_BYTEA,
    FIELD_TIMESTAMP,
    FIELD_TIMESTAMPTZ,
    FIELD_DATE,
    FIELD_TIME,
    FIELD_TIMETZ,
    FIELD_FLOAT,
};

/*
 * A column of one relation, with what formatting its values requires. A zeroed field has no column,
 * and its value is always SQL NULL.
 */
struct field {
    const struct column *column; /* owned by the relation; nullptr if an optional one is absent */
    size_t column_index;         /* in the relation's columns and in a row's values */
    enum field_kind kind;        /* derived from the column's type OID */
    int precision;               /* fractional digits of a time or timestamp, 0 to 6 */
};

enum column_presence {
    PRESENCE_REQUIRED,
    PRESENCE_REQUIRED_IN_TABLES, /* optional in a logical message */
    PRESENCE_OPTIONAL,
};

/* The relation of a logical message has an empty schema, and the message's prefix as its name. */
static inline bool relation_is_message(const struct relation *relation)
{
    return relation->schema[0] == '\0';
}

/*
 * Finds column `name` by exact match, or else ignoring case and underscores. A `name` in double
 * quotes must match exactly. Fails with ERROR_SETUP, citing `flag`, if two columns match equally
 * well or a required one is missing.
 */
[[nodiscard]] bool field_resolve(struct field *field, const struct relation *relation,
                                 const char *name, const char *flag, enum column_presence presence,
                                 struct error *err);

/*
 * ERROR_SETUP if the table has a column `name` that is not published. `alternative` completes the
 * hint "publish it, or ...".
 */
[[nodiscard]] bool field_require_published(const struct relation *relation, const char *name,
                                           const char *alternative, struct error *err);

/* Sets ERROR_SETUP for the missing `column_names` (quoted), which `flags` name. Returns false. */
bool field_report_missing_columns(const struct relation *relation, const char *column_names,
                                  const char *flags, struct error *err);

/* Sets ERROR_SETUP: `flag` accepts only `supported_types`, not the field's type. Returns false. */
bool field_report_unsupported_type(const struct field *field, const char *flag,
                                   const char *supported_types, struct error *err);

#define INVALID_UTF8_REASON "is not valid UTF-8, which this format needs"

/* Sets ERROR_BAD_EVENT with `invalid_reason`, such as "is NULL". Returns false. */
bool field_report_invalid_value(const struct field *field, const char *invalid_reason,
                                struct error *err);

static inline struct bytes field_get_value(const struct field *field, const struct row *row)
{
    return field->column ? row->values[field->column_index] : (struct bytes){};
}

/* Appends a non-NULL `value` in Debezium's format for headers; bytea becomes base64. */
[[nodiscard]] bool field_format_value(const struct field *field, struct bytes value,
                                      struct buffer *out, struct error *err);

/*
 * Sets `text` to the row's value as field_format_value() formats it, or to null bytes for SQL NULL.
 * It points into `row` if no conversion is needed, and otherwise into `scratch`.
 */
[[nodiscard]] static inline bool field_get_text(const struct field *field, const struct row *row,
                                                struct scratch *scratch, struct bytes *text,
                                                struct error *err)
{
    *text = field_get_value(field, row);
    if (field->kind <= FIELD_OTHER || !text->data)
        return true;
    struct buffer *out = scratch_acquire_buffer(scratch);
    bool is_formatted = field_format_value(field, *text, out, err);
    *text = scratch_get_bytes(out);
    return is_formatted;
}

/* Like field_get_text(), but bytea is decoded to its raw bytes. */
[[nodiscard]] bool field_get_bytes(const struct field *field, const struct row *row,
                                   struct scratch *scratch, struct bytes *bytes, struct error *err);

/* Parses all of `text` as a decimal integer. Returns false on any other character or overflow. */
[[nodiscard]] bool integer_parse(struct bytes text, int64_t *number);
void integer_format(struct buffer *out, int64_t number);

/* Appends `position` in POSITION_FORMAT, without the cost of printf. */
void position_format(struct buffer *out, struct position position);
