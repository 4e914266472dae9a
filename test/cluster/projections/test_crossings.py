"""Parked events, timers, continued versions and pauses where they meet other features."""

import pytest

from harness import raises_sqlstate

SETUP = """
    SELECT eventloom.enable_multi_tenancy();
    SELECT eventloom.create_tenant(t) FROM unnest('{a,b}'::text[]) t;
    CREATE FUNCTION step(e eventloom.envelope) RETURNS void LANGUAGE sql
        AS $$ SELECT eventloom.append('steps', 'any', NULL, '{"type": "Step"}') $$;
    CREATE FUNCTION fail(e eventloom.envelope) RETURNS void LANGUAGE sql
        AS $$ SELECT 1 / (e.type = '$erased')::integer $$"""
APPEND = """SELECT eventloom.append(eventloom.set_tenant(%s), 's', 'any', NULL, '{"type": "D"}')"""
SCHEDULE = """SELECT eventloom.schedule_append('k', now() + '1 day', 's', 'any', '{"type": "D"}',
                                               eventloom.set_tenant('a'))"""
EXPORT = "CREATE TEMP TABLE export AS SELECT * FROM eventloom.export_tenant('a', true)"


@pytest.fixture
def conn(db):
    db.execute(SETUP)
    role = db.create_role("eventloom_admin", "eventloom_writer", "eventloom_service")
    with db.connect(role) as connection:
        for tenant in "ab":
            connection.execute(APPEND, [tenant])
        yield connection


def test_an_erasure_frees_the_parked_stream_so_that_its_mark_is_handled(db, conn):
    db.execute(f"ALTER DATABASE {db.name} SET eventloom.projection_attempts = 1")
    conn.execute("""SELECT eventloom.create_projection('p', 1, 'fail', on_error => 'park',
                                                       skip_erased => true)""")
    db.execute("CALL eventloom.run_projections()")
    conn.execute("SELECT eventloom.erase_stream('a', 's', 'asked')")
    db.execute("CALL eventloom.run_projections()")
    assert db.execute("SELECT tenant FROM eventloom.held_streams") == [("b",)]


def test_no_timer_is_kept_for_an_erased_stream(db, conn):
    with db.connect() as late, late.transaction():
        late.execute(SCHEDULE)
        conn.execute("SELECT eventloom.erase_stream('a', 's', 'asked')")
    conn.execute("SELECT eventloom.erase_stream('a', 's', 'again')")
    assert db.value("SELECT count(*) FROM eventloom.timers") == 0
    conn.execute(SCHEDULE)
    assert db.value("SELECT count(*) FROM eventloom.timers") == 0


def test_an_old_snapshot_neither_misses_a_timer_nor_moves_a_start(db, conn):
    for sqlstate, statement in [
            ("40001", "cancel_scheduled('k', eventloom.set_tenant('a'))"),
            ("25000", "create_projection('g', 1, mode => 'group', start => 'now')")]:
        conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        db.execute(SCHEDULE)
        with raises_sqlstate(sqlstate):
            conn.execute(f"SELECT eventloom.{statement}")
        conn.execute("ROLLBACK")


@pytest.mark.parametrize("tenant, load", [
    ("a", "CALL eventloom.restore_tenant('a', 'export')"),
    ("c", "SELECT eventloom.import_tenant('c', 'export'), eventloom.activate_tenant('c')")])
def test_a_continuing_version_takes_the_exported_place_of_the_earlier(db, conn, tenant, load):
    conn.execute("SELECT eventloom.create_projection('saga', 1, 'step', types => '{D}')")
    conn.execute("CALL eventloom.run_projections()")
    conn.execute(APPEND, ["a"])
    conn.execute(EXPORT)
    conn.execute("""SELECT eventloom.create_projection('saga', 2, 'step', types => '{D}',
                                                       continue_from => 1),
                           eventloom.drop_projection('saga', 1)""")
    conn.execute(load)
    conn.execute("CALL eventloom.run_projections()")
    assert db.value("""SELECT array_agg(type ORDER BY tenant_offset) FROM eventloom.events
                       WHERE tenant = %s""", [tenant]) == ["D", "Step", "D", "Step"]


def test_a_restore_keeps_a_pause_that_was_made_by_hand(db, conn):
    conn.execute("""SELECT eventloom.create_projection('p', 1, 'step', types => '{D}'),
                           eventloom.create_projection('g', 1, mode => 'group'),
                           eventloom.create_projection('e', 1, mode => 'external')""")
    conn.execute(EXPORT)
    conn.execute("SELECT eventloom.pause_projection('a', n, 1) FROM unnest('{p,g}'::text[]) n")
    conn.execute("CALL eventloom.restore_tenant('a', 'export')")
    assert db.execute("""SELECT tenant, name FROM eventloom.projection_status
                         WHERE state = 'paused' ORDER BY name""") == [("a", "g"), ("a", "p")]


def test_a_group_parks_an_event_whose_upcaster_fails_and_serves_the_rest(db, conn):
    conn.execute("""SELECT eventloom.create_projection('g', 1, mode => 'group', types => '{N}')""")
    db.execute("""CREATE FUNCTION up(d jsonb) RETURNS jsonb IMMUTABLE RETURN to_jsonb(1 / d::int);
                  SELECT eventloom.create_upcaster('O', 'N', 'up')""")
    for tenant, stream, number in [("a", "s", 0), ("a", "s", 1), ("a", "t", 1), ("b", "s", 1)]:
        conn.execute("""SELECT eventloom.append(eventloom.set_tenant(%s), %s, 'any', NULL,
                            jsonb_build_object('type', 'O', 'data', %s))""",
                     [tenant, stream, number])
    with db.connect(options="-c eventloom.projection_attempts=1") as worker:
        claim = "SELECT tenant, stream FROM eventloom.claim_events('g', 1, 10)"
        claimed = [row for _ in range(3) for row in worker.execute(claim)]
    assert sorted(claimed) == [("a", "t"), ("b", "s")]
    [(tenant, offset, error)] = db.execute("""SELECT tenant, tenant_offset, error
                                              FROM eventloom.parked_events""")
    assert (tenant, offset) == ("a", 2) and "division by zero" in error


def test_an_event_that_is_newer_than_the_snapshot_is_no_rewind(db, conn):
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT eventloom.set_tenant('a')")
    event_id = db.value(APPEND.replace("SELECT", "SELECT event_id FROM"), ["a"])
    read = "SELECT FROM eventloom.read_log(%s, after_event_id => %s)"
    assert conn.execute(read, [2, event_id]).rowcount == 0
    with raises_sqlstate("LM011"):
        conn.execute(read, [3, event_id])
    conn.execute("ROLLBACK")
