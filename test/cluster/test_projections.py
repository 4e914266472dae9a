"""CALL run_projections(): batches, sharing, failures, and runners that die."""

import contextlib
import datetime
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import Variant, raises_sqlstate, wait_until, wait_until_blocked
from harness.memory import memory_growth
from read_model import RUN, Gate, install, matches_log, put, running, status

# More of these than a batch has time for.
SLOW = '{"sleep": 0.02}'


def test_batches_commit_with_their_checkpoint(db):
    owner = install(db)
    gate = Gate(db)
    put(db, "a", 10, SLOW)
    put(db, "a", 1, gate.data)
    with running(db.connect()) as run:
        gate.wait_for_runner()
        checkpoint, state = status(db, "a")
        assert 7 <= checkpoint <= 10 and state == "behind"
        assert db.execute("SELECT events, role FROM totals") == [(checkpoint, owner)]
        gate.open()
        run.result(60)
    assert status(db, "a") == (11, "current") and matches_log(db)


def test_the_callers_rights_do_not_count(db):
    owner = install(db)
    caller = db.create_role("eventloom_admin")
    put(db, "a")
    db.execute(RUN, user=caller)
    assert db.value("SELECT role FROM totals") == owner

    db.execute(f"REVOKE ALL ON totals FROM {owner}")
    put(db, "a")
    db.psql(f"SET eventloom.projection_attempts = 1; {RUN}")
    assert status(db, "a", "checkpoint, state, failed_sqlstate") == (1, "paused", "42501")
    with raises_sqlstate("42501"):
        db.execute(RUN, user=db.create_role("eventloom_writer", "eventloom_service"))


def test_it_can_be_called_from_a_procedure(db):
    install(db)
    put(db, "a", 5, SLOW)
    db.execute(f"DO $$ BEGIN FOR i IN 1..2 LOOP {RUN}; PERFORM FROM totals; END LOOP; END $$")
    assert matches_log(db)


def test_a_schedulers_background_worker_can_call_it(make_server):
    server = make_server(start=False, shared_preload_libraries="pg_cron",
                         **{"cron.use_background_workers": "on"})
    if not server.installation.has_extension("pg_cron"):
        pytest.skip("not installed: pg_cron")
    server.start()
    db = server.postgres
    db.execute("CREATE EXTENSION eventloom; CREATE EXTENSION pg_cron")
    install(db)
    put(db, "a", 5, SLOW)
    db.execute("SELECT cron.schedule('@reboot', %s)", [RUN])
    server.restart()
    assert wait_until(lambda: db.execute(
        "SELECT status FROM cron.job_run_details WHERE end_time IS NOT NULL")) == [("succeeded",)]
    assert matches_log(db)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_second_runner_passes_what_the_first_holds(db, has_checkpoint):
    others = [f"t{n}" for n in range(10)]
    install(db, ["held", *others])
    if has_checkpoint:
        put(db, "held")
        db.execute(RUN)
    gate = Gate(db)
    put(db, "held", 1, gate.data)
    with running(db.connect()) as first:
        holder = gate.wait_for_runner()
        for tenant in others:
            put(db, tenant, 6, SLOW)
        with running(db.connect()) as second:
            wait_until(lambda: db.value("SELECT count(*) FROM totals WHERE events = 6") == 10,
                       "the other tenants", timeout=20)
            assert gate.waiting() == [holder] and not second.done()
            gate.open()
            first.result(60), second.result(60)
    assert matches_log(db)


def test_runners_and_writers_at_once(db):
    tenants = "abcdef"
    install(db, tenants)

    def write(tenant):
        with db.connect() as conn:
            for _ in range(100):
                put(conn, tenant, 5)

    def run():
        with db.connect() as conn:
            while not all(writer.done() for writer in writers):
                conn.execute(RUN)
            conn.execute(RUN)
            assert matches_log(db)

    with ThreadPoolExecutor(len(tenants) + 3) as pool:
        writers = [pool.submit(write, tenant) for tenant in tenants]
        for future in [*writers, *(pool.submit(run) for _ in range(3))]:
            future.result()
    assert db.value("SELECT sum(events) FROM totals") == 3000


def test_a_busy_tenant_starves_nobody(db):
    install(db, ["busy", "early", "late"])
    put(db, "busy", 50000, SLOW)
    put(db, "early", 3)
    with running(db.connect()):
        wait_until(lambda: status(db, "early") == (3, "current"))
        put(db, "late", 3)
        wait_until(lambda: status(db, "late") == (3, "current"))
        wait_until(lambda: status(db, "busy")[0] > 0)
    assert status(db, "busy")[1] == "behind"


