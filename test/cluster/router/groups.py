"""Shorthands for the group "mail" and for timers, through the router or in a given schema."""

from collections import namedtuple

Claimed = namedtuple("Claimed", "tenant stream offset attempts token")


def register(fleet, options="mode => 'group'", name="mail"):
    fleet.router.execute("SELECT eventloom_router.migrate(%s, %s)",
                         [name, f"SELECT eventloom.create_projection('{name}', 1, {options})"])


def worker(fleet, *tenants):
    """A reader that is granted these tenants; or else one that may use all."""
    role = fleet.router.create_role("eventloom_reader", *([] if tenants else ["eventloom_service"]))
    for tenant in tenants:
        fleet.admin.execute("SELECT eventloom.grant_tenant(%s, %s)", [tenant, role])
    return fleet.router.connect(role)


def claim(conn, count=100, wait="0", name="mail", schema="eventloom_router"):
    return [Claimed(*row) for row in conn.execute(
        f"""SELECT tenant, stream, tenant_offset, attempts, token
            FROM {schema}.claim_events(%s, 1, %s, '1 h', %s)""", [name, count, wait])]


def ack(conn, event, offsets=None, name="mail", schema="eventloom_router"):
    """Acknowledges the claim that the event is in."""
    return conn.execute(f"SELECT {schema}.ack_events(%s, 1, %s, %s, eventloom.set_tenant(%s))",
                        [name, event.token, offsets, event.tenant]).fetchone()[0]


def nack(conn, event, retry_after="0", schema="eventloom_router"):
    conn.execute(
        f"SELECT {schema}.nack_event('mail', 1, %s, %s, 'bounced', %s, eventloom.set_tenant(%s))",
        [event.token, event.offset, retry_after, event.tenant])


def drain(conn, name="mail", schema="eventloom_router"):
    """Claims and acknowledges until nothing is left. Returns each event's tenant and offset."""
    done = []
    while events := claim(conn, name=name, schema=schema):
        assert ack(conn, events[0], name=name, schema=schema) == len(events)
        done += [(event.tenant, event.offset) for event in events]
    return sorted(done)


def park(conn, schema="eventloom_router"):
    """Fails the oldest event at each of its five attempts, and returns it."""
    for attempt in range(1, 6):
        [event] = claim(conn, 1, "30 s", schema=schema)
        assert event.attempts == attempt
        nack(conn, event, schema=schema)
        assert ack(conn, event, schema=schema) == 0
    return event


def schedule(conn, key, after="0", expected="any"):
    """A timer for the stream that is named as its key."""
    conn.execute("""SELECT eventloom_router.schedule_append(%(key)s, now() + %(after)s::interval,
                        %(key)s, %(expected)s::text, '{"type": "Due"}')""",
                 {"key": key, "after": after, "expected": expected})


def fired(db):
    return db.execute("""SELECT tenant, stream FROM eventloom.events WHERE type = 'Due'
                         ORDER BY 1, 2""")
