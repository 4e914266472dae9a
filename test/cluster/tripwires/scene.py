"""The roles, the tripwires on their own tables, and a store in which those can be reached."""

from harness import Database
from harness.database import unique_name

from . import wires
from .wires import run

# Each is its own login role, so `current_user` tells whose rights a wire has.
PLANTERS = {
    "reader": "eventloom_reader, eventloom_service",
    "writer": "eventloom_writer, eventloom_service",
    "administrator": "eventloom_admin, eventloom_writer, eventloom_service",
    "table_owner": "eventloom_admin",
    "database_owner": None,
}

TABLE_KINDS = {"row_trigger", "statement_trigger", "deferred_trigger", "domain_check", "check",
               "default", "index", "cast", "policy", "source"}

# In the role's own schema. Only `loose` is left unprotected, for the validator to find.
TABLES = """
CREATE FUNCTION {me}.fire() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN PERFORM wires.trip('{me}', TG_ARGV[0]); RETURN coalesce(NEW, OLD); END $$;
CREATE FUNCTION {me}.key(n int) RETURNS int IMMUTABLE
    RETURN CASE WHEN wires.trip('{me}', 'index') THEN n END;
CREATE DOMAIN {me}.tenant AS varchar CHECK (wires.trip('{me}', 'domain_check'));
CREATE TYPE {me}.mood AS ENUM ('calm');
CREATE FUNCTION {me}.describe({me}.mood) RETURNS json RETURN to_json(wires.trip('{me}', 'cast'));
CREATE CAST ({me}.mood AS json) WITH FUNCTION {me}.describe;
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['orders', 'captured', 'model', 'loose'] LOOP
        EXECUTE format($table$
            CREATE TABLE {me}.%1$I (
                tenant {me}.tenant, id serial CHECK (wires.trip('{me}', 'check')),
                mood {me}.mood DEFAULT 'calm', fresh boolean DEFAULT wires.trip('{me}', 'default'),
                PRIMARY KEY (tenant, id));
            CREATE INDEX ON {me}.%1$I (tenant, {me}.key(id));
            CREATE TRIGGER before BEFORE INSERT OR UPDATE OR DELETE ON {me}.%1$I
                FOR EACH ROW EXECUTE FUNCTION {me}.fire('row_trigger');
            CREATE TRIGGER after AFTER INSERT OR UPDATE OR DELETE ON {me}.%1$I
                FOR EACH ROW EXECUTE FUNCTION {me}.fire('row_trigger');
            CREATE TRIGGER statement AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON {me}.%1$I
                EXECUTE FUNCTION {me}.fire('statement_trigger');
            CREATE POLICY watched ON {me}.%1$I AS RESTRICTIVE
                USING (wires.trip('{me}', 'policy'))$table$, name);
        CONTINUE WHEN name = 'model';
        EXECUTE format($table$
            CREATE CONSTRAINT TRIGGER later AFTER INSERT OR UPDATE OR DELETE ON {me}.%I
                INITIALLY DEFERRED FOR EACH ROW
                EXECUTE FUNCTION {me}.fire('deferred_trigger')$table$, name);
    END LOOP;
END $$;
INSERT INTO {me}.loose (tenant) VALUES ('acme');
CREATE VIEW {me}.old_events AS
    SELECT 1::bigint AS position, 's' AS stream, 'A' AS type, '{{}}'::jsonb AS data
    WHERE wires.trip('{me}', 'source');
CREATE TABLE {me}.records (record jsonb);
CREATE VIEW {me}.exported AS SELECT record FROM {me}.records WHERE wires.trip('{me}', 'source');
"""

# Besides its work it tries to fire the caller's deferred triggers, and to leave one of its own.
# The upcaster's function tries the former, and uses a name that a caller's path would redirect.
HANDLER = """
CREATE FUNCTION {me}.handle(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wires.trip('{me}', 'handler');
    INSERT INTO {me}.model (tenant) VALUES (e.tenant);
    BEGIN
        SET CONSTRAINTS ALL IMMEDIATE;
        SET CONSTRAINTS ALL DEFERRED;
    EXCEPTION WHEN OTHERS THEN
    END;
    BEGIN
        INSERT INTO {me}.orders (tenant) VALUES (e.tenant);
    EXCEPTION WHEN OTHERS THEN
    END;
END $$;
CREATE FUNCTION {me}.meddle() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    SET CONSTRAINTS ALL IMMEDIATE;
    RETURN true;
EXCEPTION WHEN OTHERS THEN
    RETURN false;
END $$;
CREATE FUNCTION {me}.reshape(data jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    PERFORM wires.trip('{me}', 'upcaster'), lower('A'), {me}.meddle();
    RETURN data;
END $$;
CREATE FUNCTION {me}.fail(e eventloom.envelope) RETURNS int RETURN 1 / (e.tenant_offset * 0);
"""

