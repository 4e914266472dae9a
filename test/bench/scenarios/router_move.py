"""A tenant of 1 million events, or of 100,000, moves to a new database on another server.

One client appends to it through the router all the while. The pause runs from the source's fence to
the target's activation, by their audit tables.
"""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Iterator, NamedTuple

from harness import Database, HarnessError
from harness.fleet import Fleet, target_server

from ..figures import Figure, at_most
from ..routed import new_fleet
from ..session import SETTINGS, Bench
from ..workloads import history_view

APPEND = """SELECT tenant_offset FROM eventloom_router.append('s', 'any', NULL, '{"type": "T"}')"""


class Move(NamedTuple):
    pause: float           # milliseconds
    longest_append: float  # milliseconds
    seconds: float


def write(fleet: Fleet, tenant: str, stop: threading.Event) -> float:
    """Returns the longest latency."""
    longest = 0.0
    with fleet.client(tenant) as conn:
        for expected in itertools.count(conn.execute(APPEND).fetchall()[0][0] + 1):
            start = time.perf_counter()
            if conn.execute(APPEND).fetchall() != [(expected,)]:
                raise HarnessError("an append was lost or doubled")
            longest = max(longest, time.perf_counter() - start)
            if stop.wait(0.005):
                break
    return longest


def last_change(database: Database) -> float:
    return float(database.value("""SELECT extract(epoch FROM max(acted_at)) FROM eventloom.audit
                                   WHERE action = 'move_tenant'"""))


def move(fleet: Fleet, tenant: str) -> Move:
    source = fleet.database_of(tenant)
    [server] = [name for name, each in fleet.targets.items() if each is not source.server]
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write, fleet, tenant, stop)
        start = time.perf_counter()
        try:
            fleet.admin.execute("CALL eventloom_router.move_tenant(%s, server => %s)",
                                [tenant, server])
        finally:
            stop.set()
        seconds = time.perf_counter() - start
    pause = last_change(fleet.database_of(tenant)) - last_change(source)
    fleet.admin.execute("CALL eventloom_router.delete_old_copies(%s)", [tenant])
    return Move(1000 * pause, 1000 * writer.result(), seconds)


def run(bench: Bench) -> Iterator[Figure]:
    small = bench.scaled(100_000, minimum=1000)
    with new_fleet(bench) as fleet, target_server(**SETTINGS) as other:
        fleet.add_server("other", other)
        for events in (10 * small, small):
            fleet.provision_tenant(str(events), "target").execute(
                f"{history_view(events)}; SELECT eventloom.import_events('{events}', 'history')")
        moves = bench.interleave({f"{events:,} events": partial(move, fleet, str(events))
                                  for events in (10 * small, small)})

    def samples(field: str) -> dict[str, list[float]]:
        return {size: [getattr(each, field) for each in made] for size, made in moves.items()}

    yield Figure("Write pause in a move", "ms", samples("pause"),
                 [at_most(1.5, f"{small:,} events")])
    yield Figure("Longest append during a move", "ms", samples("longest_append"))
    yield Figure("Length of a move", "s", samples("seconds"))
