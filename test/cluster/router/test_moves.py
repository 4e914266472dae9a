"""Moving a tenant: under load, between any placements, and interrupted at every step."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import raises_sqlstate, wait_until
from harness.fleet import as_owner

from .calls import append, exists, exported, fill, head, state

PHASES = ["preparing", "clearing", "events", "snapshots", "catching_up", "switching", "activating"]


def move(fleet, shard=None, server=None, leave=False):
    fleet.router.execute("CALL eventloom_router.move_tenant('acme', %s, %s, %s)",
                         [shard, server, leave], user=fleet.admin_role)


def step_to(fleet, wanted):
    """Begin a move to the shard "two", as move_tenant does, and stop before a phase."""
    fleet.admin.execute("SELECT eventloom_router._begin_move('acme', 'two', NULL, false)")
    while fleet.router.value("SELECT phase FROM eventloom_router.moves") != wanted:
        fleet.admin.execute("SELECT eventloom_router._move_step('acme')")


@pytest.fixture
def shards(fleet):
    """acme is on the first, which is on east. The second is on west."""
    one, two = fleet.add_shard("one", "east"), fleet.add_shard("two", "west")
    fleet.create_tenant("acme")
    fill(one, "acme", 300)
    return one, two


@contextlib.contextmanager
def writers(fleet):
    """Three clients append to acme, and none may meet an error. Yields {append id: offset}."""
    acknowledged = {}
    stop = threading.Event()

    def write(number):
        conn = fleet.client("acme")
        for version in itertools.count():
            name = f"w{number}-{version}"
            acknowledged[name] = append(conn, f"w{number}", version, name)
            if stop.wait(0.002):
                return

    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(write, number) for number in range(3)]
        try:
            wait_until(lambda: acknowledged or running[0].done())
            yield acknowledged
            so_far = len(acknowledged)
            wait_until(lambda: len(acknowledged) > so_far + 20 or any(w.done() for w in running))
        finally:
            stop.set()
        for writer in running:
            writer.result()


def assert_stored(fleet, acknowledged, filled):
    rows = fleet.client("acme").execute(
        "SELECT append_id, tenant_offset FROM eventloom_router.read_log(0, 10000000)").fetchall()
    assert [offset for _, offset in rows] == list(range(1, len(rows) + 1))
    assert len(dict(rows[filled:])) == len(rows) - filled
    assert dict(rows[filled:]).items() >= acknowledged.items()


@pytest.mark.slow
def test_moves_under_load_lose_and_double_nothing(fleet, shards):
    one, two = shards
    one.execute("""SELECT eventloom.append(eventloom.set_tenant('acme'), 'big', 'any', NULL,
        (SELECT jsonb_agg(jsonb_build_object('type', 'T', 'data', repeat('x', 3000)))
         FROM generate_series(1, 3000)))""")
    with writers(fleet) as acknowledged:
        for shard, server in (("two", None), (None, "east"), (None, "west"), ("one", None)):
            source, before = fleet.database_of("acme"), len(acknowledged)
            move(fleet, shard, server)
            assert len(acknowledged) > before
            assert state(source, "acme") == "moved"
    assert_stored(fleet, acknowledged, 3300)
    assert fleet.database_of("acme").name == one.name
    with raises_sqlstate("LM005", "moved"):
        fill(two, "acme", 100)


def test_everything_of_the_tenant_arrives(fleet, shards):
    one, two = shards
    fleet.router.execute("SELECT eventloom_router.migrate('mail', %s)",
                         ["SELECT eventloom.create_projection('mail', 1, mode => 'external')"])
    one.execute("""CREATE VIEW history AS SELECT n * 10 AS position, 'old' AS stream,
                       'T' AS type, '{}'::jsonb AS data FROM generate_series(1, 3) n;
                   SELECT eventloom.import_events('acme', 'history')""")
    conn = fleet.client("acme")
    awkward = {"text": "q'\" \\ \\\\ \n é 😀 {,}", "n": 1e-30}
    first = append(conn, "s", 0, "command", awkward)
    append(conn, "secret", data={"card": "4111"})
    for call in ("save_snapshot('s', 1, '{\"q\": \"\\\\ \\\"\"}')", "close_stream('old', 3)",
                 "save_snapshot('secret', 1, '4111')", "save_checkpoint('mail', 1, 0, 7)"):
        conn.execute(f"SELECT eventloom_router.{call}")

    # These happen after their rows were copied.
    step_to(fleet, "switching")
    conn.execute("SELECT eventloom_router.save_checkpoint('mail', 1, 7, 9)")
    fleet.admin.execute("SELECT eventloom_router.erase_stream('acme', 'secret', 'asked')")
    before = exported(one, "acme")
    move(fleet)

    assert exported(two, "acme") == before and '"card"' not in str(before)
    assert append(conn, "s", 0, "command", awkward) == first
    assert conn.execute("""
        SELECT eventloom_router.checkpoint('mail', 1), eventloom_router.imported_offset(20),
               count(*) FROM eventloom_router.read_log(tags => '{t7}')""").fetchone() == (9, 302, 3)
    with raises_sqlstate("LM006"):
        append(conn, "old")


@pytest.mark.slow
def test_an_erasure_warns_of_an_old_copy(fleet, shards):
    one, two = shards
    step_to(fleet, "switching")
    fleet.admin.execute("SELECT eventloom_router.abort_move('acme')")
    warnings = []
    fleet.admin.add_notice_handler(lambda notice: warnings.append(notice.message_hint))
    fleet.admin.execute("SELECT eventloom_router.erase_stream('acme', 'filled-1', 'asked')")
    assert "delete_old_copies" in warnings[0]
    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    assert (two.execute("TABLE eventloom.events"), head(fleet.client("acme"))) == ([], 301)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["resume", "abort"])
def test_a_move_interrupted_at_each_step(fleet, shards, ending):
    one, two = shards
    conn = fleet.client("acme")
    for phase in PHASES:
        step_to(fleet, phase)
        if phase == "switching":
            # As if the router had died between fencing the source and its own commit.
            with fleet.admin.transaction(force_rollback=True):
                fleet.admin.execute("SELECT eventloom_router._move_step('acme')")
            assert state(one, "acme") == "moved"
        assert state(two, "acme") in (None, "moved")

        if ending == "abort" and phase != "activating":
            fleet.admin.execute("SELECT eventloom_router.abort_move('acme')")
        else:
            if phase == "activating":
                with raises_sqlstate("LM009", "cannot be aborted"):
                    fleet.admin.execute("SELECT eventloom_router.abort_move('acme')")
            move(fleet)
            assert (state(one, "acme"), state(two, "acme")) == ("moved", "active")
            move(fleet, "one")
        assert state(one, "acme") == "active" and state(two, "acme") in (None, "moved")
        assert append(conn) == 301 + PHASES.index(phase)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["east", "west", "router"])
@pytest.mark.parametrize("phase", ["events", "switching"])
def test_a_server_killed_during_a_move(fleet, shards, victim, phase):
    one, two = shards
    server = fleet.targets.get(victim, fleet.router.server)
    acknowledged = {}
    with ThreadPoolExecutor(1) as pool:
        step_to(fleet, phase)
        conn = fleet.client("acme")
        acknowledged["before"] = append(conn, append_id="before")
        blocker = two.connect()
        blocker.execute("BEGIN; LOCK eventloom.events IN SHARE MODE")

        def go_on():
            while fleet.admin.execute("SELECT eventloom_router._move_step('acme')").fetchone()[0]:
                pass

        moving = pool.submit(go_on)
        wait_until(lambda: two.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        server.kill()
        blocker.close()
        error = moving.exception()
        # Once the fenced source has handed over its tail, the move no longer needs it.
        assert isinstance(error, psycopg.OperationalError) != (
            (victim, phase) == ("east", "switching")), error

    if victim == "west":
        acknowledged["meanwhile"] = append(conn, append_id="meanwhile")
    server.start()
    assert "moved" in (state(one, "acme"), state(two, "acme"))
    with ThreadPoolExecutor(1) as pool:
        moving = pool.submit(move, fleet, "two")
        with writers(fleet) as during:
            moving.result()
    assert (state(one, "acme"), state(two, "acme")) == ("moved", "active")
    assert_stored(fleet, {**acknowledged, **during}, 300)


@pytest.mark.slow
def test_a_copy_that_differs_is_not_switched_to(fleet, shards):
    one, two = shards
    two.execute("""CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql
                       AS 'BEGIN NEW.data := ''1''; RETURN NEW; END';
                   CREATE TRIGGER spoil BEFORE INSERT ON eventloom.events
                       FOR EACH ROW WHEN (NEW.tenant_offset = 200) EXECUTE FUNCTION spoil()""")
    with raises_sqlstate("XX001", "differ"):
        move(fleet, "two")
    assert append(fleet.client("acme")) == 301
    with raises_sqlstate("LM009", "is being moved"):
        move(fleet, server="west")


@pytest.mark.slow
def test_an_idle_session_follows_a_move(fleet, shards):
    """Its remembered route leads to a database that is gone."""
    move(fleet, server="west")
    conn = fleet.client("acme")
    assert append(conn) == 301
    move(fleet, "two")
    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    assert append(conn) == 302


@pytest.mark.slow
def test_a_suspended_tenant_stays_suspended(fleet, shards):
    step_to(fleet, "switching")
    fleet.admin.execute("SELECT eventloom_router.suspend_tenant('acme')")
    move(fleet)
    assert state(shards[1], "acme") == "suspended"


@pytest.mark.slow
def test_protected_rows_stay_behind_only_by_consent(fleet, shards):
    one, two = shards
    fleet.router.execute("SELECT eventloom_router.migrate('counts', %s)", [as_owner("""
        CREATE TABLE seen (tenant text, n bigint, PRIMARY KEY (tenant, n));
        SELECT eventloom.protect_table('seen');
        CREATE FUNCTION see(e eventloom.envelope) RETURNS void
            BEGIN ATOMIC INSERT INTO seen VALUES (e.tenant, e.tenant_offset); END;
        SELECT eventloom.create_projection('seen', 1, 'see')""")])
    one.execute("CALL eventloom.run_projections()")
    with raises_sqlstate("LM009", "public.seen"):
        move(fleet, "two")
    move(fleet, "two", leave=True)
    fleet.admin.execute("SELECT eventloom_router.replay_projection('acme', 'seen', 1)")
    two.execute("CALL eventloom.run_projections()")
    assert two.execute("TABLE seen") == one.execute("TABLE seen") != []

    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    assert (one.execute("TABLE seen"), one.execute("TABLE eventloom.events")) == ([], [])
    assert state(one, "acme") == "moved"


@pytest.mark.slow
def test_old_copies_go_with_the_tenant_unless_it_is_on_hold(fleet, shards):
    move(fleet, server="west")
    own = fleet.database_of("acme")
    move(fleet, "two")
    decide = "SELECT eventloom.decide_retention('acme', 'delete', 'left', now() + %s::interval)"
    fleet.admin.execute(decide, ["1 day"])
    with raises_sqlstate("LM009", "on hold"):
        fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    assert exists(own)

    fleet.admin.execute(decide, [None])
    fleet.admin.execute("SELECT eventloom_router.suspend_tenant('acme')")
    fleet.admin.execute("CALL eventloom_router.delete_tenant('acme')")
    assert not exists(own)
    assert [db.value("SELECT count(*) FROM eventloom.events") for db in shards] == [0, 0]
