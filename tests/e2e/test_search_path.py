"""Objects on the relay's search_path resolve in the user's SQL, and never in walpost's own."""

import pytest

# Each function, operator and common type of pg_catalog is shadowed by one that fails when used.
SHADOW_CATALOG = """
CREATE SCHEMA shadow;
DO $$ DECLARE item record; BEGIN
    FOR item IN SELECT proname, oidvectortypes(proargtypes) AS arguments, prorettype::regtype
        FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace
    LOOP
        BEGIN
            EXECUTE format('CREATE FUNCTION shadow.%I(%s) RETURNS %s LANGUAGE plpgsql AS %L',
                item.proname, replace(item.arguments, '"any"', 'anyelement'), item.prorettype,
                format('BEGIN RAISE ''shadow.%s was called''; END', item.proname));
        EXCEPTION WHEN feature_not_supported OR invalid_function_definition THEN
        END;
    END LOOP;
    FOR item IN SELECT oprname, oprleft::regtype, oprright::regtype, proname
        FROM pg_operator JOIN pg_proc p ON p.oid = oprcode
        WHERE oprnamespace = 'pg_catalog'::regnamespace AND oprkind = 'b'
    LOOP
        BEGIN
            EXECUTE format(
                'CREATE OPERATOR shadow.%s (LEFTARG = %s, RIGHTARG = %s, FUNCTION = shadow.%I)',
                item.oprname, item.oprleft, item.oprright, item.proname);
        EXCEPTION WHEN undefined_function THEN
        END;
    END LOOP;
    FOR item IN SELECT unnest('{text,name,uuid,jsonb,int8,bool,oid,xid,xid8}'::text[]) AS name LOOP
        EXECUTE format('CREATE TYPE shadow.%I AS ENUM ()', item.name);
    END LOOP;
END $$"""

INSERT_EVENT = "INSERT INTO outbox (aggregate_type, aggregate_id) VALUES ('order', 'k')"


@pytest.mark.parametrize("action", ["delete", "mark:created_at"])
def test_no_command_resolves_a_name_outside_the_catalog(empty_outbox, action):
    outbox = empty_outbox
    outbox.db.run_sql(SHADOW_CATALOG)
    outbox.env["PGOPTIONS"] = "-c search_path=public,shadow,pg_catalog"
    outbox.env["WALPOST_AFTER_PUBLISH"] = action
    outbox.call("init", "--create-table")
    outbox.db.run_sql(INSERT_EVENT)
    outbox.call("check")
    outbox.call("status")
    assert len(outbox.drain()) == 1
    outbox.db.run_sql(INSERT_EVENT)
    outbox.call("replay")
    assert len(outbox.read()) == (2 if action == "delete" else 3)
    assert outbox.db.query_value("SELECT count(*) FROM outbox") == (0 if action == "delete" else 2)
    outbox.call("drop", "--force")
    assert "was called" not in "".join(relay.log for relay in outbox.relays)


def test_the_users_sql_resolves_on_the_roles_search_path(empty_outbox):
    outbox = empty_outbox
    outbox.db.run_sql("""
        CREATE SCHEMA app; SET LOCAL search_path = app;
        CREATE EXTENSION citext;
        CREATE DOMAIN event_id AS citext;
        CREATE TABLE outbox (id event_id PRIMARY KEY, aggregate_type regclass, aggregate_id text,
            payload jsonb);
        CREATE TABLE audit (entry text);
        CREATE FUNCTION normalize_key(text) RETURNS text IMMUTABLE LANGUAGE sql
            AS 'SELECT lower($1)';
        -- In two steps, since CREATE INDEX has its own search_path from Postgres 17.
        CREATE FUNCTION sort_key(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT $1';
        CREATE INDEX ON outbox (sort_key(aggregate_id));
        CREATE OR REPLACE FUNCTION sort_key(text) RETURNS text IMMUTABLE LANGUAGE sql
            AS 'SELECT normalize_key($1)';
        CREATE FUNCTION audit_row() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO audit VALUES (OLD.id); RETURN OLD; END';
        CREATE CONSTRAINT TRIGGER audit_row AFTER DELETE ON outbox INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION audit_row();
        CREATE FUNCTION audit_ddl() RETURNS event_trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO audit VALUES (tg_tag); END';
        CREATE EVENT TRIGGER audit_ddl ON ddl_command_end EXECUTE FUNCTION audit_ddl()""")
    outbox.env["PGOPTIONS"] = "-c search_path=app"
    outbox.env["WALPOST_AFTER_PUBLISH"] = "delete"
    outbox.call("init")
    outbox.db.run_sql("""SET LOCAL search_path = app; INSERT INTO outbox VALUES
        ('A', 'app.audit', 'K', '{}'), ('B', 'app.audit', 'other', '{}')""")
    outbox.call("replay", "--where", "sort_key(aggregate_id) = 'k'", "--order-by", "sort_key(id)")
    records = outbox.drain()
    assert sorted(record.id for record in records) == ["A", "A", "B"]
    assert {record.topic for record in records} == {outbox.get_topic("audit")}
    outbox.call("drop")
    entries = {entry for (entry,) in outbox.db.run_sql("SELECT entry FROM app.audit")}
    assert entries >= {"CREATE PUBLICATION", "A", "B", "DROP PUBLICATION"}
