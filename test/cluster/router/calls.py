"""Shorthands for the router's tests."""

from psycopg.types.json import Jsonb


def append(conn, stream="s", expected="any", append_id=None, data=None):
    """Append one event through the router; returns its offset."""
    return conn.execute(
        "SELECT tenant_offset FROM eventloom_router.append(%s, %s::text, %s::text, %s)",
        [stream, str(expected), append_id, Jsonb({"type": "T", "data": data or {}})]).fetchone()[0]


def head(conn):
    return conn.execute("SELECT eventloom_router.head_offset()").fetchone()[0]


def fill(db, tenant, events, padding=10):
    """Append directly, in the tenant's database."""
    db.execute("""
        SELECT count(*) FROM generate_series(1, %(events)s / 100) s,
        eventloom.append(eventloom.set_tenant(%(tenant)s), 'filled-' || s, 'any', 'fill-' || s,
            (SELECT jsonb_agg(jsonb_build_object('type', 'F', 'tags', jsonb_build_array('t' || n),
                                                 'data', repeat('x', %(padding)s)))
             FROM generate_series(1, 100) n))""",
               {"tenant": tenant, "events": events, "padding": padding})


def state(db, tenant):
    return db.value("SELECT (SELECT state FROM eventloom.tenants WHERE tenant = %s)", [tenant])


def exported(db, tenant):
    """The tenant's records, without the header and trailer, which tell the time."""
    return db.execute("""SELECT r::text FROM eventloom.export_tenant(%s) r
                         WHERE r ->> 'kind' NOT IN ('header', 'trailer') ORDER BY 1""", [tenant])


def exists(db):
    return bool(db.server.postgres.execute("SELECT 1 FROM pg_database WHERE datname = %s",
                                           [db.name]))


def notices(conn):
    """A list that collects the connection's notices from now on."""
    messages = []
    conn.add_notice_handler(lambda notice: messages.append(notice.message_primary))
    return messages
