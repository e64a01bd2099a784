#include "walpost/postgres/sql_template.h"

#include "walpost/util/buffer.h"
#include "walpost/util/string.h"

#include <inttypes.h>
#include <stdio.h>

static const char *find_argument(const struct sql_argument *argument, struct bytes name)
{
    while (argument->name && !bytes_equal(bytes_from_string(argument->name), name))
        argument++;
    assert(argument->name);
    return argument->sql;
}

static void expand_line(struct bytes line, const struct sql_argument *arguments, struct buffer *out)
{
    const char *next = line.data, *end = line.data + line.size;
    for (const char *open; (open = memmem(next, (size_t)(end - next), "${", 2));) {
        const struct bytes name = {open + 2, strcspn(open + 2, "}")};
        buffer_append(out, next, (size_t)(open - next));
        buffer_append_string(out, find_argument(arguments, name));
        next = name.data + name.size + 1;
    }
    buffer_append(out, next, (size_t)(end - next));
}

char *sql_template_expand_list(const char *template, const struct sql_argument *arguments)
{
    struct buffer out = {};
    for (const char *line = template; *line;) {
        size_t size = strcspn(line, "\n");
        size += line[size] == '\n';
        if (strncmp(line + strspn(line, " "), "--", 2) != 0)
            expand_line((struct bytes){line, size}, arguments, &out);
        line += size;
    }
    return buffer_take_string(&out);
}

PGresult *sql_template_run_list(PGconn *conn, struct error *err, const char *template,
                                const struct sql_argument *arguments)
{
    AUTO(string) char *sql = sql_template_expand_list(template, arguments);
    return pg_run_query(conn, err, "%s", sql);
}

struct sql_integer sql_format_integer(int64_t value)
{
    struct sql_integer integer;
    snprintf(integer.text, sizeof integer.text, "%" PRId64, value);
    return integer;
}

char *sql_format_oid_array(const uint32_t *oids, size_t count)
{
    struct buffer out = {};
    buffer_append_string(&out, "'{");
    for (size_t i = 0; i < count; i++)
        buffer_printf(&out, "%s%" PRIu32, i > 0 ? "," : "", oids[i]);
    buffer_append_string(&out, "}'::oid[]");
    return buffer_take_string(&out);
}