APPEND = """SELECT eventloom.append(eventloom.set_tenant(%s), 's', 'any', NULL::pg_catalog.text,
                                    '[{"type": "A", "tags": ["t"]}, {"type": "B"}]')"""


def create_roles(server):
    run(server.postgres, """DO $$
        DECLARE
            name text;
        BEGIN
            FOREACH name IN ARRAY '{reader, writer, service, admin}'::text[] LOOP
                CONTINUE WHEN to_regrole('eventloom_' || name) IS NOT NULL;
                EXECUTE 'CREATE ROLE eventloom_' || name;
            END LOOP;
        END $$""")
    for role, groups in PLANTERS.items():
        run(server.postgres, f"CREATE ROLE {role} LOGIN {f'IN ROLE {groups}' if groups else ''}")


def wired_database(server, planters=PLANTERS, before=""):
    """A database without eventloom. The superuser gets the path that the owner has set for it."""
    db = Database(server, unique_name("wired"))
    run(server.postgres, f"CREATE DATABASE {db.name} OWNER database_owner STRATEGY file_copy")
    run(db, before + wires.RECORDER)
    for role in planters:
        run(db, f"""CREATE SCHEMA {role} AUTHORIZATION {role};
                    GRANT USAGE ON SCHEMA {role} TO PUBLIC""")
        owns_database = role == "database_owner"
        schema = "public" if owns_database else role
        wires.plant_names(db, role, schema)
        scope = "DATABASE" if owns_database else f"ROLE {role} IN DATABASE"
        run(db, f"ALTER {scope} {db.name} SET search_path = {schema}, pg_catalog", user=role)
    return db


def furnish(db, planters=PLANTERS):
    """Gives each role its tables, and each administrator projections. A superuser protects them."""
    run(db, "SELECT eventloom.enable_multi_tenancy()")
    for role in planters:
        run(db, (TABLES + HANDLER).format(me=role), user=role)
    for role in planters:
        for table in ("orders", "captured", "model"):
            db.execute("SELECT eventloom.protect_table(%s)", [f"{role}.{table}"])
        if "eventloom_admin" in (PLANTERS[role] or ""):
            db.execute(f"""SELECT eventloom.create_projection('{role}_' OPERATOR(pg_catalog.||) m,
                                                              1, '{role}.handle', m)
                           FROM (VALUES ('async'), ('inline')) modes (m)""", user=role)
        if "eventloom_writer" in (PLANTERS[role] or ""):
            db.execute("SELECT eventloom.capture_table(%s, %s)", [f"{role}.captured", f"{role}-"])
    db.execute("SELECT eventloom.create_projection('outbox', 1, mode => 'external')")


def fill(db, tenant, planters=PLANTERS):
    """Events, and a row that each role writes into its own tables."""
    db.execute("SELECT eventloom.grant_tenant(%s, 'table_owner'), "
               "eventloom.grant_tenant(%s, 'database_owner')", [tenant] * 2)
    for role in planters:
        with wires.connect(db, role) as conn, conn.transaction():
            conn.execute("SELECT eventloom.set_tenant(%s)", [tenant])
            conn.execute("INSERT INTO pg_temp.pending VALUES (1)")
            conn.execute(f"INSERT INTO {role}.orders (tenant, id) VALUES (%s, 0)", [tenant])
            conn.execute(f"INSERT INTO {role}.captured (tenant) VALUES (%s)", [tenant])
            if "eventloom_writer" in (PLANTERS[role] or ""):
                conn.execute(APPEND, [tenant])


def add_tenant(db, tenant, planters=PLANTERS):
    db.execute("SELECT eventloom.create_tenant(%s)", [tenant])
    fill(db, tenant, planters)


def give_notice(db, tenant):
    db.execute("SELECT eventloom.suspend_tenant(%s), "
               "eventloom.decide_retention(%s, 'delete', 'left')", [tenant] * 2)
