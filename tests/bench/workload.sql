CREATE TABLE outbox (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    aggregate_type varchar(255) NOT NULL,
    aggregate_id varchar(255) NOT NULL,
    event_type varchar(255) NOT NULL,
    payload jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE TABLE unrelated (n bigint, note text);
CREATE PUBLICATION bench FOR TABLE outbox WITH (publish = 'insert');
CREATE SEQUENCE numbers MINVALUE 0;

-- So that the payload may be made a bytea.
CREATE FUNCTION as_bytes(jsonb) RETURNS bytea IMMUTABLE RETURN convert_to($1::text, 'UTF8');
CREATE CAST (jsonb AS bytea) WITH FUNCTION as_bytes AS ASSIGNMENT;

-- Rows without their id. jsonb sorts keys by length, so "n" and "t" come first, where the probe looks.
-- The payload is 80 bytes longer than its padding.
CREATE FUNCTION events(low bigint, high bigint, step int, topics int, keys int, padding text)
RETURNS TABLE (aggregate_type text, aggregate_id text, event_type text, payload jsonb)
LANGUAGE sql STABLE AS $$
    SELECT (abs(n) % keys % topics)::text, 'order-' || abs(n) % keys, 'OrderPlaced',
           jsonb_build_object(
               'n', n, 't', (date_part('epoch', clock_timestamp()) * 1e6)::bigint,
               'note', padding, 'status', 'NEW', 'total', n % 997)
    FROM generate_series(low, high, step) n
$$;

-- One of `writers` sessions, which partition the event numbers, and so the keys, by modulo.
-- Postgres logs a snapshot every 15 s, and a slot can restart only from one. A checkpoint logs one
-- too, so frequent checkpoints give the WAL of a backlog that was written slowly.
CREATE PROCEDURE write_backlog(
    writer int, writers int, total bigint, per_commit int, topics int, keys int, padding text,
    snapshot_every bigint, unrelated_rows bigint)
LANGUAGE plpgsql AS $$
BEGIN
    SET synchronous_commit = off;
    SET plan_cache_mode = force_generic_plan;
    FOR low IN writer .. total - 1 BY per_commit * writers LOOP
        INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
        SELECT * FROM events(
            low, least(low + per_commit * writers, total) - 1, writers, topics, keys, padding);
        IF unrelated_rows > 0 THEN
            INSERT INTO unrelated SELECT n, padding FROM generate_series(1, unrelated_rows) n;
        END IF;
        COMMIT;
        IF low % nullif(snapshot_every, 0) = 0 THEN
            CHECKPOINT;
        END IF;
    END LOOP;
END
$$;
