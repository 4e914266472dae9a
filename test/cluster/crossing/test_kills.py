"""Background workers and consumers are ended at random, while the application goes on."""

import collections
import contextlib
import os
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import wait_until

from .invariants import Invariants
from .sessions import Session, call, literal
from .store import SERVER_SETTINGS, STREAMS, create_store

pytestmark = pytest.mark.slow

TENANTS = ("a", "b", "c")

# A handler that was ended has used an attempt, and must not run out of them.
SETTINGS = {**SERVER_SETTINGS, "shared_preload_libraries": "eventloom", "deadlock_timeout": "50ms",
            "eventloom.workers_per_database": 2, "eventloom.projection_attempts": 100,
            "eventloom.projection_retry_delay": "1ms"}
EXCUSED = {"only_poison_stops_a_model"}

RECENT = """
    CREATE FUNCTION recent_1(e eventloom.envelope) RETURNS void
        LANGUAGE sql AS 'SELECT recent(e, 1)';
    SELECT eventloom.create_projection('recent', 1, 'recent_1', start => 'now')"""

KILL = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
          WHERE datname = current_database() AND {} ORDER BY state = 'idle', random() LIMIT 1"""
VICTIMS = {"worker": "backend_type = 'eventloom worker'", "courier": "usename = 'analyst'"}

UNFINISHED = """
    SELECT name || ' in ' || tenant FROM eventloom.projection_status
    WHERE mode <> 'external' AND (state <> 'current' OR in_flight > 0)
    UNION ALL SELECT 'timer ' || key FROM eventloom.timers"""

UNDELIVERED = """SELECT tenant, tenant_offset FROM eventloom.all_events
                 EXCEPT SELECT tenant, unnest(offsets) FROM deliveries"""


def write(conn, draw, name):
    """Each writer has its own keys. Wondered makes an async handler append."""
    stream, key = draw.choice(STREAMS), f"{name}-{draw.randrange(8)}"
    events = [{"type": draw.choice(["Placed", "Paid", "Paid", "Wondered"]), "data": {"amount": 1}}
              for _ in range(draw.randint(1, 3))]
    append = call("append", stream, "any", None, events)
    alarm = (f"set_alarm('{key}', '{uuid.uuid4()}', clock_timestamp() + '{draw.randrange(300)} ms',"
             f" '{stream}', {literal(draw.choice([None, None, 0]))})")
    work = draw.choice([append, append, alarm, alarm, f"cancel_alarm('{key}')"])
    conn.execute(f"SELECT {call('set_tenant', draw.choice(TENANTS))}; SELECT {work}")


def carry(conn, draw, name):
    """A claim, and then each outcome in a transaction of its own."""
    with conn.transaction():
        [token] = conn.execute("SELECT pick_up(%s, '500 ms', 100)",
                               [draw.choice([2, 20, 50])]).fetchone()
        if token is None:
            return
        [tenant] = conn.execute("SELECT eventloom.current_tenant()").fetchone()
    troubles = [f"hand_over({token}, 1)", f"give_back({token}, {draw.randrange(50)}, '1 ms')",
                f"give_back({token}, {draw.randrange(50)}, NULL)"]
    for work in [*draw.sample(troubles, draw.choice([0, 0, 0, 1, 2])), f"hand_over({token}, 0)"]:
        conn.execute(f"SELECT {call('set_tenant', tenant)}; SELECT {work}")


def steer(conn, draw, name):
    tenant = draw.choice(TENANTS)
    place = (tenant, draw.choice(["bulk", "courier"]), 1)
    handler = draw.choice(["bulk", "bulk_singly"])
    conn.execute(draw.choice([
        f"SELECT {call('pause_projection', *place)}",
        *[f"SELECT {call('resume_projection', *place)}"] * 3,
        *[f"SELECT {call('retry_parked', tenant, 'courier', 1)}"] * 3,
        f"SELECT {call('alter_projection', 'bulk', 1, handler)}",
        f"CALL {call('rebuild_projection', 'bulk', 1, tenant)}"]))


def archive(conn, draw, name):
    tenant = draw.choice(TENANTS)
    [head] = conn.execute("SELECT eventloom.head_offset(eventloom.set_tenant(%s))",
                          [tenant]).fetchone()
    procedure = draw.choice(["archive_log", "archive_log", "unarchive_log"])
    conn.execute(f"CALL {call(procedure, tenant, max(head - draw.randrange(20), 0))}")


class Crowd:
    def __init__(self, db, seed):
        self.db, self.seed = db, seed
        self.done = collections.Counter()
        self.calm, self.over = threading.Event(), threading.Event()

    def repeat(self, act, name, role, until, pace):
        """Only couriers are ended, and connect again. Any transaction may lose a deadlock."""
        draw = random.Random(f"{self.seed} {name}")
        while not until.is_set():
            with contextlib.suppress(*[psycopg.OperationalError] * (act is carry)), \
                    self.db.connect(role) as conn:
                while not until.wait(pace * draw.random()):
                    with contextlib.suppress(psycopg.errors.DeadlockDetected):
                        act(conn, draw, name)
                        self.done[act.__name__] += 1

    def kill(self, conn, draw, name):
        victim = draw.choice(list(VICTIMS))
        self.done[victim] += conn.execute(KILL.format(VICTIMS[victim])).rowcount


def test_nothing_is_lost_or_repeated(make_server, soak, report):
    db = create_store(make_server(**SETTINGS))
    for tenant in TENANTS:
        db.execute(f"""SELECT {call('create_tenant', tenant)}, {call('set_tenant', tenant)};
                       SELECT {call('append', 's1', 0, None, {'type': 'Paid'})}""", user="shop")
    db.execute(RECENT, user="shop")
    inspector = Session(db, "inspector", "postgres")
    inspector.run("SET lock_timeout = 0")
    invariants, crowd = Invariants(inspector), Crowd(db, os.environ.get("SEED", "1"))
    wanted = collections.Counter({name: count * (15 if soak else 1) for name, count in {
        "worker": 10, "courier": 10, "write": 400, "archive": 10}.items()})

    def check(excused=EXCUSED):
        for thread in threads:
            if thread.done():
                thread.result()
        assert [str(broken) for tenant in TENANTS for broken in invariants.check(tenant, "active")
                if broken.invariant not in excused] == []

    def has_had_enough():
        check()
        return crowd.done >= wanted

    def has_finished():
        check()
        for tenant in TENANTS:
            for name in ("bulk", "courier"):
                with contextlib.suppress(psycopg.errors.DeadlockDetected):
                    db.execute(f"SELECT {call('resume_projection', tenant, name, 1)}, "
                               f"{call('retry_parked', tenant, name, 1)}", user="keeper")
        return not inspector.run(UNFINISHED)

    with ThreadPoolExecutor(9) as pool:
        troublemakers = [pool.submit(crowd.repeat, act, name, role, crowd.calm, pace)
                         for act, name, role, pace in (
                             (write, "first", "api", 0.05), (write, "second", "api", 0.05),
                             (archive, "archiving", "shop", 0.3),
                             (steer, "steering", "shop", 0.3),
                             (crowd.kill, "kill", "postgres", 0.3))]
        threads = troublemakers + [
            pool.submit(crowd.repeat, carry, f"courier {n}", "analyst", crowd.over, 0.04)
            for n in range(3)]
        try:
            wait_until(has_had_enough, "the writes and the kills", timeout=900 if soak else 90)
            crowd.calm.set()
            for thread in troublemakers:
                thread.result()
            wait_until(has_finished, "all work to be done", timeout=90)
        finally:
            crowd.calm.set()
            crowd.over.set()

    check(excused=())
    assert inspector.run(UNDELIVERED) == []
    [(fired, lapsed)] = db.execute("""
        SELECT count(e), count(*) FILTER (WHERE e IS NULL AND a.fate IS NULL) FROM alarms a
        LEFT JOIN eventloom.all_events e ON (e.tenant, e.event_id) = (a.tenant, a.id)""")
    assert fired and lapsed
    report(f"{dict(crowd.done)}; {fired} timers fired and {lapsed} lapsed")
