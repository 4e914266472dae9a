"""An application with two tenants, whose tables belong to one role and whose backups to another."""

import json

SCHEMA = """
    SELECT eventloom.enable_multi_tenancy();
    CREATE TABLE balances (tenant text, model text, stream text, amount int,
                           PRIMARY KEY (tenant, model, stream));
    CREATE TABLE notes (tenant text, id int GENERATED ALWAYS AS IDENTITY, body text,
                        size int GENERATED ALWAYS AS (length(body)) STORED,
                        PRIMARY KEY (tenant, id));
    SELECT eventloom.protect_table('balances'), eventloom.protect_table('notes');
    CREATE FUNCTION book(model text, e eventloom.envelope) RETURNS void LANGUAGE sql AS $$
        INSERT INTO balances AS b
        VALUES (e.tenant, model, e.stream, coalesce(nullif(e.data, '{}')::int, 0))
        ON CONFLICT ON CONSTRAINT balances_pkey DO UPDATE
        SET amount = CASE e.type WHEN '$erased' THEN 0 ELSE b.amount + excluded.amount END $$;
    CREATE FUNCTION now_(e eventloom.envelope) RETURNS void RETURN book('now', e);
    CREATE FUNCTION later(e eventloom.envelope) RETURNS void RETURN book('later', e);
    CREATE FUNCTION thank(e eventloom.envelope) RETURNS void LANGUAGE sql AS
        $$ SELECT eventloom.append('thanks', 'any', NULL, '{"type": "Thanked"}') $$;
    SELECT eventloom.create_projection('now', 1, 'now_', 'inline', '{Paid, $erased}'),
           eventloom.create_projection('later', 1, 'later', 'async', '{Paid, $erased}'),
           eventloom.create_projection('saga', 1, 'thank', 'async', '{Paid}'),
           eventloom.create_projection('mailer', 1, mode => 'external');"""

CAPTURED = """
    CREATE TABLE users (tenant text, id int, name text, PRIMARY KEY (tenant, id));
    CREATE TABLE cards (tenant text, id int, user_id int, PRIMARY KEY (tenant, id),
                        FOREIGN KEY (tenant, user_id) REFERENCES users ON DELETE CASCADE);
    SELECT eventloom.protect_table('users'), eventloom.protect_table('cards'),
           eventloom.capture_table('users', 'user-');"""

WHOLE = ", protected_rows => true, grants => true"


def contents(db, tenant):
    """The tenant's log, snapshots, grants and rows, without its name."""
    tables = ["eventloom.events", "eventloom.event_tags", "eventloom.snapshots",
              "eventloom.tenant_grants",
              *(t for (t,) in db.execute("SELECT relation::text FROM eventloom.protected_tables"))]
    with db.connect() as conn:
        return {table: conn.execute(f"""SELECT (to_jsonb(t) - 'tenant')::text FROM {table} t
                                        WHERE tenant::text = %s ORDER BY 1""", [tenant]).fetchall()
                for table in tables}


def warnings_of(conn):
    """A list that gains the connection's warnings."""
    heard = []
    conn.add_notice_handler(lambda notice: heard.append(notice.message_primary)
                            if notice.severity_nonlocalized == "WARNING" else None)
    return heard


class Shop:
    """`keeper` administers eventloom, and has no right to any of the owner's tables."""

    def __init__(self, db):
        self.db = db
        self.owner_role = db.create_role("eventloom_admin", "eventloom_writer", "eventloom_service")
        self.keeper_role = db.create_role("eventloom_admin")
        db.execute(f"GRANT CREATE ON SCHEMA public TO {self.owner_role}, {self.keeper_role}")
        self.owner, self.keeper = db.connect(self.owner_role), db.connect(self.keeper_role)
        self.warnings = warnings_of(self.keeper)
        self.owner.execute(SCHEMA)
        for tenant in ("globex", "acme"):
            self.keeper.execute("SELECT eventloom.create_tenant(%s)", [tenant])
            self.owner.execute(f"SET eventloom.tenant = {tenant}")
            self.pay("ann", 100)
            self.pay("bob", 7)
            self.owner.execute("INSERT INTO notes (body) VALUES (%s), (NULL)", ['a "b", \\ (c)\n'])
        self.project()

    def pay(self, stream, amount, conn=None):
        (conn or self.owner).execute("SELECT eventloom.append(%s, 'any', NULL, %s)", [
            stream, json.dumps({"type": "Paid", "data": amount, "tags": [stream]})])

    def project(self):
        self.owner.execute("CALL eventloom.run_projections()")

    def rows(self, query):
        return self.owner.execute(query).fetchall()

    def balances(self, model):
        return dict(self.rows(f"SELECT stream, amount FROM balances WHERE model = '{model}'"))

    def export(self, options=WHOLE, table="backup", tenant="acme"):
        self.keeper.execute(f"CREATE TABLE {table} AS "
                            f"SELECT eventloom.export_tenant('{tenant}'{options}) AS record")

    def restore(self, table="backup", tenant="acme"):
        self.warnings.clear()
        self.keeper.execute("CALL eventloom.restore_tenant(%s, %s)", [tenant, table])

    def erase(self, stream):
        self.keeper.execute("SELECT eventloom.erase_stream('acme', %s, 'asked')", [stream])

    def delete(self):
        self.keeper.execute("SELECT eventloom.suspend_tenant('acme'), "
                            "eventloom.decide_retention('acme', 'delete', 'left')")
        self.keeper.execute("CALL eventloom.delete_tenant('acme')")

    def state(self, tenant="acme"):
        return self.db.value("SELECT min(state) FROM eventloom.tenants WHERE tenant = %s", [tenant])
