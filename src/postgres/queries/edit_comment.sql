-- The body of a DO block that edits the publication's comment. Its two expressions can refer to
-- `stored`, this slot's baseline as JSON text, and to `other_lines`, the rest of the comment.
DECLARE
    caller_path CONSTANT pg_catalog.text := pg_catalog.current_setting('search_path');
    prefix CONSTANT pg_catalog.text := ${baseline_prefix};
    other_lines pg_catalog.text;
    stored pg_catalog.text;
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    PERFORM pg_advisory_xact_lock(hashtext('walpost comment'));
    SELECT coalesce(obj_description(oid, 'pg_publication'), '') INTO STRICT other_lines
    FROM pg_publication WHERE pubname = ${publication};
    stored := substring(other_lines FROM '(?n)^' || prefix || '(.*)');
    other_lines := regexp_replace(other_lines, '(?n)^' || prefix || '.*' || chr(10) || '?', '');
    other_lines := ${other_lines};
    stored := ${baseline};
    IF stored IS NOT NULL THEN
        other_lines := concat(nullif(rtrim(other_lines, chr(10)), '') || chr(10),
                              prefix, stored, chr(10));
    END IF;
    PERFORM set_config('search_path', caller_path, true);
    EXECUTE pg_catalog.format('COMMENT ON PUBLICATION %I IS %L', ${publication}, other_lines);
END
