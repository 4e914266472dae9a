"""What becomes of a routed call's connection, and of a call that its caller has given up."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Server, raises_sqlstate, wait_until
from harness.fleet import SERVICE, Fleet

from .calls import append, head
from .pooling import reached

pytestmark = pytest.mark.slow


@pytest.fixture
def shard(fleet):
    made = fleet.add_shard("one", "east")
    fleet.create_tenant("a")
    fleet.create_tenant("b")
    return made


def backends(shard, condition="true"):
    return shard.execute(f"""SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND usename = %s AND {condition}""", [SERVICE])


def hold_lock(shard, tenant):
    holder = shard.connect(options=f"-c eventloom.tenant={tenant}")
    holder.execute("""BEGIN; SELECT eventloom.append('held', 'any', NULL, '{"type": "T"}')""")
    return holder


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("ending", ["timeout", "statement_timeout", "cancel"])
@pytest.mark.every_version
def test_an_append_that_is_given_up_behind_a_lock_ends_there(fleet, shard, pooled, ending):
    with reached(fleet, pooled, "2 s" if ending == "timeout" else "1 min"):
        conn, holder = fleet.client("a"), hold_lock(shard, "a")
        if ending == "statement_timeout":
            conn.execute("SET statement_timeout = '2 s'")
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(append, conn)
            if ending == "cancel":
                wait_until(lambda: backends(shard, "wait_event_type = 'Lock'"))
                conn.cancel()
            with raises_sqlstate("08006" if ending == "timeout" else "57014"):
                call.result()
        wait_until(lambda: not backends(shard, "state <> 'idle'"), "the call to end", timeout=15)
        assert append(fleet.client("b")) == 1
        holder.execute("COMMIT")
        assert append(conn) == 2


def test_an_append_that_is_given_up_in_the_poolers_queue_never_runs(fleet, shard):
    with reached(fleet, True, "2 s"), ThreadPoolExecutor(1) as pool:
        conn, waiter = fleet.client("a"), fleet.client("b")
        assert append(conn) == 1
        wait = pool.submit(waiter.execute, "SELECT eventloom_router.wait_for_events(0, '25 s')")
        wait_until(lambda: backends(shard, "wait_event_type = 'Extension'"))
        with raises_sqlstate("08006"):
            append(conn)
        hold_lock(shard, "b").execute("COMMIT")
        assert wait.result().fetchone() == (1,)
        assert append(conn) == 2


def test_a_shorter_statement_timeout_of_the_shard_stands(fleet, shard):
    shard.execute(f"ALTER ROLE {SERVICE} IN DATABASE {shard.name} SET statement_timeout = '1 s'")
    with hold_lock(shard, "a"), raises_sqlstate("57014"):
        append(fleet.client("a"))


def test_a_connection_outlasts_a_conflict_and_is_replaced_once_closed(fleet, shard):
    conn = fleet.client("a")
    append(conn)
    [first] = backends(shard)
    with raises_sqlstate("LM001"):
        append(conn, expected=0)
    fleet.add_shard("two", "west")
    assert append(conn) == 2
    assert backends(shard) == [first]

    shard.execute("SELECT pg_terminate_backend(%s, 30000)", first)
    assert append(conn) == 3


def test_an_error_at_the_commit_is_the_calls_error(fleet, shard):
    shard.execute("""
        CREATE TABLE seen (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
        GRANT INSERT ON seen TO PUBLIC;
        ALTER FUNCTION eventloom.save_snapshot RENAME TO _old_save_snapshot;
        CREATE FUNCTION eventloom.save_snapshot(stream text, stream_version bigint, state jsonb,
                                                schema_version int, tenant text) RETURNS boolean
            LANGUAGE sql AS 'INSERT INTO public.seen VALUES (1), (1); SELECT true'""")
    conn = fleet.client("a")
    with raises_sqlstate("23505"):
        conn.execute("SELECT eventloom_router.save_snapshot('s', 1, '1')")
    assert head(conn) == 0


@pytest.mark.every_version
def test_a_large_append_and_its_answer_cross(fleet, shard):
    conn = fleet.client("a")
    assert conn.execute("""
        SELECT count(*), min(length(data #>> '{}')) FROM eventloom_router.append('s', 0, NULL,
            (SELECT jsonb_agg(jsonb_build_object('type', 'T', 'data', repeat('x', 10000)))
             FROM generate_series(1, 90)))""").fetchone() == (90, 10000)


def test_an_old_snapshot_follows_a_move(fleet, shard):
    conn = fleet.client("a")
    append(conn)
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert head(conn) == 1
    fleet.admin.execute("CALL eventloom_router.move_tenant('a', server => 'west')")
    append(fleet.client("a"))
    assert head(conn) == 2


def test_a_placement_that_names_an_old_copy_hints_at_reconcile(fleet, shard):
    conn = fleet.client("a")
    append(conn)
    fleet.admin.execute("CALL eventloom_router.move_tenant('a', server => 'west')")
    place = "UPDATE eventloom_router.placements SET database = %s WHERE tenant = 'a'"
    own = fleet.database_of("a").name
    fleet.router.execute(place, ["one"])
    for call in (append, head):
        with raises_sqlstate("LM005", "moved") as raised:
            call(conn)
        assert "eventloom_router.reconcile()" in raised.error.diag.message_hint
    assert append(fleet.client("b")) == 1

    # No trigger fires, so the session's cached route is stale.
    fleet.router.connect(options="-c session_replication_role=replica").execute(place, [own])
    assert append(conn) == 2


def test_a_session_calls_more_databases_than_it_may_keep_open(fleet, shard):
    """Each alias is the same shard under another server's name, and so has its own connection."""
    east, aliases = fleet.targets["east"], [f"alias{number}" for number in range(20)]
    with Server(max_files_per_process=64) as home:
        small = Fleet(home, east=east)
        small.admin.execute("SELECT eventloom_router.add_shard('one', 'east', %s)", [shard.name])
        conn, root = small.client("a"), small.router.connect()
        for offset, alias in enumerate(aliases, 1):
            small.add_server(alias, east)
            root.execute("INSERT INTO eventloom_router.databases VALUES (%s, %s, %s)",
                         [alias, alias, shard.name])
            root.execute("SELECT eventloom_router._define_cluster(%s)", [alias])
            root.execute("UPDATE eventloom_router.placements SET database = %s", [alias])
            assert append(conn) == offset
        wait_until(lambda: 1 < len(backends(shard)) < len(aliases))
