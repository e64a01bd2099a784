-- Each character of the database's encoding that is not ASCII and has an equivalent in UTF-8.
-- Postgres reports a missing equivalent only as an error, which takes PL/pgSQL to catch.
DO $$
DECLARE
    source CONSTANT name := current_setting('server_encoding');
    max_length CONSTANT int := pg_encoding_max_length(pg_char_to_encoding(source));
    stored bytea;
    utf8 bytea;
    pairs text[] := '{}';
BEGIN
    FOR stored IN
        WITH bytes AS (
            SELECT n, decode(to_hex(n), 'hex') AS byte FROM generate_series(128, 255) n),
        -- The multibyte server encodings are all EUC: 0x8E and 0x8F select a further code set.
        euc AS (SELECT n, byte FROM bytes WHERE n BETWEEN 161 AND 254),
        prefixes AS (
            SELECT ''::bytea AS prefix WHERE max_length > 1
            UNION ALL SELECT '\x8f' WHERE max_length = 3
            UNION ALL SELECT '\x8e'::bytea || byte FROM euc WHERE max_length = 4 AND n <= 167)
        SELECT byte FROM bytes WHERE max_length = 1
        UNION ALL SELECT '\x8e'::bytea || byte FROM euc WHERE max_length = 3
        UNION ALL SELECT prefix || a.byte || b.byte FROM prefixes, euc a, euc b
    LOOP
        BEGIN
            utf8 := convert(stored, source, 'UTF8');
        EXCEPTION WHEN data_exception THEN
            CONTINUE;
        END;
        pairs := array_append(pairs, stored::text || ':' || utf8::text);
    END LOOP;
    PERFORM set_config('walpost.charset', array_to_string(pairs, ' '), true);
END $$;
SELECT split_part(pair, ':', 1) AS stored, split_part(pair, ':', 2) AS utf8
FROM string_to_table(current_setting('walpost.charset'), ' ') pair
