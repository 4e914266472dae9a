"""ALTER EXTENSION eventloom UPDATE from the last release, on 10 million events and on 10,000.

Each trial updates the store in a session that has just connected, and rolls back: a copy of the
larger store would take too much disk.
"""

import time
from functools import partial
from typing import Any, Iterator

from harness import HarnessError, Server, release

from ..figures import Figure, at_most
from ..session import SETTINGS, Bench
from ..stores import Eventloom

VERSION = "SELECT extversion FROM pg_extension WHERE extname = 'eventloom'"


def filled(server: Server, events: int) -> Eventloom:
    """Streams of 1,000 small events, with no append ids, so that ten million fit in 3 GB."""
    store = Eventloom(server)
    store.create_tenants(["tenant0"])
    store.database.execute(f"""
        SELECT count(*) FROM generate_series(1, {-(-events // 1000)}) i,
            (SELECT jsonb_agg('{{"type": "T"}}'::jsonb) FROM generate_series(1, 1000)) b (batch),
            eventloom.append(eventloom.set_tenant('tenant0'), 's' || i, 0, NULL, batch)""")
    return store


def milliseconds(store: Eventloom) -> float:
    with store.database.connect() as conn, conn.transaction(force_rollback=True):
        start = time.perf_counter()
        conn.execute("ALTER EXTENSION eventloom UPDATE")
        seconds = time.perf_counter() - start
        if conn.execute(VERSION).fetchone() == (release.VERSION,):
            raise HarnessError(f"the store was not updated from {release.VERSION}")
    return 1000 * seconds


def run(bench: Bench) -> Iterator[Figure]:
    small = bench.scaled(10_000, minimum=1000)
    large = bench.scaled(10_000_000, minimum=10 * small)
    settings: dict[str, Any] = {**SETTINGS, "max_wal_size": "1GB"}
    with Server(release.install_release(), **settings) as server:
        # Later databases are copies of this one's template, so they have the release's schema.
        server.create_database().drop()
        release.install_checkout_over(server.installation)
        trials = {f"{events:,} events": partial(milliseconds, filled(server, events))
                  for events in (large, small)}
        server.postgres.execute("CHECKPOINT")
        times = bench.interleave(trials)
        if faults := server.take_faults():
            raise HarnessError("\n".join(faults))
    yield Figure(f"Update from {release.VERSION}", "ms", times,
                 [at_most(1.5, f"{small:,} events")])
