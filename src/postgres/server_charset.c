#include "walpost/postgres/server_charset.h"

#include "walpost/postgres/sql_template.h"

static const char CHARSET_SQL[] = {
#embed "queries/charset.sql"
    , 0};

static bool add_character(struct charset *charset, const PGresult *result, int row)
{
    size_t stored_size = 0;
    size_t utf8_size = 0;
    unsigned char *stored =
        PQunescapeBytea((const unsigned char *)pg_get_string(result, row, "stored"), &stored_size);
    unsigned char *utf8 =
        PQunescapeBytea((const unsigned char *)pg_get_string(result, row, "utf8"), &utf8_size);
    bool is_added = charset_add_character(charset, (struct bytes){(char *)stored, stored_size},
                                          (struct bytes){(char *)utf8, utf8_size});
    PQfreemem(stored);
    PQfreemem(utf8);
    return is_added;
}

bool server_charset_fetch(PGconn *conn, struct charset **charset, struct error *err)
{
    *charset = nullptr;
    const char *encoding = PQparameterStatus(conn, "server_encoding");
    if (!encoding || strcmp(encoding, "UTF8") == 0 || strcmp(encoding, "SQL_ASCII") == 0)
        return true;
    AUTO(pg_result) PGresult *result = sql_template_run(conn, err, CHARSET_SQL);
    if (!result && err->kind == ERROR_SETUP)
        error_write_hint(err, "The role needs: GRANT USAGE ON LANGUAGE plpgsql TO role;");
    if (!result)
        return error_add_prefix(err, "cannot read the conversion from %s to UTF-8", encoding);
    *charset = charset_new(encoding);
    for (int i = 0; i < PQntuples(result); i++)
        if (!add_character(*charset, result, i))
            return error_set(err, ERROR_SETUP, "cannot convert character %s from %s to UTF-8",
                             pg_get_string(result, i, "stored"), encoding);
    return true;
}
