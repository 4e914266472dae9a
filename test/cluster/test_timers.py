"""Timers with background workers, crashes and dumps."""

import pytest

from harness import wait_until
from read_model import add_tenants, put

SCHEDULE = """SELECT eventloom.schedule_append(%s, clock_timestamp() + %s::interval, %s, 'any',
                  jsonb_build_object('type', 'Due', 'data', clock_timestamp() + %s::interval),
                  eventloom.set_tenant(%s))"""


def schedule(client, tenant, key, delay="0 s"):
    client.execute(SCHEDULE, [key, delay, key, delay, tenant])


def schedule_while_suspended(db, tenant, *keys):
    """They are due, and cannot fire yet."""
    with db.connect() as conn, conn.transaction():
        for key in keys:
            schedule(conn, tenant, key)
        conn.execute("SELECT eventloom.suspend_tenant(%s)", [tenant])


def fired(db):
    return db.execute("""SELECT tenant, stream FROM eventloom.events WHERE type = 'Due'
                         ORDER BY tenant, tenant_offset""")


def wait_for(db, events):
    """Sooner than the launcher's unprompted visits, which would hide a lost wake-up."""
    wait_until(lambda: fired(db) == events, f"{events} to be the fired timers", timeout=40)


@pytest.fixture
def store(make_server):
    db = make_server(shared_preload_libraries="eventloom").create_database()
    add_tenants(db, "ab")
    return db


def test_a_worker_fires_them_in_time_and_passes_a_locked_tenant(store):
    role = store.create_role("eventloom_writer", "eventloom_service")
    holder, conn = store.connect(role), store.connect(role)
    with holder.transaction():
        put(holder, "a")
        schedule(conn, "a", "blocked")
        schedule(conn, "b", "never", "1 h")
        schedule(conn, "b", "soon", "300 ms")
        wait_for(store, [("b", "soon")])
    wait_for(store, [("a", "blocked"), ("b", "soon")])
    assert store.value("""SELECT min(recorded_at - (data #>> '{}')::timestamptz) > '-1 ms'
                          FROM eventloom.events WHERE type = 'Due'""")


def test_one_that_is_being_cancelled_waits_for_the_outcome(store):
    schedule_while_suspended(store, "a", "kept", "other")
    holder = store.connect()
    holder.execute("BEGIN; SELECT eventloom.cancel_scheduled('kept', eventloom.set_tenant('a'))")
    store.execute("SELECT eventloom.activate_tenant('a')")
    wait_for(store, [("a", "other")])
    holder.execute("ROLLBACK")
    wait_for(store, [("a", "other"), ("a", "kept")])


@pytest.mark.slow
def test_each_fires_once_through_crashes(store):
    store.execute("""
        SELECT eventloom.schedule_append('k' || n, now() + n * interval '1 ms', 'k' || n, 'any',
                                         '{"type": "Due"}', eventloom.set_tenant(t))
        FROM generate_series(1, 3000) n, unnest('{a, b}'::text[]) t""")
    for _ in range(3):
        before = len(fired(store))
        wait_until(lambda: len(fired(store)) > before or before == 6000, "more timers to fire")
        store.server.kill()
        store.server.start()
    wait_for(store, [(tenant, f"k{n}") for tenant in "ab" for n in range(1, 3001)])


@pytest.mark.slow
def test_a_restored_dump_fires_none_until_it_is_used(store):
    schedule_while_suspended(store, "b", "k")
    dump = store.server.run("pg_dump", store.name).stdout
    copy = store.server.create_database(extension=False)
    copy.psql(dump.replace("\tsuspended", "\tactive"))
    assert copy.value("SELECT eventloom._needs_worker(false)") is False

    put(copy, "a")
    wait_for(copy, [("b", "k")])
    assert fired(store) == []
