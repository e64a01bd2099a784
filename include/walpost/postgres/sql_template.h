/*
 * Expands the SQL in src/postgres/queries. Replication connections accept only the simple query
 * protocol, which has no parameters.
 */
#pragma once

#include "walpost/postgres/query.h"
#include "walpost/util/memory.h"

#include <stdint.h>

/* `sql` is inserted verbatim: quote user text with pg_quote_literal() or pg_quote_identifier(). */
struct sql_argument {
    const char *name;
    const char *sql;
};

/*
 * Replaces each ${name} and removes the lines that hold only a comment. `arguments` ends with an
 * empty element. The caller frees the result.
 */
char *sql_template_expand_list(const char *template, const struct sql_argument *arguments);
#define sql_template_expand(template, ...)                                                         \
    sql_template_expand_list(template, (const struct sql_argument[]){__VA_ARGS__ __VA_OPT__(, ){}})

/* Expands `template` with the remaining arguments, and runs it with pg_run_query(). */
PGresult *sql_template_run_list(PGconn *conn, struct error *err, const char *template,
                                const struct sql_argument *arguments);
#define sql_template_run(conn, err, template, ...)                                                 \
    sql_template_run_list(conn, err, template,                                                     \
                          (const struct sql_argument[]){__VA_ARGS__ __VA_OPT__(, ){}})

/* An integer as an argument: `sql_format_integer(pid).text` lasts for the full expression. */
struct sql_integer {
    char text[sizeof "-9223372036854775808"];
};
struct sql_integer sql_format_integer(int64_t value);

/* An expression of type oid[]. The caller frees it. */
char *sql_format_oid_array(const uint32_t *oids, size_t count);
