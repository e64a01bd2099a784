-- Returns a row if the given transaction inserted into the table before the given command.
-- The cmin of a row that has an xmax may have been overwritten.
SET LOCAL lock_timeout = '1s';
SET LOCAL statement_timeout = '10s';
SELECT FROM ${table} WHERE xmin = '${xmin}' AND (cmin::text::int8 < ${cmin} OR xmax <> '0') LIMIT 1
