"""Inline projections among other transactions: snapshots, rebuilds, locks and long histories."""

import pytest

from harness import raises_sqlstate
from read_model import add_tenants, put

# The update finds nothing, and raises nothing, if its snapshot hides the insert.
ORDERS = """
    CREATE TABLE orders (tenant text PRIMARY KEY, state text);
    SELECT eventloom.protect_table('orders');
    CREATE FUNCTION track(e eventloom.envelope) RETURNS void LANGUAGE sql AS $$
        INSERT INTO orders SELECT e.tenant, 'placed' WHERE e.type = 'Placed';
        UPDATE orders SET state = 'paid' WHERE e.type = 'Paid'
    $$;
    CREATE TABLE old_events AS
    SELECT 1::bigint AS position, 'old' AS stream, 'Paid' AS type, '{}'::jsonb AS data"""
CREATE = "SELECT eventloom.create_projection('orders', 1, 'track', 'inline')"
LEVELS = ["REPEATABLE READ", "SERIALIZABLE"]


@pytest.fixture
def owner(db):
    add_tenants(db, "ab")
    role = db.create_role("eventloom_admin", "eventloom_writer", "eventloom_service")
    db.execute(f"GRANT CREATE ON SCHEMA public TO {role}")
    db.execute(ORDERS, user=role)
    return role


def begin(db, user, level):
    conn = db.connect(user)
    conn.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
    return conn


def pay(conn):
    put(conn, "a", type="Paid")


def import_payment(conn):
    conn.execute("SELECT eventloom.import_events(eventloom.set_tenant('a'), 'old_events')")


def require_retry(db, conn, write=pay):
    with raises_sqlstate("40001", "inline"):
        write(conn)
    conn.execute("ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ")
    write(conn)
    conn.execute("COMMIT")
    assert db.execute("TABLE orders") == [("a", "paid")]


@pytest.mark.parametrize("level, write", [*((level, pay) for level in LEVELS),
                                          (LEVELS[0], import_payment)])
def test_a_snapshot_that_misses_an_event(db, owner, level, write):
    db.execute(CREATE, user=owner)
    conn = begin(db, owner, level)
    put(db, "a", type="Placed")
    require_retry(db, conn, write)


def test_a_snapshot_that_misses_the_creation(db, owner):
    put(db, "a", type="Placed")
    conn = db.connect(owner)
    put(conn, "b")
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.execute(CREATE, user=owner)
    require_retry(db, conn)


def test_a_snapshot_that_misses_a_replay(db, owner):
    db.execute(CREATE, user=owner)
    put(db, "a", type="Placed")
    db.execute("DELETE FROM orders")
    conn, other = begin(db, owner, LEVELS[0]), begin(db, owner, LEVELS[0])
    db.execute("SELECT eventloom.replay_projection('a', 'orders', 1)", user=owner)
    put(other, "b")
    require_retry(db, conn)


def test_a_replay_whose_snapshot_misses_an_event(db, owner):
    db.execute(CREATE, user=owner)
    conn = begin(db, owner, LEVELS[0])
    put(db, "a", type="Placed")
    with raises_sqlstate("40001"):
        conn.execute("SELECT eventloom.replay_projection('a', 'orders', 1)")


@pytest.mark.parametrize("level", LEVELS)
def test_what_is_no_conflict(db, owner, level):
    """Events in a store without inline projections, another tenant's, and one's own."""
    conn = begin(db, owner, level)
    put(db, "a")
    put(conn, "a")
    conn.execute("COMMIT")

    db.execute(CREATE, user=owner)
    conn = begin(db, owner, level)
    put(db, "b")
    put(conn, "a", type="Placed")
    conn.execute("SAVEPOINT s")
    pay(conn)
    assert conn.execute("""SELECT count(*) FROM pg_locks WHERE mode = 'SIReadLock'
                           AND relation::regclass::text ~ 'events|tenants'""").fetchone() == (0,)
    conn.execute("COMMIT")
    assert db.execute("TABLE orders") == [("a", "paid")]
