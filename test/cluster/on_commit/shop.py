"""Two tenants, an ordinary role, and shorthands for its calls."""

from psycopg.types.json import Jsonb

# Each tenant's row in `seen` lists the streams of its events, in the order they were handled.
INLINE = """
    CREATE TABLE seen (tenant text PRIMARY KEY, streams text[]);
    SELECT eventloom.protect_table('seen');
    GRANT ALL ON seen TO PUBLIC;
    CREATE FUNCTION see(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO seen VALUES (e.tenant, ARRAY[e.stream])
        ON CONFLICT (tenant) DO UPDATE SET streams = seen.streams || excluded.streams;
    EXCEPTION WHEN OTHERS THEN
        NULL;
    END $$;
    SELECT eventloom.create_projection('seen', 1, 'see', 'inline')"""


class Shop:
    def __init__(self, db):
        self.db = db
        self.role = db.create_role("eventloom_writer", "eventloom_service")
        self.owner = db.create_role("eventloom_admin")
        db.execute("""
            SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a'),
                   eventloom.create_tenant('b');
            CREATE TABLE orders (id int PRIMARY KEY, n int);
            GRANT ALL ON orders TO PUBLIC; GRANT CREATE ON SCHEMA public TO PUBLIC""")

    def connect(self):
        return self.db.connect(self.role, options="-c eventloom.tenant=a")

    def as_owner(self, statements):
        return self.db.execute(statements, user=self.owner)

    def log(self, tenant="a", column="stream"):
        return [value for (value,) in self.db.execute(
            f"SELECT {column} FROM eventloom.events WHERE tenant = %s ORDER BY tenant_offset",
            [tenant])]

    def orders(self):
        return self.db.value("SELECT count(*) FROM orders")


def arguments(stream, expected, append_id, events, tenant):
    return [stream, str(expected), append_id, Jsonb(events or {"type": "T"}), tenant]


def queue(conn, stream="s", expected="any", append_id=None, events=None, tenant="a"):
    conn.execute(
        "SELECT eventloom.append_on_commit(%s, %s::text, %s::text, %s, eventloom.set_tenant(%s))",
        arguments(stream, expected, append_id, events, tenant))


def append(conn, stream="s", expected="any", append_id=None, events=None, tenant="a"):
    """Returns the first offset."""
    return conn.execute(
        """SELECT tenant_offset FROM eventloom.append(stream => %s, expected => %s::text,
               append_id => %s::text, events => %s, tenant => eventloom.set_tenant(%s))""",
        arguments(stream, expected, append_id, events, tenant)).fetchone()[0]
