"""Inline projections among other transactions: snapshots, rebuilds, locks and long histories."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until, wait_until_blocked
from read_model import RUN, Gate, add_tenants, install, matches_log, put, running, status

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


REBUILD = """BEGIN; SET LOCAL eventloom.tenant = a;
             SELECT eventloom.lock_projection('a', 'totals', 1);
             DELETE FROM totals WHERE tenant = 'a';
             SELECT eventloom.replay_projection('a', 'totals', 1);
             COMMIT"""
BUILD = "CALL eventloom.create_inline_projection('totals', 1, 'total')"


def without_projection(db):
    owner = install(db)
    db.execute("SELECT eventloom.drop_projection('totals', 1)")
    return owner


@contextlib.contextmanager
def appending(db, tenants):
    """Appends from a thread for each tenant named, from before the block until after it."""
    done = threading.Event()

    def write(tenant):
        with db.connect() as conn:
            while not done.is_set():
                put(conn, tenant)
            put(conn, tenant)

    with ThreadPoolExecutor(len(tenants)) as pool:
        writers = [pool.submit(write, tenant) for tenant in tenants]
        try:
            wait_until(lambda: db.value("SELECT count(*) FROM eventloom.events") > 20)
            yield
        finally:
            done.set()
        for writer in writers:
            writer.result()


@pytest.mark.parametrize("mode", ["async", "inline"])
def test_nothing_is_handled_between_the_steps_of_a_rebuild(db, mode):
    owner = without_projection(db)
    db.execute("SELECT eventloom.create_projection('totals', 1, 'total', %s)", [mode], owner)
    admin, writer = db.connect(owner), db.connect()
    start, scope, lock, clear, replay, commit = REBUILD.split(";")
    admin.execute(";".join([start, scope, lock, clear]))
    put(db, "b")
    with running(writer, "SELECT eventloom.append(eventloom.set_tenant('a'), 's', 'any', NULL, %s)",
                 ['{"type": "A"}']) as appended:
        if mode == "inline":
            wait_until_blocked(writer)
        else:
            appended.result(60)
        with running(db.connect()) as run:
            wait_until(lambda: status(db, "b") == (1, "current"))
            assert db.execute("SELECT tenant FROM totals") == [("b",)]
            admin.execute(f"{replay}; {commit}")
            appended.result(60), run.result(60)
    db.execute(RUN)
    assert matches_log(db)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["async", "inline"])
def test_rebuilds_among_appends(db, mode):
    owner = without_projection(db)
    db.execute("SELECT eventloom.create_projection('totals', 1, 'total', %s)", [mode], owner)
    admin, runner = db.connect(owner), db.connect()
    with appending(db, "aab"):
        for _ in range(5):
            with running(runner) as run:
                admin.execute(REBUILD)
                run.result(60)
    db.execute(RUN)
    assert matches_log(db)


def test_two_creations_and_an_erasure_take_their_locks_in_one_order(db):
    owner = without_projection(db)
    put(db, "a")
    first, second, third = (db.connect(owner) for _ in range(3))
    create = "SELECT eventloom.create_projection('totals', %s, 'total', 'inline', '{$erased}')"
    first.execute("BEGIN; SELECT eventloom.erase_stream('a', 's', 'asked to')")
    with running(second, create, [1]) as one, running(third, create, [2]) as two:
        wait_until_blocked(second), wait_until_blocked(third)
        first.execute("COMMIT")
        one.result(60), two.result(60)
    assert db.execute("SELECT tenant, events FROM totals") == [("a", 2)]


def test_a_build_in_batches_among_appends(db):
    owner = without_projection(db)
    with appending(db, "aab"):
        db.execute(BUILD, user=owner)
    assert matches_log(db) and db.execute("SELECT DISTINCT role FROM totals") == [(owner,)]
    assert db.execute("TABLE eventloom.checkpoints") == []

    db.execute(BUILD, user=owner)
    db.execute("SELECT eventloom.create_projection('totals', 1, 'total', 'inline')", user=owner)
    assert matches_log(db)


def test_a_build_in_batches_stops_no_append_and_can_be_resumed(db):
    owner = without_projection(db)
    db.execute("INSERT INTO faults VALUES ('f'); SELECT eventloom.create_tenant('c')")
    gate = Gate(db)
    put(db, "a", 1, gate.data)
    put(db, "a", 1, '{"fault": "f"}')
    conn = db.connect(owner, options="-c eventloom.projection_attempts=1")
    with running(conn, BUILD) as build, raises_sqlstate("LM009", "paused"):
        gate.wait_for_runner()
        put(db, "a"), put(db, "b")
        gate.open()
        build.result(60)
    assert status(db, "a", "mode, checkpoint, state") == ("async", 1, "paused")

    db.execute("DELETE FROM faults; SELECT eventloom.resume_projection('a', 'totals', 1)")
    conn.execute(BUILD)
    put(db, "c")
    assert status(db, "a", "mode") == ("inline",) and matches_log(db)


@pytest.mark.slow
def test_a_build_in_batches_grows_with_the_history(db):
    """Every event of a tenant updates one row."""
    owner = without_projection(db)
    conn = db.connect(owner)

    def buffers_per_event(events, statement):
        def fetched():
            conn.execute("SELECT pg_stat_force_next_flush()")
            return conn.execute("""SELECT pg_stat_get_blocks_fetched('totals'::regclass)
                + pg_stat_get_blocks_fetched('totals_pkey'::regclass)""").fetchone()[0]

        put(db, "a", events - db.value("SELECT count(*) FROM eventloom.events"))
        before = fetched()
        conn.execute(statement)
        used = fetched() - before
        assert matches_log(db)
        conn.execute("SELECT eventloom.drop_projection('totals', 1); TRUNCATE totals")
        return used / events

    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_hint))
    at_once = "SELECT eventloom.create_projection('totals', 1, 'total', 'inline')"
    short = buffers_per_event(4000, at_once)
    assert notices == []
    long = buffers_per_event(40_000, BUILD)
    assert long < 2 * short

    conn.execute("SELECT eventloom.create_projection('totals', 1, 'total', 'inline', '{Other}')")
    assert "create_inline_projection" in notices[0]
