"""wait_for_events and wait_for_projection, on a server that preloads nothing."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import Database, raises_sqlstate, wait_until_blocked
from read_model import RUN, install, put, running

# Both wait for offset 1 of tenant a.
EVENTS = "SELECT eventloom.wait_for_events(0, %s, eventloom.set_tenant('a'))"
PROJECTION = "SELECT eventloom.wait_for_projection('totals', 1, 1, %s, eventloom.set_tenant('a'))"
LONGEST = ["5 min"]

# Then only a wake-up can end a wait in time.
NO_RECHECK = "-c eventloom.wait_recheck_interval=1h -c statement_timeout=60s"

both = pytest.mark.parametrize("query", [EVENTS, PROJECTION], ids=["events", "projection"])


def asleep(conn):
    wait_until_blocked(conn, "Extension")


@pytest.fixture
def waiter(db):
    install(db)
    return db.connect(db.create_role("eventloom_reader", "eventloom_service"), options=NO_RECHECK)


def test_only_a_commit_in_the_tenant_ends_the_wait(db, waiter):
    writer = db.connect()
    with running(waiter, EVENTS, LONGEST) as wait:
        asleep(waiter)
        put(db, "b", 5)
        with writer.transaction(force_rollback=True):
            put(writer, "a", 7)
        with writer.transaction():
            put(writer, "a", 2)
            asleep(waiter)
            assert not wait.done()
        assert wait.result(60).fetchone() == (2,)


def test_a_prepared_commit_ends_the_wait(db, waiter):
    writer = db.connect()
    waiter.execute("SET eventloom.wait_recheck_interval = 50")
    writer.execute("BEGIN")
    put(writer, "a")
    writer.execute("PREPARE TRANSACTION 'awaited'")
    with running(waiter, EVENTS, LONGEST) as wait:
        asleep(waiter)
        writer.execute("COMMIT PREPARED 'awaited'")
        assert wait.result(60).fetchone() == (1,)


@pytest.mark.parametrize("fails", [False, True])
def test_a_batch_or_a_pause_ends_the_wait_for_a_projection(db, waiter, fails):
    db.execute("INSERT INTO faults VALUES ('f')")
    put(db, "a", 1, '{"fault": "f"}' if fails else "{}")
    with running(waiter, PROJECTION, LONGEST) as wait:
        asleep(waiter)
        db.psql(f"SET eventloom.projection_attempts = 1; {RUN}")
        assert wait.result(60).fetchone() == (not fails,)


@both
def test_the_timeout_is_kept_and_bounded(waiter, query):
    with waiter.transaction():
        assert waiter.execute(query, ["300 ms"]).fetchone() == (0,)
        assert waiter.execute("SELECT clock_timestamp() - now() >= '300 ms'").fetchone() == (True,)
    with raises_sqlstate("54000"):
        waiter.execute(query, ["5 min 1 s"])


@both
def test_a_wait_can_be_cancelled_and_terminated(db, waiter, query):
    with running(waiter, query, LONGEST) as wait, raises_sqlstate("57014"):
        asleep(waiter)
        waiter.cancel()
        wait.result(60)
    with running(waiter, query, LONGEST) as wait, pytest.raises(psycopg.OperationalError):
        asleep(waiter)
        db.execute("SELECT pg_terminate_backend(%s)", [waiter.info.backend_pid])
        wait.result(60)
    put(db, "a")
    db.execute(RUN)
    assert db.value(query, LONGEST) == 1


@both
@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_a_fixed_snapshot_is_refused(waiter, query, level):
    waiter.execute(f"SET default_transaction_isolation = '{level}'")
    with raises_sqlstate("25000", "isolation level"):
        waiter.execute(query, LONGEST)


def test_a_wait_ends_when_its_tenant_is_deleted(db, waiter):
    waiter.execute("SET eventloom.wait_recheck_interval = 50")
    with running(waiter, EVENTS, LONGEST) as wait, raises_sqlstate("LM005"):
        asleep(waiter)
        db.psql("""SELECT eventloom.suspend_tenant('a'),
                          eventloom.decide_retention('a', 'delete', 'left');
                   CALL eventloom.delete_tenant('a')""")
        wait.result(60)


@pytest.mark.slow
@both
def test_waiting_on_a_standby(make_server, query):
    primary = make_server()
    db = primary.create_database()
    install(db)
    standby = primary.standby()
    waiter = Database(standby, db.name).connect()
    with running(waiter, query, LONGEST) as wait:
        asleep(waiter)
        put(db, "a")
        db.execute(RUN)
        assert wait.result(60).fetchone() == (1,)
    with raises_sqlstate("25006"):
        waiter.execute(RUN)


def test_no_wake_up_is_lost(db, soak):
    tenants, rounds = "abcd", 5000 if soak else 200
    install(db, tenants)
    wait = "SELECT eventloom.wait_for_events(%s, '5 min', eventloom.set_tenant(%s))"

    def play(tenant, first):
        """Two players take turns, so that each commit races with the other's falling asleep."""
        with db.connect(options=NO_RECHECK) as conn:
            for head in range(first, 2 * rounds, 2):
                if head > 0:
                    assert conn.execute(wait, [head - 1, tenant]).fetchone() == (head,)
                put(conn, tenant)

    def follow(tenant):
        with db.connect(options=NO_RECHECK) as conn:
            head = 0
            while head < 2 * rounds:
                [(head,)] = conn.execute(wait, [head, tenant])

    with ThreadPoolExecutor(3 * len(tenants)) as pool:
        for task in [*(pool.submit(play, tenant, first) for tenant in tenants for first in (0, 1)),
                     *(pool.submit(follow, tenant) for tenant in tenants)]:
            task.result()