def test_retries_slow_down_and_then_one_tenant_pauses(db):
    install(db)
    db.execute("""
        INSERT INTO faults VALUES ('secret');
        CREATE TABLE tries (attempts int, at timestamptz, retry_at timestamptz);
        CREATE FUNCTION note_try() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.tries VALUES (NEW.attempts, clock_timestamp(), NEW.retry_at);
            RETURN NULL;
        END $$;
        CREATE TRIGGER note AFTER UPDATE ON eventloom.checkpoints
            FOR EACH ROW WHEN (NEW.attempts > 0) EXECUTE FUNCTION note_try()""")
    put(db, "a", 2)
    put(db, "a", 1, '{"fault": "secret"}')
    put(db, "a")
    put(db, "b", 4)
    conn = db.connect()
    notices = []
    conn.add_notice_handler(lambda n: notices.append(f"{n.message_primary} {n.message_detail}"))
    conn.execute("SET eventloom.projection_attempts = 4; SET eventloom.projection_retry_delay = 60")
    conn.execute(RUN)

    tries = db.execute("SELECT * FROM tries ORDER BY at")
    assert [attempts for attempts, _, _ in tries] == [1, 2, 3, 4] and tries[-1][2] is None
    for (attempts, at, retry_at), (_, next_at, _) in zip(tries, tries[1:]):
        delay = datetime.timedelta(milliseconds=60 * 2 ** (attempts - 1))
        assert retry_at - at <= delay and retry_at <= next_at
    for (attempts, _, retry_at), (_, _, previous_retry) in zip(tries[1:-1], tries):
        delay = datetime.timedelta(milliseconds=60 * 2 ** (attempts - 1))
        assert retry_at - previous_retry >= delay

    event_id = db.value("SELECT event_id FROM eventloom.events WHERE data ? 'fault'")
    assert status(db, "a", "checkpoint, lag, state, attempts, failed_offset, failed_event_id,"
                  "failed_sqlstate") == (2, 2, "paused", 4, 3, event_id, "22012")
    assert db.execute("SELECT tenant, events FROM totals ORDER BY 1") == [("a", 2), ("b", 4)]
    assert len(notices) == 1 and "is paused" in notices[0] and "secret" not in notices[0]
    metrics = dict(db.execute("TABLE eventloom.metrics"))
    assert (metrics["checkpoints_paused"], metrics["projection_lag"]) == (1, 2)

    db.execute("DELETE FROM faults; SELECT eventloom.resume_projection('a', 'totals', 1)")
    conn.execute(RUN)
    assert matches_log(db)
    assert db.value("SELECT tenant FROM eventloom.audit WHERE action = 'resume_projection'") == "a"


def test_a_passing_fault_heals_by_itself(db):
    install(db)
    db.execute("INSERT INTO faults VALUES ('f')")
    put(db, "a", 1, '{"fault": "f"}')
    with running(db.connect(options="-c eventloom.projection_attempts=100")) as run:
        wait_until(lambda: status(db, "a") == (0, "retrying"))
        db.execute("DELETE FROM faults")
        run.result(60)
    assert status(db, "a", "state, attempts, failed_offset") == ("current", 0, None)
    assert matches_log(db)


def test_a_cancel_is_not_the_handlers_failure(db):
    install(db)
    gate = Gate(db)
    put(db, "a", 3, gate.data)
    conn = db.connect()
    with running(conn) as run, raises_sqlstate("57014"):
        gate.wait_for_runner()
        conn.cancel()
        run.result(60)
    assert status(db, "a", "checkpoint, attempts") == (0, 0)
    assert conn.execute("SELECT current_user, current_setting('eventloom.tenant')").fetchone() == (
        "postgres", "")
    gate.open()
    conn.execute(RUN)
    assert matches_log(db)


@pytest.mark.slow
@pytest.mark.parametrize("death", ["terminate", "kill the backend", "kill the server"])
def test_runners_killed_in_a_batch(make_server, death):
    server = make_server()
    db = server.create_database()
    install(db)
    for round in range(3):
        gate = Gate(db, round)
        put(db, "b", 300)
        put(db, "a", 4, SLOW)
        put(db, "a", 200)
        put(db, "a", 1, gate.data)
        with running(db.connect()) as run, pytest.raises(psycopg.OperationalError):
            pid = gate.wait_for_runner()
            if death == "terminate":
                db.execute("SELECT pg_terminate_backend(%s)", [pid])
            elif death == "kill the backend":
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda: server.log_text().count("ready to accept") == round + 2)
                assert any("signal 9" in fault for fault in server.take_faults())
            else:
                server.kill()
                server.start()
            run.result(60)
        gate.open()
        checkpoint, state = status(db, "a")
        assert state == "behind" and checkpoint > 205 * round
        assert db.value("SELECT events FROM totals WHERE tenant = 'a'") == checkpoint
    db.execute(RUN)
    assert matches_log(db)


