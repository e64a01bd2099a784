-- Each function that emits an event joins the caller's transaction, runs with its privileges,
-- produces the same Kafka record and returns the event's id.

-- Keeps the row, so that it can be replayed. Needs INSERT.
CREATE OR REPLACE FUNCTION public.outbox_emit(
    aggregate_type text, aggregate_id text, event_type text, payload jsonb, id uuid DEFAULT NULL)
RETURNS uuid LANGUAGE plpgsql AS $walpost$
BEGIN
    id := coalesce(id, pg_catalog.gen_random_uuid());
    INSERT INTO public.outbox (id, aggregate_type, aggregate_id, event_type, payload)
    VALUES (id, aggregate_type, aggregate_id, event_type, payload);
    RETURN id;
END
$walpost$;

-- Deletes the row at once; the event stays in the WAL. Needs INSERT, DELETE and SELECT (id).
CREATE OR REPLACE FUNCTION public.outbox_emit_transient(
    aggregate_type text, aggregate_id text, event_type text, payload jsonb, id uuid DEFAULT NULL)
RETURNS uuid LANGUAGE plpgsql AS $walpost$
DECLARE
    emitted CONSTANT uuid :=
        public.outbox_emit(aggregate_type, aggregate_id, event_type, payload, id);
BEGIN
    DELETE FROM public.outbox AS event WHERE event.id OPERATOR(pg_catalog.=) emitted;
    RETURN emitted;
END
$walpost$;

-- Whether Kafka has every event committed up to `lsn`, which is pg_current_wal_insert_lsn() as read
-- after the commit. Name every slot if several share the table.
CREATE OR REPLACE FUNCTION public.outbox_delivered(
    lsn pg_lsn, VARIADIC slots text[] DEFAULT '{walpost}')
RETURNS boolean LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $walpost$
DECLARE
    slot text;
    confirmed pg_lsn;
    delivered boolean;
BEGIN
    FOREACH slot IN ARRAY slots LOOP
        SELECT confirmed_flush_lsn INTO confirmed FROM pg_replication_slots
        WHERE slot_name = slot AND database = current_database()
            AND wal_status IS DISTINCT FROM 'lost';
        IF NOT FOUND THEN
            RAISE undefined_object USING
                MESSAGE = format('replication slot "%s" is missing or invalidated', slot),
                HINT = 'Name the relay''s slot as the second argument, or run `walpost check`.';
        END IF;
        delivered := coalesce(delivered, true) AND coalesce(confirmed >= lsn, false);
    END LOOP;
    RETURN delivered;
END
$walpost$;
