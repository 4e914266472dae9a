"""locate, database_status, and the two views of unfinished moves."""

import os
import signal

import pytest

from harness import raises_sqlstate, wait_until

from .calls import append
from .recipes import BALANCES, recipe

LOCATE = "SELECT * FROM eventloom_router.locate(%s)"


def test_locate_answers_the_roles_that_may_use_the_tenant(fleet):
    shard, east = fleet.add_shard("one", "east"), fleet.targets["east"]
    fleet.create_tenant("acme")
    fleet.create_tenant("globex")
    router, reader = fleet.router, fleet.router.create_role("eventloom_reader")
    fleet.admin.execute("SELECT eventloom.grant_tenant('acme', %s)", [reader])
    address = ("one", "east", "127.0.0.1", str(east.port), shard.name)

    assert router.execute(LOCATE, ["acme"], user=reader) == [(*address, None, None, False)]
    for tenant in ("globex", "nobody"):
        with raises_sqlstate("LM004"):
            router.execute(LOCATE, [tenant], user=reader)
    for outsider in (router.create_role(), router.create_role("eventloom_service")):
        with raises_sqlstate("42501"):
            router.execute(LOCATE, ["acme"], user=outsider)

    service = fleet.client("globex")
    with raises_sqlstate("LM005"):
        service.execute(LOCATE, ["nobody"])
    with raises_sqlstate("22004"):
        service.execute(LOCATE, [None])
    fleet.define_server("pool", fleet.targets["west"].port)
    router.execute("SELECT eventloom_router.add_server('east', pooler => 'pool')")
    fleet.admin.execute("SELECT eventloom_router._begin_move('acme', NULL, 'west', false)")
    pooler = ("127.0.0.1", str(fleet.targets["west"].port))
    with service.transaction():
        assert service.execute(LOCATE, ["acme"]).fetchall() == [(*address, *pooler, True)]
        assert service.execute(LOCATE, ["globex"]).fetchall() == [(*address, *pooler, False)]
        assert service.execute("SELECT eventloom.current_tenant()").fetchone() == ("globex",)


def status(fleet, columns):
    return fleet.admin.execute(
        f"SELECT {columns} FROM eventloom_router.database_status ORDER BY database").fetchall()


@pytest.mark.slow
def test_the_status_of_databases_that_lag_are_locked_or_are_down(fleet):
    one = fleet.add_shard("one", "east")
    others = [fleet.add_shard(name, "west") for name in ("two", "two_b")]
    fleet.router.execute(recipe("migrate('schema'"))
    fleet.router.execute(BALANCES.replace("'inline'", "'async'"))
    for tenant, amounts in (("acme", ["x", 1, 1]), ("globex", ["x"])):
        fleet.create_tenant(tenant, "one")
        for amount in amounts:
            append(fleet.client(tenant), data={"amount": amount})
    with one.connect(options="-c eventloom.projection_attempts=1") as conn:
        conn.execute("CALL eventloom.run_projections()")

    version = one.value("SELECT extversion FROM pg_extension WHERE extname = 'eventloom'")
    assert fleet.admin.execute(recipe("database_status")).fetchall() == [
        ("one", True, version, 4, ["balances"]), ("two", True, version, 0, []),
        ("two_b", True, version, 0, [])]
    assert status(fleet, "tenants, max_lag, paused_checkpoints, move_wal_bytes")[0] == (2, 3, 2, 0)
    with raises_sqlstate("42501"):
        fleet.client("acme").execute("TABLE eventloom_router.database_status")

    with others[0].connect() as blocker:
        blocker.execute("BEGIN; LOCK eventloom.tenants")
        assert status(fleet, "reachable, error_code") == [
            (True, None), (True, "55P03"), (True, None)]
    others[0].drop()
    assert status(fleet, "reachable, lag") == [(True, 4), (False, None), (True, 0)]

    # A server that accepts connections and says nothing, so that each attempt costs the timeout.
    west = fleet.targets["west"]
    fleet.router.execute("SELECT eventloom_router.add_server('west', timeout => '2 s')")
    west.restart(log_connections="on")
    before = west.log_text().count("connection received")
    os.kill(west.pid, signal.SIGSTOP)
    try:
        assert status(fleet, "reachable, error_code") == [(True, None), *[(False, "08001")] * 2]
    finally:
        os.kill(west.pid, signal.SIGCONT)
    west.postgres.execute("SELECT")
    wait_until(lambda: west.log_text().count("connection received") >= before + 2)
    assert west.log_text().count("connection received") == before + 2
    west.configure(log_connections="off")


