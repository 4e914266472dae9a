"""Consumer groups and timers through the router, and behind PgBouncer."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PgBouncer, raises_sqlstate, wait_until, wait_until_blocked
from harness.database import unique_name
from harness.fleet import SERVICE

from .calls import append, notices
from .groups import ack, claim, drain, fired, nack, park, register, schedule, worker
from .pooling import reached

pytestmark = pytest.mark.slow


@pytest.fixture
def shard(fleet):
    """a and b are in a shard on east, which has the group."""
    register(fleet)
    made = fleet.add_shard("one", "east")
    fleet.create_tenant("a")
    fleet.create_tenant("b")
    return made


def claim_during(conn, action):
    """What a waiting claim returns, once the action has been taken."""
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(claim, conn, wait="50 s")
        wait_until_blocked(conn, "Extension")
        action()
        return waiting.result()


@pytest.mark.every_version
def test_a_group_draws_on_every_database_and_on_the_roles_tenants_only(fleet, shard):
    fleet.provision_tenant("own", "west")
    clients = {tenant: fleet.client(tenant) for tenant in ("a", "b", "own")}
    for client in clients.values():
        for stream in "sst":
            append(client, stream)
    first, second = worker(fleet, "a"), worker(fleet, "a", "own")
    [event] = claim(first, 1)
    assert drain(second) == [("a", 3), ("own", 1), ("own", 2), ("own", 3)]
    with raises_sqlstate("LM004"):
        ack(worker(fleet, "b"), event)
    nack(first, event)
    again = claim(second, wait="30 s")
    assert [(e.offset, e.attempts) for e in again] == [(1, 2), (2, 1)]
    assert [ack(second, again[0], [1]), ack(second, again[0])] == [1, 1]
    with raises_sqlstate("LM008"):
        ack(second, again[0])
    conn = worker(fleet)
    assert drain(conn) == [("b", 1), ("b", 2), ("b", 3)]

    for tenant in ("a", "own"):
        events = claim_during(second, lambda: append(clients[tenant]))
        assert [(e.tenant, e.offset) for e in events] == [(tenant, 4)]

    append(fleet.client("b"))
    warnings = notices(conn)
    fleet.targets["west"].stop()
    assert drain(conn) == [("b", 4)]
    warnings.clear()
    assert claim(conn, wait="200 ms") == []
    assert len(warnings) == 1
    with raises_sqlstate("08006"):
        claim(worker(fleet, "own"), wait="5 min")


def test_a_wait_outlasts_the_timeout_and_can_be_cancelled(fleet, shard):
    conn = worker(fleet, "a")
    with reached(fleet, pooled=False, timeout="1 s"):
        began = time.monotonic()
        assert claim(conn, wait="1.5 s") == []
        assert time.monotonic() - began >= 1.5
    with reached(fleet, pooled=False):
        with raises_sqlstate("57014"):
            claim_during(conn, conn.cancel)
        [event] = claim_during(conn, lambda: append(fleet.client("a")))
        assert (event.offset, event.attempts) == (1, 1)


def test_waiting_workers_leave_a_poolers_only_connection_to_others(fleet, shard):
    with reached(fleet, pooled=True), ThreadPoolExecutor(3) as pool:
        conns = [worker(fleet, "a") for _ in range(3)]
        waiting = [pool.submit(claim, conn, 1, "50 s") for conn in conns]
        for conn in conns:
            wait_until_blocked(conn, "Extension")
        for _ in range(20):
            assert shard.execute("""SELECT FROM pg_stat_activity WHERE usename = %s
                AND datname = current_database() AND wait_event = 'Extension'""", [SERVICE]) == []
        for stream in "xyz":
            append(fleet.client("b"), stream)
            append(fleet.client("a"), stream)
        events = [event for each in waiting for event in each.result()]
        assert sorted(event[:2] for event in events) == [("a", "x"), ("a", "y"), ("a", "z")]
        assert [ack(conns[0], event) for event in events] == [1, 1, 1]


def test_a_group_works_behind_pgbouncer_without_the_router(fleet, shard):
    role = shard.create_role("eventloom_reader")
    shard.execute("SELECT eventloom.grant_tenant('a', %s)", [role])
    client = fleet.client("a")
    append(client, "bad")
    append(fleet.client("b"))
    for number in range(30):
        append(client, f"s{number % 7}")

    def work(conn):
        done = []
        while events := claim(conn, 2, schema="eventloom"):
            done += [event.offset for event in events]
            ack(conn, events[0], schema="eventloom")
        return done

    with PgBouncer(shard.server, default_pool_size=2) as pooler, ThreadPoolExecutor(4) as pool:
        conns = [pooler.connect(shard.name, role) for _ in range(4)]
        assert park(conns[0], "eventloom").stream == "bad"
        assert sorted(sum(pool.map(work, conns), []) + work(conns[0])) == list(range(2, 32))


def test_bad_calls_and_old_databases_are_refused(fleet, shard):
    conn, client = worker(fleet, "a"), fleet.client("a")
    for arguments, sqlstate in [("NULL, 1", "22004"), ("'mail', 1, 0", "22023"),
                                ("'mail', 1, wait => '1 h'", "54000"), ("'none', 1", "42704")]:
        with raises_sqlstate(sqlstate):
            conn.execute(f"SELECT eventloom_router.claim_events({arguments})")
    with raises_sqlstate("42501"):
        schedule(conn, "by a reader")
    append(client)
    [event] = claim(conn)
    calls = {"_claim_events_among": lambda: claim(client), "ack_events": lambda: ack(client, event),
             "nack_event": lambda: nack(client, event),
             "schedule_append": lambda: schedule(client, "k")}
    for function, call in calls.items():
        with raises_sqlstate("25001"), client.transaction():
            call()
        shard.execute(f"ALTER FUNCTION eventloom.{function} RENAME TO _absent_{function}")
        with raises_sqlstate("55000", "0.2.0"):
            call()


def test_timers_carry_metadata_and_keep_to_their_tenant(fleet, shard):
    a, b = fleet.client("a"), fleet.client("b")
    schedule(a, "later", "1 day")
    schedule(b, "later", "1 day")
    schedule(b, "lapses", expected="7")
    a.execute("""SELECT eventloom_router.schedule_append('k', now(), 'now', 0, '{"type": "Due"}')
                 FROM eventloom.set_metadata('{"user": "é"}')""")
    cancel = "SELECT eventloom_router.cancel_scheduled('later')"
    assert [a.execute(cancel).fetchone() for _ in range(2)] == [(True,), (False,)]
    shard.execute("CALL eventloom.run_projections()")
    wait_until(lambda: shard.execute("SELECT tenant, key FROM eventloom.pending_timers")
               == [("b", "later")])
    assert fired(shard) == [("a", "now")]
    [(metadata,)] = a.execute("SELECT metadata FROM eventloom_router.read_stream('now')")
    assert metadata == {"user": "é"}


@pytest.mark.every_version
@pytest.mark.parametrize("pooled", [False, True])
def test_run_as_admits_the_members_in_the_routers_cluster(fleet, pooled):
    owner = unique_name("mailers")
    for server in (fleet.router.server, *fleet.targets.values()):
        server.postgres.execute(f'CREATE ROLE "{owner}, é"')
    register(fleet, f"""mode => 'group', run_as => '"{owner}, é"'""")
    register(fleet, f"""mode => 'external', run_as => '"{owner}, é"'""", "outbox")
    shard = fleet.add_shard("one", "east")
    fleet.create_tenant("a")
    append(fleet.client("a"))
    member, other = worker(fleet, "a"), worker(fleet, "a")
    team = fleet.router.create_role(f"{owner}, é")
    fleet.router.execute(f'GRANT "{team}" TO "{member.info.user}"')

    def as_member_only(call):
        with raises_sqlstate("42501", "only members"):
            call(other)
        return call(member)

    def query(text, *arguments):
        return lambda conn: conn.execute(f"SELECT {text}", arguments).fetchone()[0]

    with reached(fleet, pooled):
        [event] = as_member_only(claim)
        as_member_only(lambda conn: nack(conn, event))
        assert as_member_only(lambda conn: ack(conn, event)) == 0
        token = as_member_only(query("token FROM eventloom_router.claim_tenant('outbox', 1)"))
        as_member_only(query("eventloom_router.save_checkpoint('outbox', 1, 0, 1, %s)", token))
        assert as_member_only(query("eventloom_router.release_claim('outbox', 1, %s)", token))

        # The setting is not the caller's to give, on either side.
        other.execute("SET eventloom_router.caller_roles = '*'")
        with raises_sqlstate("42501", "only members"):
            claim(other)
        direct = shard.connect(shard.create_role("eventloom_reader", "eventloom_service"))
        direct.execute("SET eventloom_router.caller_roles = '*'")
        with raises_sqlstate("42501", "only members"):
            claim(direct, schema="eventloom")

        privilege = "SET ON PARAMETER eventloom_router.caller_roles"
        shard.execute(f"REVOKE {privilege} FROM {SERVICE}")
        with raises_sqlstate("42501", f"GRANT {privilege}"):
            claim(member)
        shard.execute(f"GRANT {privilege} TO {SERVICE}")
        assert len(claim(fleet.router.connect(), wait="30 s")) == 1

        # Nor does it help the caller that the router's own role is a member.
        shard.execute(f'GRANT "{owner}, é" TO {SERVICE}')
        fleet.router.execute(f'REVOKE "{team}" FROM "{member.info.user}"')
        with raises_sqlstate("42501", "only members"):
            claim(member)
