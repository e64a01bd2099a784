#include "walpost/postgres/publication.h"

#include "walpost/postgres/row_filter.h"

static void add_table(const struct config *config, const struct catalog_table *table,
                      struct buffer *sql)
{
    buffer_printf(sql, "ONLY %s", table->sql_name);
    if (config->postgres.row_filter) {
        buffer_append_string(sql, " WHERE ");
        row_filter_append_sql(config->postgres.row_filter, sql);
    }
}

void publication_append_create_sql(const struct config *config, const struct catalog *catalog,
                                   struct buffer *sql)
{
    AUTO(string) char *name = pg_quote_identifier(config->postgres.publication);
    buffer_printf(sql, "CREATE PUBLICATION %s", name);
    for (size_t i = 0; i < catalog->table_count; i++) {
        buffer_append_string(sql, i == 0 ? " FOR TABLE " : ",\n    ");
        add_table(config, &catalog->tables[i], sql);
    }
    buffer_append_string(sql,
                         "\n    WITH (publish = 'insert', publish_via_partition_root = true);\n");
}

void publication_append_add_table_sql(const struct config *config,
                                      const struct catalog_table *table, struct buffer *sql)
{
    AUTO(string) char *name = pg_quote_identifier(config->postgres.publication);
    if (table->is_published)
        buffer_printf(sql, "ALTER PUBLICATION %s DROP TABLE ONLY %s;\n", name, table->sql_name);
    buffer_printf(sql, "ALTER PUBLICATION %s ADD TABLE ", name);
    add_table(config, table, sql);
    buffer_append_string(sql, ";\n");
}

void publication_append_set_option_sql(const struct config *config, const char *option,
                                       struct buffer *sql)
{
    AUTO(string) char *name = pg_quote_identifier(config->postgres.publication);
    buffer_printf(sql, "ALTER PUBLICATION %s SET (%s);\n", name, option);
}

void publication_append_publish_inserts_sql(const struct config *config,
                                            const struct catalog *catalog, struct buffer *sql)
{
    AUTO(string)
    char *option = string_format("publish = 'insert%s'", catalog->publication.other_operations);
    publication_append_set_option_sql(config, option, sql);
}
