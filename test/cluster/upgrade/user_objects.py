"""What a user has built on the release's functions and views, and the checks that it works."""

from harness import raises_sqlstate

ROLES = """
    CREATE ROLE auditor LOGIN IN ROLE eventloom_reader;
    CREATE ROLE every_function; CREATE ROLE every_routine; CREATE ROLE every_table;"""

# Calls that omit optional arguments are stored with the defaults left out.
OBJECTS = """
    CREATE SCHEMA own;
    GRANT USAGE ON SCHEMA own TO PUBLIC;
    CREATE VIEW own.log WITH (security_invoker) AS SELECT * FROM eventloom.read_log();
    CREATE VIEW own.last_of_order WITH (security_invoker) AS
        SELECT * FROM eventloom.read_stream('order-1', max_count => 1, backward => true);
    CREATE VIEW own.tagged WITH (security_invoker) AS
        SELECT e AS envelope FROM eventloom.read_query('[{"tags": ["order:1"]}]') e;
    CREATE VIEW own.streams WITH (security_invoker) AS
        SELECT *, eventloom.head_offset() AS head FROM eventloom.list_streams();
    CREATE VIEW own.events WITH (security_invoker) AS SELECT * FROM eventloom.events;
    CREATE VIEW own.status WITH (security_invoker) AS SELECT * FROM eventloom.projection_status;
    CREATE VIEW own.operations WITH (security_invoker) AS
        SELECT (SELECT count(m.name) FROM eventloom.metrics m) AS metrics,
               (SELECT count(s.tenant) FROM eventloom.tenant_stats s) AS tenants,
               (SELECT count(b.pid) FROM eventloom.blockers b) AS blockers;

    CREATE FUNCTION own.note(stream text, id uuid) RETURNS bigint
    BEGIN ATOMIC
        SELECT eventloom.append(stream, eventloom.stream_version(stream), id, '{"type": "Note"}');
        SELECT eventloom.save_snapshot(stream, eventloom.stream_version(stream), '{}');
        SELECT max(e.stream_version) FROM eventloom.load_stream(stream) e;
    END;
    CREATE FUNCTION own.welcome(tenant text) RETURNS void
    BEGIN ATOMIC
        SELECT eventloom.create_tenant(tenant);
        SELECT eventloom.create_projection(tenant, 1, mode => 'external');
    END;

    CREATE TABLE own.memos (tenant text DEFAULT eventloom.current_tenant(), body text,
                            seen bigint DEFAULT eventloom.head_offset());
    INSERT INTO own.memos VALUES ('globex', 'not for acme', 0);
    ALTER TABLE own.memos ENABLE ROW LEVEL SECURITY;
    CREATE POLICY mine ON own.memos
        USING (tenant = eventloom.current_tenant() AND seen <= eventloom.head_offset());
    CREATE FUNCTION own.announce() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM own.note('memos', gen_random_uuid()); RETURN NULL; END $$;
    CREATE TRIGGER announce AFTER INSERT ON own.memos FOR EACH ROW
        WHEN (eventloom.stream_version('memos') = 0) EXECUTE FUNCTION own.announce();
    GRANT SELECT, INSERT ON ALL TABLES IN SCHEMA own TO clerk, operator;"""

# A dump names every object that has such a grant, so these pin the internal names too.
PRIVILEGES = """
    GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA eventloom TO every_function;
    GRANT EXECUTE ON ALL ROUTINES IN SCHEMA eventloom TO every_routine WITH GRANT OPTION;
    GRANT SELECT ON ALL TABLES IN SCHEMA eventloom TO every_table;
    GRANT SELECT (name) ON eventloom.projections TO auditor;
    GRANT SELECT ON eventloom.metrics TO auditor;
    GRANT EXECUTE ON FUNCTION eventloom._metrics TO auditor;
    REVOKE EXECUTE ON FUNCTION eventloom.close_stream FROM eventloom_writer;
    REVOKE SELECT ON eventloom.shard_plan FROM eventloom_admin;
    REVOKE SELECT ON eventloom.metrics FROM pg_monitor;
    REVOKE EXECUTE ON FUNCTION eventloom._expected_from(smallint) FROM PUBLIC;"""

