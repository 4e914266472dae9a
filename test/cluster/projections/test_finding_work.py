"""Workers find all work soon, at a cost that does not follow the number of tenants."""

import pytest

from harness import wait_until
from read_model import RUN, install, matches_log, put, wait_for_model

from .serving import (PRELOADED, numbered, pass_through, put_in_each, use_handler,
                      wait_for_state)

MANY = 2000

APPENDS = {
    "append": "SELECT eventloom.append('s', 'any', NULL, '{\"type\": \"A\"}')",
    "on commit": "SELECT eventloom.append_on_commit('s', 'any', NULL, '{\"type\": \"A\"}')",
}


def prepare(db, tenant, statement):
    writer = db.create_role("eventloom_writer", "eventloom_service")
    db.execute(f"""BEGIN; SET LOCAL ROLE {writer}; SELECT eventloom.set_tenant('{tenant}');
                   {statement}; RESET ROLE; PREPARE TRANSACTION '{tenant}'""")


@pytest.mark.parametrize("how", APPENDS)
def test_a_prepared_commit_is_projected(served, how):
    install(served)
    pass_through(served, "b")
    prepare(served, "a", APPENDS[how])
    for _ in range(2):
        pass_through(served, "b")
    served.execute("COMMIT PREPARED 'a'")
    wait_for_state(served, "a", 1)
    assert matches_log(served)


@pytest.mark.slow
def test_commits_that_were_prepared_before_a_restart_are_projected(make_server):
    db = make_server(**PRELOADED).create_database()
    install(db, "abc")
    pass_through(db, "c")
    for tenant, statement in zip("ab", APPENDS.values()):
        prepare(db, tenant, statement)
    db.server.restart()
    for tenant in "ab":
        pass_through(db, "c")
        db.execute(f"COMMIT PREPARED '{tenant}'")
        wait_for_state(db, tenant, 1)
    assert matches_log(db)


def rows_read(db, calls):
    """Of the tenants and the checkpoints, once the worker has reported so many handled events."""
    [(rows,)] = wait_until(lambda: db.execute(
        """SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables
           WHERE relid IN ('eventloom.tenants'::regclass, 'eventloom.checkpoints'::regclass)
           HAVING pg_stat_get_function_calls('total'::regproc) >= %s""", [calls]), "statistics")
    return rows


def wait_for_events(db, count):
    wait_until(lambda: db.value("SELECT sum(events) FROM totals") == count, f"{count} events", 30)


@pytest.mark.slow
def test_a_transaction_over_many_tenants_causes_no_sweep(served):
    install(served, numbered("t", MANY))
    served.execute("ANALYZE")
    put_in_each(served, "t", 20)
    before = rows_read(served, 20)
    for round in range(2, 7):
        put_in_each(served, "t", 20)
        wait_for_events(served, 20 * round)
    assert rows_read(served, 120) - before < MANY


@pytest.mark.slow
def test_retries_that_are_not_due_cost_nothing(served):
    served.execute(f"ALTER DATABASE {served.name} SET eventloom.projection_retry_delay = '1h'")
    served.execute("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity"
                   " WHERE backend_type = 'eventloom worker' AND datname = current_database()")
    owner = install(served, ["a", *numbered("t", MANY)])
    use_handler(served, owner, "ASSERT e.data = '{}'; PERFORM total(e)")
    put_in_each(served, "t", MANY, '{"bad": 1}')
    with served.connect() as conn:
        wait_until(lambda: conn.execute("SELECT count(*) FROM eventloom.failures").fetchone()
                   == (MANY,), "all to fail")
    for count in (1, 2):
        put(served, "a")
        before = rows_read(served, count)
    for count in range(3, 13):
        put(served, "a")
        wait_for_events(served, count)
    assert rows_read(served, 12) - before < MANY / 4


@pytest.mark.slow
def test_more_tenants_have_work_than_the_agenda_holds(make_server):
    db = make_server(**PRELOADED, **{"eventloom.workers_per_database": 2}).create_database()
    install(db, numbered("t", 17000))
    pass_through(db, "t1")
    put_in_each(db, "t", 17000)
    with db.connect() as conn:
        wait_until(lambda: conn.execute("SELECT FROM pg_sleep(0.2), totals HAVING count(*) = 17000")
                   .rowcount, "every tenant's turn", 300)
    wait_for_model(db)


@pytest.mark.parametrize("runner", ["call", "worker"])
def test_batches_leave_nothing_in_lasting_memory(request, runner):
    db = request.getfixturevalue("served" if runner == "worker" else "db")
    owner = install(db, numbered("t", 300))
    db.execute(f"""GRANT pg_read_all_stats TO {owner};
                   CREATE TABLE sizes (batch serial, bytes bigint);
                   ALTER TABLE sizes OWNER TO {owner}""")
    use_handler(db, owner, """INSERT INTO sizes (bytes) SELECT used_bytes
                              FROM pg_backend_memory_contexts WHERE name = 'TopMemoryContext'""")
    put_in_each(db, "t", 300)
    if runner == "call":
        db.execute(RUN, user=owner)
    wait_until(lambda: db.value("SELECT count(*) FROM sizes") == 300)
    # Single steps are caches that fill.
    assert db.value("""SELECT count(*) FILTER (WHERE step > 0)
                       FROM (SELECT bytes - lag(bytes) OVER (ORDER BY batch) FROM sizes) s (step)
                    """) < 30


@pytest.mark.slow
def test_leased_tenants_leave_the_agenda_and_return_when_the_lease_ends(db):
    """More of them than it holds would otherwise make every claim a sweep."""
    db.execute("""SELECT eventloom.enable_multi_tenancy();
                  SELECT eventloom.create_projection('mailer', 1, mode => 'external')""")
    db.execute("""DO $$ BEGIN FOR n IN 1..17000 LOOP
        PERFORM eventloom.create_tenant(n::text);
        PERFORM eventloom.append(eventloom.set_tenant(n::text), 's', 0, NULL, '{"type": "A"}');
        IF n % 500 = 0 THEN COMMIT; END IF; END LOOP; END $$""")
    db.execute("""INSERT INTO eventloom.checkpoints (tenant, name, version, token, lease_until)
                  SELECT tenant, 'mailer', 1, 1, now() + '1 h' FROM eventloom.tenants""")
    claim = "SELECT tenant FROM eventloom.claim_tenant('mailer', 1, '200 ms')"
    with db.connect() as conn:
        assert conn.execute(claim).fetchall() == []
        [(plan,)] = conn.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {claim}").fetchall()
        assert plan[0]["Plan"]["Shared Hit Blocks"] < 1000

        conn.execute("SELECT eventloom.release_claim('mailer', 1, 1, eventloom.set_tenant('7'))")
        assert conn.execute(claim).fetchall() == [("7",)]
        assert wait_until(lambda: conn.execute(claim).fetchall(), timeout=20) == [("7",)]
