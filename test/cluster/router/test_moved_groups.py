"""What groups and timers have under way goes with a tenant that moves."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until, wait_until_blocked
from harness.fleet import target_server

from .calls import append, state
from .groups import ack, claim, drain, fired, nack, park, register, schedule, worker
from .moving import move, step

pytestmark = pytest.mark.slow


@pytest.fixture
def one(fleet):
    """The shard of acme and stays, on east."""
    register(fleet)
    made = fleet.add_shard("one", "east")
    fleet.create_tenant("acme")
    fleet.create_tenant("stays")
    yield made
    made.execute("SELECT eventloom._drop_replication('acme')")


@pytest.fixture
def north(fleet):
    """A server with background workers."""
    with target_server(shared_preload_libraries="eventloom") as server:
        fleet.add_server("north", server)
        yield
        assert server.take_faults() == []


def test_claims_retries_and_parked_streams_move(fleet, one):
    client, conn = fleet.client("acme"), worker(fleet, "acme")
    append(client, "parked")
    park(conn)
    for stream in ("parked", "done", "retried", "in flight", "in flight", "unclaimed"):
        append(client, stream)
    append(fleet.client("stays"))
    [done], [retried], [in_flight] = (claim(conn, 1) for _ in range(3))
    assert [event.offset for event in (done, retried, in_flight)] == [3, 4, 5]
    ack(conn, done)
    nack(conn, retried)
    move(fleet, server="west")
    two = fleet.database_of("acme")

    assert drain(conn) == [("acme", 4), ("acme", 7)]
    with raises_sqlstate("LM008"):
        ack(conn, done)
    with raises_sqlstate("LM005"):
        ack(one.connect(), in_flight, schema="eventloom")
    assert drain(one.connect(), schema="eventloom") == [("stays", 1)]
    assert ack(conn, in_flight) == 1
    assert drain(worker(fleet)) == [("acme", 6)]
    assert two.execute("SELECT tenant, tenant_offset, attempts, error FROM eventloom.parked_events"
                       ) == [("acme", 1, 5, "bounced")]
    two.execute("SELECT eventloom.retry_parked('acme', 'mail', 1)")
    assert drain(conn) == [("acme", 1), ("acme", 2)]


def test_a_group_that_started_now_keeps_its_start(fleet, one):
    """The new database registers the group after all the events, and the next one before."""
    client, conn = fleet.client("acme"), worker(fleet)
    append(client)
    register(fleet, "mode => 'group', start => 'now'", "late")
    append(client)
    move(fleet, server="west")
    assert drain(conn, "late") == [("acme", 2)]

    register(fleet, "mode => 'group', start => 'now'", "later")
    append(client)
    fleet.admin.execute("SELECT eventloom_router.decide_retention('acme', 'delete', 'moved')")
    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    move(fleet, "one")
    assert drain(conn, "later") == drain(conn, "late") == [("acme", 3)]


def test_calls_and_a_timer_that_meet_the_pause_of_a_move(fleet, one, north):
    client, acking, waiting = fleet.client("acme"), worker(fleet, "acme"), worker(fleet, "acme")
    append(client)
    [event] = claim(acking)
    for tenant in ("acme", "stays"):
        schedule(fleet.client(tenant), "in the pause", "1 day")
    schedule(client, "tomorrow", "1 day")

    fleet.admin.execute("SELECT eventloom_router._begin_move('acme', NULL, 'north', false)")
    while state(one, "acme") != "moved":
        assert step(fleet)
    two = fleet.database(fleet.router.value("SELECT target FROM eventloom_router.moves"))
    wait_until(lambda: two.value("SELECT count(*) FROM eventloom.timers") == 2)

    # A day passes, for both copies.
    for db in (one, two):
        db.execute("""UPDATE eventloom.timers SET due_at = '2000-01-01', fire_at = '2000-01-01'
                      WHERE key = 'in the pause'""")
        db.execute("CALL eventloom.run_projections()")
    assert (fired(one), fired(two)) == ([("stays", "in the pause")], [])

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(ack, acking, event), pool.submit(claim, waiting, wait="30 s"),
                 pool.submit(schedule, client, "meanwhile", "1 day")]
        for conn in (acking, waiting, client):
            wait_until_blocked(conn, "Extension")
        while step(fleet):
            pass
        # No call makes it fire: the new database's worker does.
        acknowledged, [due], _ = (call.result() for call in calls)
    assert (acknowledged, due.stream) == (1, "in the pause")

    for db in (one, two):
        db.execute("CALL eventloom.run_projections()")
    assert (fired(one), fired(two)) == ([("stays", "in the pause")], [("acme", "in the pause")])
    assert two.execute("SELECT key FROM eventloom.pending_timers ORDER BY 1") == [
        ("meanwhile",), ("tomorrow",)]