# A dump leaves these out, so only an update in place keeps them.
ON_OUR_TABLES = """
    CREATE INDEX by_type ON eventloom.events (tenant, type);
    CREATE POLICY no_secrets ON eventloom.events AS RESTRICTIVE TO auditor
        USING (stream <> 'secret-1' AND tenant_offset <= eventloom.head_offset());
    CREATE FUNCTION own.stamp() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN NEW.metadata := '{"stamped": true}'; RETURN NEW; END $$;
    CREATE TRIGGER stamp BEFORE INSERT ON eventloom.events FOR EACH ROW
        WHEN (NEW.type = 'Note') EXECUTE FUNCTION own.stamp();"""

# As clerk.
READS = ["TABLE own.log", "TABLE own.last_of_order", "TABLE own.tagged", "TABLE own.streams",
         "TABLE own.events ORDER BY tenant_offset", "TABLE own.status ORDER BY name",
         "TABLE own.memos"]

# Internals that the update takes from administrators. The user's own grants on them stay.
WITHDRAWN = {f"eventloom.{name}" for name in (
    "_record_protection", "_record_capture", "_begin_import", "_store_records", "_end_import")}

GRANTS = """
    SELECT o.name, ARRAY(SELECT format('%s %s %s', a.grantee::regrole, privilege_type, is_grantable)
                         FROM aclexplode(o.acl) a WHERE a.grantee <> a.grantor ORDER BY 1)
    FROM (SELECT oid::regprocedure::text, proacl, pronamespace FROM pg_proc
          UNION ALL
          SELECT oid::regclass::text, relacl, relnamespace FROM pg_class
          WHERE relkind IN ('r', 'v')
          UNION ALL
          SELECT format('%s.%s', c.oid::regclass, attname), attacl, relnamespace
          FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE attacl IS NOT NULL
         ) o (name, acl, schema)
    WHERE o.schema = 'eventloom'::regnamespace"""


def create(db):
    db.execute(f"{ROLES} {OBJECTS} {PRIVILEGES} {ON_OUR_TABLES}")
    db.execute("SELECT eventloom.grant_tenant('acme', 'auditor')")


def privileges(db):
    """Who may do what with each routine, table, view and column of the extension."""
    return dict(db.execute(GRANTS))


def check_privileges(db, before):
    """Each object that existed has the same grants. New ones have none for the user's roles."""
    found = privileges(db)
    for name, grants in before.items():
        if name.split("(")[0] in WITHDRAWN:
            assert set(grants) - set(found[name]) <= {"eventloom_admin EXECUTE f"}
            assert set(found[name]) <= set(grants)
        else:
            assert found.get(name) == grants, name
    assert [name for name in found.keys() - before.keys() if "every_" in str(found[name])] == []
    assert db.execute("SELECT name FROM eventloom.projections", user="auditor")
    assert db.execute("TABLE eventloom.metrics", user="auditor")
    with raises_sqlstate("42501", "close_stream"):
        db.execute("SELECT eventloom.close_stream('order-1', 'any')", user="clerk")


def check_writes(db):
    db.execute("INSERT INTO own.memos (body) VALUES ('first')", user="clerk")
    assert db.execute("SELECT tenant, body FROM own.memos", user="clerk") == [("acme", "first")]
    assert db.value("SELECT own.note('memos', gen_random_uuid())", user="clerk") == 2
    tenants = db.value("SELECT tenants FROM own.operations", user="operator")
    db.execute("SELECT own.welcome('initech')", user="operator")
    assert db.value("SELECT tenants FROM own.operations", user="operator") == tenants + 1


def check_additions_to_our_tables(db):
    """Follows check_writes(), whose events the trigger has stamped."""
    assert db.execute("SELECT metadata FROM eventloom.read_stream('memos')", user="clerk") == [
        ({"stamped": True},)] * 2
    secrets = "SELECT count(*) FROM eventloom.events WHERE stream = 'secret-1'"
    assert db.value(secrets, user="clerk") > db.value(secrets, user="auditor") == 0
    with db.connect(options="-c enable_seqscan=off") as conn:
        notes = "SELECT count(*) FROM eventloom.events WHERE tenant = 'acme' AND type = 'Note'"
        assert "by_type" in str(conn.execute(f"EXPLAIN {notes}").fetchall())
        assert conn.execute(notes).fetchone() == (2,)
