"""Failures that pass, and handlers that end their process."""

import psycopg
import pytest

from harness import wait_until
from read_model import RUN, Gate, install, matches_log, put, running, status, wait_for_model

from .serving import notices_of, pass_through, use_arrays, use_handler, wait_for_state

FAILURE = "SELECT state, failed_sqlstate, tenant_offset FROM eventloom.projection_failures"


def test_a_missing_table_pauses_nobody_and_heals(served):
    owner = install(served)
    served.execute("ALTER TABLE totals RENAME TO away", user=owner)
    for tenant in "ab":
        put(served, tenant, 2)
    wait_until(lambda: min(status(served, tenant, "attempts") for tenant in "ab") > (3,))
    assert served.execute("SELECT state, error FROM eventloom.projection_failures", user=owner) == [
        ("retrying", 'relation "totals" does not exist')] * 2
    served.execute("ALTER TABLE away RENAME TO totals", user=owner)
    wait_for_model(served)
    assert served.execute(FAILURE, user=owner) == []


@pytest.mark.parametrize("sqlstate", ["40001", "40P01", "55P03", "53100", "42P01"])
def test_a_call_returns_from_a_failure_that_should_pass_and_does_not(db, sqlstate):
    owner = install(db)
    use_handler(db, owner, f"""PERFORM total(e);
        IF e.type = 'Bad' THEN RAISE SQLSTATE '{sqlstate}'; END IF""")
    put(db, "a")
    put(db, "a", type="Bad")
    put(db, "b", 3)
    runner = db.connect(owner, options="-c eventloom.projection_retry_delay=5")
    notices = notices_of(runner)
    runner.execute(RUN)
    assert notices == ["1 projection is still retrying in a tenant"]
    assert db.execute(FAILURE, user=owner) == [("retrying", sqlstate, 2)]
    assert status(db, "b") == (3, "current")


def install_fatal(db, arrays):
    """The handler ends its process at an event of the type Fatal."""
    owner = install(db)
    db.execute(f"""
        CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
            PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60) FROM eventloom.events e
            WHERE (e.tenant, e.tenant_offset, e.type) = (NEW.tenant, NEW.events, 'Fatal');
            RETURN NEW;
        END $$;
        CREATE TRIGGER die BEFORE UPDATE ON totals FOR EACH ROW EXECUTE FUNCTION die();
        GRANT eventloom_reader TO {owner}""")
    if arrays:
        use_arrays(db, owner)
    with db.connect() as conn, conn.transaction():
        put(conn, "a", 5)
        put(conn, "a", type="Fatal")
        put(conn, "a", 5)
        put(conn, "b", 3)
    return owner


@pytest.mark.slow
@pytest.mark.parametrize("arrays", [False, True])
def test_a_handler_that_ends_its_worker_is_paused(served, arrays):
    owner = install_fatal(served, arrays)
    wait_for_state(served, "a", 5, "paused")
    assert served.execute(FAILURE, user=owner) == [("paused", "57P01", 6)]
    assert status(served, "a", "attempts") == (2,)
    pass_through(served, "b")

    served.execute("DROP TRIGGER die ON totals")
    served.execute("SELECT eventloom.resume_projection('a', 'totals', 1)", user=owner)
    wait_for_model(served)


@pytest.mark.parametrize("arrays", [False, True])
def test_a_handler_that_ends_the_calling_session_is_paused(db, arrays):
    owner = install_fatal(db, arrays)
    for _ in range(2 + arrays):
        runner = db.connect(owner, options="-c eventloom.projection_attempts=2")
        pid = runner.info.backend_pid
        with pytest.raises(psycopg.OperationalError, match="administrator"):
            runner.execute(RUN)
        wait_until(lambda: (pid,) not in db.execute("SELECT pid FROM pg_stat_activity"))
    db.connect(owner, options="-c eventloom.projection_attempts=2").execute(RUN)
    assert db.execute(FAILURE, user=owner) == [("paused", "57P01", 6)]
    assert status(db, "b") == (3, "current")

    db.execute("DROP TRIGGER die ON totals; SELECT eventloom.resume_projection('a', 'totals', 1)")
    db.execute(RUN, user=owner)
    assert matches_log(db)


def test_a_runner_that_is_terminated_in_a_batch_does_not_crash(make_server):
    """A short deadlock_timeout has it look for lock waits every millisecond, also as it exits."""
    db = make_server(deadlock_timeout=100).create_database()
    owner = install(db)
    gate = Gate(db)
    put(db, "a", 1, gate.data)
    for _ in range(4):
        runner = db.connect(owner, options="-c eventloom.projection_retry_delay=1")
        with running(runner) as run, pytest.raises(psycopg.OperationalError, match="administrator"):
            assert db.value("SELECT pg_terminate_backend(%s, 60000)", [gate.wait_for_runner()])
            run.result(60)
    gate.open()
    db.connect(owner, options="-c eventloom.projection_retry_delay=1").execute(RUN)
    assert matches_log(db)


def test_the_statistics_count_a_handlers_calls(db):
    install(db)
    put(db, "a", 3)
    with db.connect(options="-c track_functions=pl") as runner:
        runner.execute(RUN)
    wait_until(lambda: db.value("SELECT pg_stat_get_function_calls('total'::regproc)") == 3)
