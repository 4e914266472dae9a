"""Background workers build a read model in 100 tenants, with one upsert an event.

The time runs from the projection's creation, when the workers are already there, until every
checkpoint is at its tenant's head. It needs two free cores.
"""

import dataclasses
import time
from functools import partial
from typing import Iterator

from harness import HarnessError, Server, wait_until

from ..figures import Figure, at_least
from ..read_model import check_read_model, install_read_model
from ..session import SETTINGS, Bench
from ..stores import Eventloom
from ..workloads import filled

TENANTS = 100
WORKERS = """SELECT pid FROM pg_stat_activity
             WHERE backend_type = 'eventloom worker' AND datname = current_database() ORDER BY 1"""
CAUGHT_UP = """SELECT FROM eventloom.checkpoints WHERE name = 'totals'
               HAVING sum(tenant_offset) = %s"""


def trial(template: Eventloom, role: str, workers: int) -> float:
    template.database.server.configure(**{"eventloom.workers_per_database": workers})
    store = template.clone()
    events = store.count()
    conn, observer = store.database.connect(role), store.database.connect()
    # Workers stay only where there is a projection. This one has nothing to do.
    conn.execute("SELECT eventloom.create_projection('idle', 1, 'add_up', start => 'now')")
    wait_until(lambda: observer.execute(WORKERS).rowcount == workers, "the workers")

    start = time.perf_counter()
    conn.execute("SELECT eventloom.create_projection('totals', 1, 'add_up')")
    while not observer.execute(CAUGHT_UP, [events]).rowcount:
        if time.perf_counter() - start > 600:
            raise HarnessError("the projection did not catch up")
        time.sleep(0.02)
    seconds = time.perf_counter() - start

    if observer.execute(WORKERS).rowcount != workers:
        raise HarnessError(f"there are no longer {workers} workers")
    check_read_model(store)
    store.database.drop()
    return events / seconds


def run(bench: Bench) -> Iterator[Figure]:
    with Server(**SETTINGS, shared_preload_libraries="eventloom") as server:
        store = filled(dataclasses.replace(bench, server=server), Eventloom,
                       bench.scaled(200_000), TENANTS)
        role = install_read_model(store)
        rates = bench.interleave({"2 workers": partial(trial, store, role, 2),
                                  "1 worker": partial(trial, store, role, 1)})
    yield Figure(f"Catch-up in {TENANTS} tenants", "events/s", rates, [at_least(1.5, "1 worker")])
