/* The files are valid SQL as they stand, for `public.outbox`. Only names change here. */
#include "walpost/postgres/outbox_schema.h"

#include "embedded_sql.h"
#include "walpost/postgres/query.h"
#include "walpost/util/buffer.h"

#define TEMPLATE_TABLE "public.outbox"
#define BODY_QUOTE "$walpost$"
#define LONGEST_SUFFIX "_emit_transient"

static constexpr int MAX_IDENTIFIER_BYTES = 63;

struct replacement {
    const char *from;
    const char *to;
};

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static char *format_qualified_name(const char *schema, const char *name, const char *suffix,
                                   size_t suffix_size)
{
    AUTO(string) char *full_name = string_format("%s%.*s", name, (int)suffix_size, suffix);
    AUTO(string) char *quoted_schema = pg_quote_identifier(schema);
    AUTO(string) char *quoted_name = pg_quote_identifier(full_name);
    return string_format("%s.%s", quoted_schema, quoted_name);
}

static char *substitute_names(const char *sql, const char *schema, const char *name,
                              const struct replacement *literals, size_t count)
{
    struct buffer out = {};
    while (*sql) {
        size_t i = 0;
        while (i < count && !starts_with(sql, literals[i].from))
            i++;
        if (i < count) {
            AUTO(string) char *literal = pg_quote_literal(literals[i].to);
            buffer_append_string(&out, literal);
            sql += strlen(literals[i].from);
        } else if (starts_with(sql, TEMPLATE_TABLE)) {
            sql += strlen(TEMPLATE_TABLE);
            size_t suffix_size = strspn(sql, "_abcdefghijklmnopqrstuvwxyz");
            AUTO(string) char *object = format_qualified_name(schema, name, sql, suffix_size);
            buffer_append_string(&out, object);
            sql += suffix_size;
        } else {
            /* A comment is copied whole: a name with a line break would end it. */
            size_t size = starts_with(sql, "--") ? strcspn(sql, "\n") : 1;
            buffer_append(&out, sql, size);
            sql += size;
        }
    }
    return buffer_take_string(&out);
}

char *outbox_schema_build_sql(const struct config *config, const char *schema, const char *name,
                              struct error *err)
{
    AUTO(string) char *table = format_qualified_name(schema, name, "", 0);
    size_t max_name_length = MAX_IDENTIFIER_BYTES - strlen(LONGEST_SUFFIX);
    if (strlen(name) > max_name_length || strstr(table, BODY_QUOTE)) {
        error_write(err, ERROR_USAGE, "cannot name functions after table %s", table);
        error_write_hint(err,
                         "Choose a name of at most %zu bytes with no %s in it, or create the table "
                         "yourself.",
                         max_name_length, BODY_QUOTE);
        return nullptr;
    }
    AUTO(string) char *slots = string_format("{\"%s\"}", config->postgres.slot);
    const struct replacement literals[] = {
        {"'" TEMPLATE_TABLE "'", table},
        {"'{walpost}'", slots},
        {"'outbox'", config->postgres.message_prefix ? config->postgres.message_prefix : "outbox"},
    };
    AUTO(string)
    char *sql = string_format(
        "%s\n%s%s", config->command.partition_by_day ? SQL_OUTBOX_BY_DAY : SQL_OUTBOX,
        SQL_OUTBOX_FUNCTIONS, config->postgres.message_prefix ? "\n" SQL_OUTBOX_MESSAGES : "");
    return substitute_names(sql, schema, name, literals, ARRAY_LENGTH(literals));
}
