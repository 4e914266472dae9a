"""Shorthands for the tests of moves, in which acme goes from shard "one" to shard "two"."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until

from .calls import append, fill


def move(fleet, shard=None, server=None, leave=False):
    fleet.router.execute("CALL eventloom_router.move_tenant('acme', %s, %s, %s)",
                         [shard, server, leave], user=fleet.admin_role)


def step_to(fleet, wanted):
    """Begin a move to the shard "two", as move_tenant does, and stop before a phase."""
    fleet.admin.execute("SELECT eventloom_router._begin_move('acme', 'two', NULL, false)")
    while phase_of(fleet) != wanted:
        assert step(fleet)


def step(fleet):
    """Returns whether the move goes on."""
    return fleet.admin.execute("SELECT eventloom_router._move_step('acme')").fetchone()[0]


def phase_of(fleet):
    return fleet.router.value("SELECT (SELECT phase FROM eventloom_router.moves)")


def two_shards(fleet, first, second):
    one, two = fleet.add_shard("one", first), fleet.add_shard("two", second)
    fleet.create_tenant("acme")
    fill(one, "acme", 300)
    return one, two


@pytest.fixture
def shards(fleet):
    """acme is on the first, which is on east. The second is on west."""
    made = two_shards(fleet, "east", "west")
    yield made
    for db in made:
        if db.server.running:
            db.execute("SELECT eventloom._drop_replication('acme')")


def leftovers(*databases):
    """What moves have left in these databases, and should not have."""
    return [row for db in databases for row in db.execute("""
        SELECT slot_name::text FROM pg_replication_slots WHERE database = current_database()
        UNION ALL SELECT pubname FROM pg_publication
        UNION ALL SELECT subname FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid
                  WHERE d.datname = current_database()
        UNION ALL SELECT relation::text FROM eventloom.widened_identities""")]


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
