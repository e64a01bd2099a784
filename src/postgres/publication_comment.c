#include "walpost/postgres/publication_comment.h"

#include "walpost/postgres/sql_template.h"

/* These are stored text, and every later release must parse them. */
#define OWNERSHIP_PREFIX "walpost init made this for slot "
#define PENDING_LINE OWNERSHIP_PREFIX "%s, which is pending\n"
#define OWNED_LINE OWNERSHIP_PREFIX "%s\n"
#define BASELINE_START "walpost baseline for slot "
#define BASELINE_PREFIX BASELINE_START "%s: "

static const char EDIT_COMMENT_SQL[] = {
#embed "queries/edit_comment.sql"
    , 0};

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

enum publication_ownership publication_comment_get_ownership(const struct config *config,
                                                             const struct catalog *catalog)
{
    const char *comment = catalog->publication.comment;
    AUTO(string) char *pending = string_format(PENDING_LINE, config->postgres.slot);
    AUTO(string) char *owned = string_format(OWNED_LINE, config->postgres.slot);
    if (starts_with(comment, pending))
        return OWNERSHIP_PENDING;
    if (starts_with(comment, owned))
        return OWNERSHIP_THIS_SLOT;
    return starts_with(comment, OWNERSHIP_PREFIX) ? OWNERSHIP_OTHER_SLOT : OWNERSHIP_NONE;
}

bool publication_comment_lists_table(const struct catalog *catalog,
                                     const struct catalog_table *table)
{
    AUTO(string) char *line = string_format("\n%s\n", table->sql_name);
    return strstr(catalog->publication.comment, line) != nullptr;
}

char *publication_comment_get_baseline(const struct config *config, const struct catalog *catalog)
{
    AUTO(string) char *comment = string_format("\n%s", catalog->publication.comment);
    AUTO(string) char *prefix = string_format("\n" BASELINE_PREFIX, config->postgres.slot);
    const char *line = strstr(comment, prefix);
    if (!line)
        return nullptr;
    line += strlen(prefix);
    return string_format("%.*s", (int)strcspn(line, "\n"), line);
}

/* An SQL expression for the comment without this slot's baseline. */
static char *format_other_lines_sql(const struct config *config, const struct catalog *catalog,
                                    const struct comment_edit *edit)
{
    if (!edit->sets_ownership)
        return string_copy("other_lines");
    if (edit->ownership == OWNERSHIP_NONE)
        return string_copy("regexp_replace(other_lines, '(?n)^(?!" BASELINE_START
                           ").*' || chr(10), '', 'g')");

    AUTO(buffer) struct buffer lines = {};
    buffer_printf(&lines, edit->ownership == OWNERSHIP_PENDING ? PENDING_LINE : OWNED_LINE,
                  config->postgres.slot);
    for (size_t i = 0; edit->lists_tables && i < catalog->table_count; i++)
        if (!publication_comment_lists_table(catalog, &catalog->tables[i]))
            buffer_printf(&lines, "%s\n", catalog->tables[i].sql_name);
    AUTO(string) char *literal = pg_quote_literal(buffer_get_string(&lines));
    return string_format("%s || substr(other_lines, strpos(other_lines, chr(10)) + 1)", literal);
}

void publication_comment_append_edit_sql(const struct config *config, const struct catalog *catalog,
                                         const struct comment_edit *edit, struct buffer *sql)
{
    AUTO(string) char *publication = pg_quote_literal(config->postgres.publication);
    AUTO(string) char *prefix = string_format("'" BASELINE_PREFIX "'", config->postgres.slot);
    AUTO(string) char *other_lines = format_other_lines_sql(config, catalog, edit);
    AUTO(string)
    char *body =
        sql_template_expand(EDIT_COMMENT_SQL, {"publication", publication},
                            {"baseline_prefix", prefix}, {"other_lines", other_lines},
                            {"baseline", edit->baseline_sql ? edit->baseline_sql : "stored"});

    /* The body contains the user's names, which must not end the dollar quote. */
    AUTO(buffer) struct buffer tag = {};
    buffer_append_string(&tag, "$walpost");
    while (strstr(body, buffer_get_string(&tag)))
        buffer_append_string(&tag, "_");
    buffer_printf(sql, "DO %s$\n%s%s$;\n", buffer_get_string(&tag), body, buffer_get_string(&tag));
}
