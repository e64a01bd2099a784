/*
 * Statements that switch search_path.
 *
 * Every connection pins it to `pg_catalog, pg_temp`, so that no function, operator or type of
 * another role can be chosen over the catalog's. Two custom settings keep what the role had:
 * `walpost.search_path` is the original value, and `walpost.schemas` is current_schemas(false)
 * under that value, as a name[] literal.
 *
 * The user's own SQL needs the role's search_path. That includes triggers, the index expressions
 * that the planner inlines, and the output of regclass values. In a statement that runs under it,
 * walpost must schema-qualify each of its own functions, operators and types.
 */
#pragma once

/* Once for each connection. */
#define SEARCH_PATH_SAVE_AND_PIN                                                                   \
    "SELECT pg_catalog.set_config('walpost.search_path',"                                          \
    " pg_catalog.current_setting('search_path'), false),"                                          \
    " pg_catalog.set_config('walpost.schemas',"                                                    \
    " pg_catalog.current_schemas(false)::pg_catalog.text, false);" SEARCH_PATH_PIN(SESSION)

/* `scope` is SESSION, or LOCAL for the rest of the transaction or multi-statement query. */
#define SEARCH_PATH_PIN(scope) "SET " #scope " search_path = pg_catalog, pg_temp;"
#define SEARCH_PATH_USE_ROLE(scope)                                                                \
    "SELECT pg_catalog.set_config('search_path',"                                                  \
    " pg_catalog.current_setting('walpost.search_path'), " SEARCH_PATH_IS_LOCAL_##scope ");"
#define SEARCH_PATH_IS_LOCAL_LOCAL "true"
#define SEARCH_PATH_IS_LOCAL_SESSION "false"

/*
 * For DDL, to the end of the transaction. Event triggers get the role's schemas. pg_catalog is left
 * out, which makes it implicitly first, so built-in type names need no schema.
 */
#define SEARCH_PATH_USE_FOR_DDL                                                                    \
    SEARCH_PATH_PIN(LOCAL)                                                                         \
    "SELECT set_config('search_path', array_to_string(ARRAY(SELECT quote_ident(nspname)"           \
    " FROM unnest(current_setting('walpost.schemas')::name[]) nspname"                             \
    " WHERE nspname <> 'pg_catalog'), ', '), true);"
