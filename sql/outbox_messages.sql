-- Emits an event as a logical message, with no row; otherwise it works as outbox_emit does.
-- Apply this file only if the relay runs with `--messages PREFIX`: any other relay discards it.
CREATE OR REPLACE FUNCTION public.outbox_emit_message(
    aggregate_type text, aggregate_id text, event_type text, payload jsonb, id uuid DEFAULT NULL,
    prefix text DEFAULT 'outbox')
RETURNS uuid LANGUAGE plpgsql AS $walpost$
BEGIN
    IF aggregate_type IS NULL OR prefix IS NULL THEN
        RAISE not_null_violation USING MESSAGE = 'aggregate_type and prefix must not be NULL';
    END IF;
    id := coalesce(id, pg_catalog.gen_random_uuid());
    -- In a message a string stands for its contents and null for NULL, so those two go as text.
    IF pg_catalog.jsonb_typeof(payload) IN ('string', 'null') THEN
        payload := pg_catalog.to_jsonb(payload::text);
    END IF;
    PERFORM pg_catalog.pg_logical_emit_message(true, prefix, pg_catalog.convert_to(
        pg_catalog.json_build_object(
            'id', id, 'aggregate_type', aggregate_type, 'aggregate_id', aggregate_id,
            'event_type', event_type, 'payload', payload)::text,
        'UTF8'));
    RETURN id;
END
$walpost$;
