"""Workers that claim through the router draw on every database, and only on their own tenants."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate

from .calls import append, notices
from .groups import worker

pytestmark = pytest.mark.slow

TENANTS = ["a", "b", "own"]


@pytest.fixture
def shard(fleet):
    """a and b are in a shard on east, and own has a database on west. Each has an unread event."""
    fleet.router.execute("SELECT eventloom_router.migrate('mail', %s)",
                         ["SELECT eventloom.create_projection('mail', 1, mode => 'external')"])
    made = fleet.add_shard("one", "east")
    fleet.create_tenant("a")
    fleet.create_tenant("b")
    fleet.provision_tenant("own", "west")
    for tenant in TENANTS:
        with fleet.client(tenant) as conn:
            append(conn)
    return made


def claim(conn, lease="1 h"):
    return conn.execute("""SELECT tenant, checkpoint, token
                           FROM eventloom_router.claim_tenant('mail', 1, %s)""", [lease]).fetchone()


def claim_all(conn):
    return sorted(tenant for tenant, _, _ in iter(lambda: claim(conn), None))


def save(conn, tenant, start, end, token):
    conn.execute("""SELECT eventloom_router.save_checkpoint('mail', 1, %s, %s, %s,
                               eventloom.set_tenant(%s))""", [start, end, token, tenant])


def release(conn, tenant, token):
    return conn.execute(
        "SELECT eventloom_router.release_claim('mail', 1, %s, eventloom.set_tenant(%s))",
        [token, tenant]).fetchone()[0]


def test_tenants_that_stay_busy_all_get_turns(fleet, shard):
    conn, turns = worker(fleet), []
    for _ in range(80):
        tenant, _, token = claim(conn)
        turns.append(tenant)
        assert release(conn, tenant, token)
    assert set(turns) == set(TENANTS)
    assert abs(turns.count("a") - turns.count("b")) <= 1


@pytest.mark.every_version
def test_competing_workers_get_each_tenant_once(fleet, shard):
    with ThreadPoolExecutor(3) as pool:
        assert sorted(sum(pool.map(claim_all, [worker(fleet) for _ in range(3)]), [])) == TENANTS


def test_only_placed_tenants_that_the_role_may_use_are_claimed(fleet, shard):
    shard.execute("""SELECT eventloom.create_tenant('unplaced');
                     SELECT eventloom.append(eventloom.set_tenant('unplaced'), 's', 0, NULL,
                                             '{"type": "T"}')""")
    assert claim(fleet.router.connect(fleet.router.create_role("eventloom_reader"))) is None
    conn = worker(fleet, "b", "own")
    assert claim_all(conn) == ["b", "own"]
    assert shard.execute("SELECT tenant FROM eventloom.checkpoints") == [("b",)]
    with raises_sqlstate("LM004"):
        release(conn, "a", 1)
    assert claim_all(worker(fleet)) == ["a"]


def test_the_shards_own_function_keeps_to_the_callers_grants(shard):
    role = shard.create_role("eventloom_reader")
    shard.execute("SELECT eventloom.grant_tenant('b', %s)", [role])
    among = "SELECT tenant FROM eventloom._claim_among('mail', 1, '1 h', %s)"
    assert shard.execute(among, [["a", None]], user=role) == []
    assert shard.execute(among, [["a", "b"]], user=role) == [("b",)]


def test_bad_claims_are_refused(fleet, shard):
    conn = worker(fleet)
    for arguments, sqlstate in [("NULL, 1", "22004"), ("'mail', NULL", "22004"),
                                ("'mail', 1, '0'", "22023"), ("'mail', 1, '2 days'", "54000"),
                                ("'none', 1", "42704")]:
        with raises_sqlstate(sqlstate):
            conn.execute(f"SELECT eventloom_router.claim_tenant({arguments})")
    with raises_sqlstate("25001"), conn.transaction():
        claim(conn)
    with raises_sqlstate("42501"):
        claim(fleet.router.connect(fleet.router.create_role()))
    shard.execute("ALTER FUNCTION eventloom._claim_among RENAME TO _absent_from_0_1_0")
    with raises_sqlstate("55000", "0.2.0"):
        claim(worker(fleet, "a"))
    assert claim_all(conn) == ["own"]


def test_a_claim_moves_with_its_tenant(fleet, shard):
    conn, rival = worker(fleet, "a"), worker(fleet, "a")
    _, checkpoint, token = claim(conn)
    fleet.admin.execute("CALL eventloom_router.move_tenant('a', server => 'west')")
    assert claim(rival) is None
    with raises_sqlstate("LM008"):
        save(rival, "a", checkpoint, 1, None)
    save(conn, "a", checkpoint, 1, token)
    assert release(conn, "a", token)
    append(fleet.client("a"))
    assert claim(rival) == ("a", 1, token + 1)
    assert not release(conn, "a", token)


def test_a_server_that_is_down_is_passed_over(fleet, shard):
    conn = worker(fleet)
    warnings = notices(conn)
    fleet.targets["east"].stop()
    assert claim_all(conn) == ["own"]
    assert warnings and all("passed over" in warning for warning in warnings)
    with raises_sqlstate("08006"):
        claim(worker(fleet, "a"))
    fleet.targets["east"].start()
    assert claim_all(conn) == ["a", "b"]


def test_a_silent_server_is_not_waited_for_at_every_claim(fleet, shard):
    fleet.router.execute("SELECT eventloom_router.add_server('east', timeout => '3 s')")
    conn, east = worker(fleet), fleet.targets["east"]
    logged = len(fleet.router.server.log_text())
    os.kill(east.pid, signal.SIGSTOP)
    try:
        assert claim_all(conn) == ["own"]
        assert [claim(conn) for _ in range(3)] == [None] * 3
    finally:
        os.kill(east.pid, signal.SIGCONT)
    assert fleet.router.server.log_text()[logged:].count("no answer in time") == 1
