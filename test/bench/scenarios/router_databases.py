"""20, 200 and 2,000 tenants, each in a dedicated database or all in one shard, on a server each.

4 clients append to every tenant in turn, through the router and PgBouncer, which keeps one
connection to each dedicated database and 4 to the shard. The servers are measured after that.
"""

import contextlib
import os
import shutil
import time
from collections import defaultdict
from functools import partial
from typing import Iterator

from harness import HarnessError, PgBouncer
from harness.fleet import SERVICE
from harness.memory import private_memory

from ..figures import Figure
from ..routed import Routed, new_fleet
from ..session import Bench
from ..workloads import Appends

CLIENTS = 4
BYTES_A_DATABASE = 10e6

Measures = dict[tuple[str, str], list[float]]


def pooled(bench: Bench, stack: contextlib.ExitStack, dedicated: bool, tenants: int) -> Routed:
    fleet = stack.enter_context(new_fleet(bench, max_connections=tenants + 100))
    pooler = stack.enter_context(PgBouncer(
        fleet.targets["target"], default_pool_size=1 if dedicated else CLIENTS,
        max_client_conn=(CLIENTS + 2) * tenants, log_connections=0, log_disconnections=0))
    fleet.define_server("pooler", pooler.port)
    fleet.router.execute("SELECT eventloom_router.add_server('target', %s, 1, pooler => 'pooler')",
                         [tenants])
    if not dedicated:
        fleet.add_shard("shard", "target")
    return Routed(fleet, dedicated)


def grow(store: Routed, tenants: range) -> Measures:
    start = time.perf_counter()
    store.create_tenants(f"tenant{number}" for number in tenants)
    return {("Time to add a tenant", "ms"): [1000 * (time.perf_counter() - start) / len(tenants)]}


def resources(store: Routed) -> Measures:
    server = store.fleet.targets["target"]
    files = memory = 0
    for pid in server.processes():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, ValueError):
            files += len(os.listdir(f"/proc/{pid}/fd"))
            memory += private_memory(pid)
    return {
        ("Connections", "backends"): [server.postgres.value(
            "SELECT count(*) FROM pg_stat_activity WHERE usename = %s", [SERVICE])],
        ("Open files", "descriptors"): [files],
        ("Private memory", "MB"): [memory / 1e6],
        ("Disk", "MB"): [float(server.postgres.value("""SELECT sum(pg_database_size(oid)) / 1e6
            FROM pg_database WHERE NOT datistemplate AND datname <> 'postgres'"""))]}


def migrate(store: Routed, tenants: int) -> Measures:
    start = time.perf_counter()
    applied = store.database.value(
        "SELECT count(*) FROM eventloom_router.migrate(%s, %s) WHERE outcome = 'applied'",
        [str(tenants), f"CREATE TABLE added_at_{tenants} (id bigint)"])
    if applied != tenants:
        raise HarnessError(f"the migration reached {applied} of {tenants} tenants")
    return {("Migration", "s"): [time.perf_counter() - start]}


def append_rate(bench: Bench, store: Routed, tenants: int) -> float:
    """A client's first call to a database connects, so it makes several rounds of them all."""
    appends = max(3 * tenants, 500 * bench.seconds)
    return Appends(CLIENTS, tenants).run(store, transactions=appends).rate


def run(bench: Bench) -> Iterator[Figure]:
    free = shutil.disk_usage(bench.server.directory).free
    sizes = [bench.scaled(size, minimum=least) for size, least in ((20, 2), (200, 4), (2000, 8))]
    sizes = [size for size in sizes if 1.5 * size * BYTES_A_DATABASE < free]
    figures: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(dict)
    with contextlib.ExitStack() as stack:
        stores = {kind: pooled(bench, stack, kind == "dedicated", sizes[-1])
                  for kind in ("shared", "dedicated")}
        for before, size in zip([0, *sizes], sizes):
            measures = {kind: grow(store, range(before, size)) for kind, store in stores.items()}
            rates = bench.interleave({kind: partial(append_rate, bench, store, size)
                                      for kind, store in stores.items()})
            for kind, store in stores.items():
                measures[kind] |= {("Appends", "appends/s"): rates[kind], **resources(store),
                                   **migrate(store, size)}
                for (name, unit), samples in measures[kind].items():
                    figures[f"{name}, {size:,} tenants", unit][kind] = samples
    for (name, unit), by_kind in figures.items():
        yield Figure(name, unit, by_kind)
