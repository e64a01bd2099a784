-- The inbox, for a consumer's own database: the events that it has processed.
CREATE TABLE IF NOT EXISTS public.processed_events (
    consumer     text COLLATE "C" NOT NULL,
    event_id     text COLLATE "C" NOT NULL,
    processed_at timestamptz NOT NULL DEFAULT pg_catalog.now(),
    PRIMARY KEY (consumer, event_id)
);
CREATE INDEX IF NOT EXISTS processed_events_processed_at ON public.processed_events (processed_at);

-- True if `consumer` has not processed this event. Call it in the transaction that processes it, so
-- that the two commit or roll back together. A concurrent claim waits for that outcome.
CREATE OR REPLACE FUNCTION public.claim_event(consumer text, event_id text)
RETURNS boolean LANGUAGE plpgsql AS $walpost$
BEGIN
    INSERT INTO public.processed_events (consumer, event_id) VALUES (consumer, event_id)
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END
$walpost$;

-- Deletes up to `at_most` claims older than `keep`, and returns how many. Repeat it until that is 0.
-- An event that is redelivered after its claim was deleted is processed again.
CREATE OR REPLACE FUNCTION public.prune_processed_events(
    keep interval, at_most integer DEFAULT 10000)
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $walpost$
DECLARE
    pruned bigint;
BEGIN
    IF keep IS NULL OR keep < interval '0' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'keep must not be NULL or negative';
    END IF;
    DELETE FROM public.processed_events WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM public.processed_events WHERE processed_at < now() - keep LIMIT at_most));
    GET DIAGNOSTICS pruned = ROW_COUNT;
    RETURN pruned;
END
$walpost$;