@pytest.mark.slow
def test_no_checkpoint_is_ahead_of_the_log_after_a_crash(make_server):
    server = make_server(flush_delay=0.002, wal_writer_delay="10s")
    db = server.create_database()
    install(db)
    db.execute("SELECT eventloom.create_projection('out', 1, mode => 'external')")
    statements = [
        *(f"""SELECT eventloom.append(eventloom.set_tenant('{tenant}'), 's', 'any', NULL,
                                      '{{"type": "A"}}')""" for tenant in "aab"),
        RUN,
        """SELECT eventloom.set_tenant('a'); SELECT eventloom.save_checkpoint(
               'out', 1, eventloom.checkpoint('out', 1), eventloom.head_offset())"""]
    lowest = "SELECT min(checkpoint) FROM eventloom.projection_status WHERE tenant = 'a'"

    def repeat(conn, statement):
        with contextlib.suppress(psycopg.OperationalError):
            while True:
                conn.execute(statement)

    for _ in range(3):
        start = db.value(lowest)
        with ThreadPoolExecutor(len(statements)) as pool:
            loops = [pool.submit(repeat, db.connect(), statement) for statement in statements]
            try:
                wait_until(lambda: db.value(lowest) > start + 30)
            finally:
                server.kill()
        for loop in loops:
            loop.result()
        server.start()
        assert db.value("SELECT min(lag) FROM eventloom.projection_status") >= 0
        put(db, "a")
        assert db.value(
            "SELECT count(*) = max(tenant_offset) FROM eventloom.events WHERE tenant = 'a'")
    db.execute(RUN)
    assert matches_log(db)


def test_administration_waits_for_the_batch(db):
    install(db)
    gate = Gate(db)
    put(db, "a", 3)
    db.execute(RUN)
    put(db, "a", 1, gate.data)
    admin = db.connect()
    replay = "SELECT eventloom.replay_projection('a', 'totals', 1); DELETE FROM totals"
    with running(db.connect()) as run:
        gate.wait_for_runner()
        with running(admin, replay) as replayed:
            wait_until_blocked(admin)
            gate.open()
            replayed.result(60), run.result(60)
    db.execute(RUN)
    assert matches_log(db)


def test_a_drop_ends_the_catch_up(db):
    install(db)
    put(db, "a", 50000, SLOW)
    with running(db.connect()) as run:
        wait_until(lambda: status(db, "a")[0] > 0)
        db.execute("SELECT eventloom.drop_projection('totals', 1)")
        run.result(60)
    assert db.execute("TABLE eventloom.checkpoints") == []


def test_an_inline_projection_created_among_appends_misses_none(db):
    install(db)
    db.execute("SELECT eventloom.drop_projection('totals', 1)")
    created = False

    def write(tenant):
        with db.connect() as conn:
            while not created:
                put(conn, tenant)
            put(conn, tenant)

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, tenant) for tenant in "aabb"]
        try:
            wait_until(lambda: db.value("SELECT count(*) FROM eventloom.events") > 100)
            db.execute("SELECT eventloom.create_projection('totals', 2, 'total', 'inline')")
        finally:
            created = True
        for writer in writers:
            writer.result()
    assert matches_log(db)


@pytest.mark.slow
def test_memory_is_flat(db, soak, report):
    """Over many events in one tenant, then over many batches of one event."""
    events, tenants = (1_000_000, 20_000) if soak else (200_000, 2_000)
    install(db, ["a", *map(str, range(tenants))])
    db.execute("""
        SELECT eventloom.drop_projection('totals', 1);
        CREATE FUNCTION look(e eventloom.envelope) RETURNS void LANGUAGE plpgsql
            AS 'BEGIN PERFORM e.data::text FROM faults; END';
        SELECT eventloom.create_projection('look', v, 'look') FROM generate_series(1, 2) v""")
    runner, writer = db.connect(), db.connect()
    put(db, "a", 1000)
    runner.execute(RUN)
    for _ in range(events // 50_000):
        put(writer, "a", 50_000)
    for tenant in range(tenants):
        put(writer, str(tenant))
    growth = memory_growth(runner.info.backend_pid, lambda: runner.execute(RUN))
    report(f"{events:,} events and {tenants:,} tenants: memory grew by {growth:,} bytes")
    assert db.value("SELECT max(lag) FROM eventloom.projection_status") == 0
    # A sanitizer reuses memory late.
    assert growth < 2_000_000 + 500 * tenants or Variant.from_environment() != Variant()
