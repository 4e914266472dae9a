"""A store with a small read model, for the tests of projections, workers and consumers."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from harness import wait_until

RUN = "CALL eventloom.run_projections()"

# An event's data steers the handler: it waits at a "gate", and fails while its "fault" is listed.
# The sum depends on the order of the events, and on each being handled once.
SCHEMA = """
    CREATE TABLE totals (tenant text PRIMARY KEY, events bigint, weighted numeric, role text);
    CREATE TABLE faults (fault text);
    CREATE FUNCTION total(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO totals AS t
        VALUES (eventloom.current_tenant(), 1, e.tenant_offset, current_user)
        ON CONFLICT (tenant) DO UPDATE
        SET events = t.events + 1, weighted = t.weighted + (t.events + 1) * e.tenant_offset;
        IF e.data <> '{}' THEN
            WHILE NOT pg_try_advisory_xact_lock_shared((e.data ->> 'gate')::int) LOOP
                PERFORM pg_advisory_xact_lock_shared(0, (e.data ->> 'gate')::int), pg_sleep(0.01);
            END LOOP;
            PERFORM pg_sleep((e.data ->> 'sleep')::float);
            IF e.data ->> 'fault' IN (TABLE faults) THEN
                RAISE division_by_zero USING MESSAGE = 'cannot handle ' || e.data::text;
            END IF;
        END IF;
    END $$;
    SELECT eventloom.create_projection('totals', 1, 'total');
"""

FROM_THE_LOG = """
    SELECT tenant, count(*), sum(tenant_offset::numeric * tenant_offset) FROM eventloom.events
    GROUP BY 1 ORDER BY 1"""
FROM_THE_MODEL = 'SELECT tenant, events, weighted FROM totals ORDER BY tenant COLLATE "C"'


def add_tenants(db, tenants):
    db.execute("SELECT eventloom.enable_multi_tenancy()")
    db.execute("SELECT eventloom.create_tenant(t) FROM unnest(%s::text[]) t", [list(tenants)])


def install(db, tenants="ab"):
    """Creates the tenants and the projection, as an administrator whose name it returns."""
    add_tenants(db, tenants)
    owner = db.create_role("eventloom_admin")
    db.execute(f"GRANT CREATE ON SCHEMA public TO {owner}")
    db.execute(SCHEMA, user=owner)
    return owner


def put(client, tenant, count=1, data="{}", type="A"):
    """Appends equal events through a Database or a connection."""
    client.execute(
        """SELECT FROM eventloom.append(eventloom.set_tenant(%s), 's', 'any', NULL,
               (SELECT jsonb_agg(jsonb_build_object('type', %s::text, 'data', %s::jsonb))
                FROM generate_series(1, %s))) LIMIT 1""", [tenant, type, data, count])


def status(db, tenant, columns="checkpoint, state"):
    [row] = db.execute(
        f"SELECT {columns} FROM eventloom.projection_status WHERE tenant = %s AND name = 'totals'",
        [tenant])
    return row


def matches_log(db):
    return db.execute(FROM_THE_MODEL) == db.execute(FROM_THE_LOG)


def wait_for_model(db):
    """Sooner than the launcher's unprompted visits, which would hide a lost wake-up."""
    wait_until(lambda: matches_log(db), "the read model to equal the log", timeout=40)


class Gate:
    """Holds up the handler at events with this gate's `data`, until opened.

    The handler polls, as a batch gives way to a wait for a lock. It shows itself by a second lock.
    """

    def __init__(self, db, number=1):
        self.data = f'{{"gate": {number}}}'
        self._number = number
        self._holder = db.connect()
        self._holder.execute("SELECT pg_advisory_lock(%s)", [number])

    def waiting(self):
        """The process ids of the runners that are held up."""
        return [pid for pid, in self._holder.execute(
            """SELECT pid FROM pg_locks
               WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (0, %s, 2)
               AND database = (SELECT oid FROM pg_database WHERE datname = current_database())""",
            [self._number])]

    def wait_for_runner(self):
        [pid] = wait_until(self.waiting, "a runner to reach the gate")
        return pid

    def open(self):
        self._holder.close()


@contextlib.contextmanager
def running(conn, query=RUN, arguments=None):
    """Runs a statement in a thread and yields its future. Cancels it if it outlasts the block."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(conn.execute, query, arguments)
        try:
            yield future
        finally:
            wait_until(lambda: future.done() or conn.cancel(), "the statement to end")