@pytest.mark.slow
def test_a_stalled_move_shows_with_its_wal(fleet):
    source = fleet.add_shard("one", "east")
    for tenant in ("acme", "globex"):
        fleet.create_tenant(tenant)
        append(fleet.client(tenant))
    operator, monitor = source.create_role("eventloom_admin"), source.create_role("pg_monitor")

    def on_the_router():
        return fleet.admin.execute(recipe("router.move_status")).fetchall()

    def on_the_shard():
        return (source.execute("SELECT tenant, phase, stalled FROM eventloom.move_status",
                               user=operator),
                source.execute("SELECT severity, rule, object FROM eventloom.validate_tenancy()",
                               user=operator),
                metric("moves_stalled"))

    def metric(name):
        return source.value("SELECT value FROM eventloom.metrics WHERE name = %s", [name],
                            user=monitor)

    fleet.admin.execute("SELECT eventloom_router._begin_move('acme', NULL, 'west', false)")
    fleet.router.execute("UPDATE eventloom_router.moves SET started_at = now() - interval '1 h'")
    while fleet.router.value("SELECT phase FROM eventloom_router.moves") != "catching_up":
        fleet.admin.execute("SELECT eventloom_router._move_step('acme')")
    assert [row[:3] for row in on_the_router()] == [("acme", "catching_up", False)]
    assert on_the_shard() == ([("acme", "sending", False)], [], 0)
    for role in (monitor, source.create_role("eventloom_writer", "eventloom_service")):
        with raises_sqlstate("42501"):
            source.execute("TABLE eventloom.move_status", user=role)

    # Nobody has taken a step for two minutes, unless one is running.
    fleet.router.execute("""UPDATE eventloom_router.moves SET progress = progress ||
                            jsonb_build_object('stepped_at', now() - interval '2 min')""")
    assert on_the_router()[0][2] is True
    with fleet.router.connect() as step, step.transaction():
        step.execute("SELECT eventloom_router._lock_placement('acme')")
        assert on_the_router()[0][2] is False

    fleet.targets["west"].stop()
    append(fleet.client("globex"), data={"noise": os.urandom(200_000).hex()})
    source.execute("UPDATE eventloom.tenant_moves SET changed_at = now() - interval '6 min'")
    assert on_the_shard() == ([("acme", "sending", True)],
                              [("warning", "move_stalled", 'tenant "acme"')], 1)
    assert on_the_router()[0][3] > 200_000 < metric("move_wal_bytes_held")

    fleet.targets["east"].stop()
    assert fleet.admin.execute("""SELECT stalled, wal_bytes, error_code
                                  FROM eventloom_router.move_status""").fetchall() == [
        (True, None, "08001")]
    fleet.targets["east"].start()
    fleet.admin.execute("SELECT eventloom_router.abort_move('acme')")
    assert (on_the_router(), on_the_shard()) == ([], ([], [], 0))
    assert metric("move_wal_bytes_held") == 0

    forgotten = "eventloom_move_" + "0" * 32
    source.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [forgotten])
    assert on_the_shard() == ([(None, None, True)],
                              [("warning", "move_stalled", f"slot {forgotten}")], 1)
    source.execute("SELECT pg_drop_replication_slot(%s)", [forgotten])
    fleet.targets["west"].start()
    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
