"""A batch that meets a lock gives way: it holds up nobody, and counts no attempt."""

import pytest

from harness import raises_sqlstate, wait_until
from read_model import RUN, Gate, install, matches_log, put, running, status, wait_for_model

from .serving import pass_through, use_arrays, use_handler, wait_for_state

ANSWER = """PERFORM total(e);
            IF e.type = 'Ask' THEN
                PERFORM eventloom.append('answers', 'any', NULL, '{"type": "Answer"}');
            END IF"""


def install_saga(db):
    owner = install(db)
    db.execute(f"GRANT eventloom_writer TO {owner}")
    use_handler(db, owner, ANSWER)
    return owner


def has_tried(db, tenant):
    """A batch creates its checkpoint, and commits that even if it gives way."""
    return db.execute("SELECT name FROM eventloom.checkpoints WHERE tenant = %s", [tenant])


def test_an_open_append_holds_up_only_its_own_tenant(served):
    install_saga(served)
    gate = Gate(served)
    put(served, "b", 1, gate.data)
    gate.wait_for_runner()
    put(served, "a", 2)
    put(served, "a", type="Ask")
    with served.connect() as writer, writer.transaction():
        put(writer, "a")
        gate.open()
        wait_for_state(served, "a", 2, "behind")
        for _ in range(3):
            pass_through(served, "b")
        assert status(served, "a", "checkpoint, attempts") == (2, 0)
    wait_for_state(served, "a", 5)
    assert matches_log(served) and "will retry" not in served.server.log_text()


@pytest.mark.parametrize("arrays", [False, True])
def test_a_locked_row_holds_up_only_its_own_tenant(served, arrays):
    owner = install(served)
    if arrays:
        use_arrays(served, owner)
    with served.connect(owner) as holder, holder.transaction(force_rollback=True):
        holder.execute("INSERT INTO totals VALUES ('a')")
        put(served, "a", 3)
        wait_until(lambda: has_tried(served, "a"))
        for _ in range(3):
            pass_through(served, "b")
        assert status(served, "a", "checkpoint, state, attempts") == (0, "behind", 0)
    wait_for_model(served)


def test_a_locked_table_holds_up_only_its_own_projection(served):
    owner = install(served)
    served.execute("""
        CREATE TABLE seen (tenant text);
        CREATE FUNCTION see(eventloom.envelope) RETURNS void LANGUAGE sql
            AS 'INSERT INTO seen VALUES (eventloom.current_tenant())';
        SELECT eventloom.create_projection('seen', 1, 'see')""", user=owner)
    with served.connect(owner) as holder, holder.transaction():
        holder.execute("LOCK totals")
        for count, tenant in enumerate("abab", 1):
            put(served, tenant)
            wait_until(lambda: len(served.execute("TABLE seen")) == count)
        wait_until(lambda: len(has_tried(served, "b")) == 2)
        assert served.value("SELECT max(attempts) FROM eventloom.checkpoints") == 0
    wait_for_model(served)


def test_a_handler_cannot_swallow_the_giving_way(served):
    owner = install(served)
    use_handler(served, owner,
                "PERFORM total(e); EXCEPTION WHEN OTHERS OR query_canceled THEN NULL")
    with served.connect(owner) as holder, holder.transaction():
        holder.execute("LOCK totals")
        put(served, "a")
        wait_until(lambda: has_tried(served, "a"))
        assert status(served, "a") == (0, "behind")
    wait_for_model(served)


def test_a_batch_does_not_keep_the_tenants_lock_between_events(served):
    install_saga(served)
    gate = Gate(served)
    with served.connect() as conn, conn.transaction():
        put(conn, "a", type="Ask")
        put(conn, "a", 1, gate.data)
    gate.wait_for_runner()
    put(served.connect(options="-c lock_timeout=5s"), "a")
    gate.open()
    wait_for_state(served, "a", 4)
    assert matches_log(served)


def test_the_application_wins_against_a_handler_with_the_opposite_lock_order(served):
    """The handler has the row and wants the tenant; the application, the other way round."""
    owner = install_saga(served)
    pass_through(served, "a")
    gate = Gate(served)
    put(served, "a", 1, gate.data, "Ask")
    gate.wait_for_runner()
    with served.connect() as application, application.transaction():
        put(application, "a")
        application.execute(f"SET LOCAL ROLE {owner}")
        with running(application, "UPDATE totals SET role = 'application'") as update:
            gate.open()
            assert update.result(60).rowcount == 1
    wait_for_state(served, "a", 4)
    assert matches_log(served) and "deadlock" not in served.server.log_text()


def test_a_call_waits_for_a_lock_as_long_as_lock_timeout_allows(db):
    owner = install(db)
    put(db, "a")
    put(db, "b")
    runner = db.connect(owner)
    with db.connect(owner) as holder:
        holder.execute("BEGIN; INSERT INTO totals VALUES ('a')")
        with raises_sqlstate("55P03", 'tenant "a"'):
            db.connect(owner, options="-c lock_timeout=500").execute(RUN)
        assert status(db, "a", "checkpoint, attempts") == (0, 0)

        put(db, "b")
        with running(runner) as run:
            wait_for_state(db, "b", 2)
            assert not run.done()
            holder.execute("ROLLBACK")
            run.result(60)
    assert matches_log(db)


@pytest.mark.parametrize("parks", [False, True])
def test_an_open_erasure_of_a_failing_event_holds_up_only_its_own_tenant(db, parks):
    """It has the row with the error's text, which the retry would change."""
    owner = install(db)
    db.execute("INSERT INTO faults VALUES ('f')")
    put(db, "a", 1, '{"fault": "f"}')
    admin = db.connect(owner, options="-c eventloom.projection_attempts=1")
    if parks:
        admin.execute("SELECT eventloom.alter_projection('totals', 1, on_error => 'park')")
    admin.execute(RUN)
    if parks:
        admin.execute("SELECT eventloom.retry_parked('a', 'totals', 1)")
    else:
        db.execute("UPDATE eventloom.checkpoints SET retry_at = now()")
    admin.execute("DELETE FROM faults")
    admin.execute("BEGIN; SELECT eventloom.erase_stream('a', 's', 'asked to')")
    put(db, "b")
    with running(db.connect(owner)) as run:
        wait_for_state(db, "b", 1)
        for _ in range(2):
            pass_through(db, "b")
        admin.execute("COMMIT")
        run.result(60)
    admin.execute(RUN)
    assert matches_log(db)
