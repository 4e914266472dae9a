"""20, 200 and as many tenants as fit in 10 GB, each in a dedicated database or all in one shard.

Each kind has a server. 4 clients append to every tenant in turn, through the router and PgBouncer,
which keeps one connection to each dedicated database and 4 to the shard. The servers are measured
after that. The 10 GB are for all three servers, with their WAL.
"""

import contextlib
import os
import shutil
import time
from collections import defaultdict
from functools import partial
from typing import Iterator

from harness import HarnessError, PgBouncer, Server
from harness.fleet import SERVICE
from harness.memory import private_memory

from ..figures import Figure
from ..routed import Routed, new_fleet
from ..session import Bench
from ..workloads import Appends

CLIENTS = 4
DISK_BYTES = 10e9
WAL_MEGABYTES = 256    # for each target; CREATE DATABASE logs all that it copies

Measures = dict[tuple[str, str], list[float]]


def pooled(bench: Bench, stack: contextlib.ExitStack, dedicated: bool, tenants: int) -> Routed:
    fleet = stack.enter_context(new_fleet(
        bench, max_connections=tenants + 100, min_wal_size="32MB",
        max_wal_size=f"{WAL_MEGABYTES}MB"))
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


def disk_used(server: Server) -> int:
    used = 0
    for path in server.data.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            used += path.stat().st_blocks * 512
    return used


def sizes(bench: Bench, stores: dict[str, Routed], most: int) -> Iterator[int]:
    """The last is worked out from what the databases take after the steps before it."""
    small, medium = bench.scaled(20, minimum=2), bench.scaled(200, minimum=4)
    yield small
    yield medium

    targets = [store.fleet.targets["target"] for store in stores.values()]
    servers = [bench.server, *targets]
    used = sum(map(disk_used, servers))
    # The servers may pass max_wal_size, and the last step adds events and a table to each database.
    room = min(DISK_BYTES - used, shutil.disk_usage(bench.server.directory).free)
    room -= 2e6 * WAL_MEGABYTES * len(targets)
    each = 1.1e6 * resources(stores["dedicated"])["Disk", "MB"][0] / medium
    large = min(most, bench.scaled(medium + int(room / each), minimum=8))
    if 0 < (large - medium) * each <= room:
        yield large
    if (used := sum(map(disk_used, servers))) > DISK_BYTES:
        raise HarnessError(f"the servers have taken {used / 1e9:.1f} GB")


def run(bench: Bench) -> Iterator[Figure]:
    empty = bench.server.postgres.value("SELECT pg_database_size('template1')")
    most = bench.scaled(int(DISK_BYTES / empty), minimum=8)
    figures: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(dict)
    with contextlib.ExitStack() as stack:
        stores = {kind: pooled(bench, stack, kind == "dedicated", most)
                  for kind in ("shared", "dedicated")}
        before = 0
        for size in sizes(bench, stores, most):
            measures = {kind: grow(store, range(before, size)) for kind, store in stores.items()}
            rates = bench.interleave({kind: partial(append_rate, bench, store, size)
                                      for kind, store in stores.items()})
            for kind, store in stores.items():
                measures[kind] |= {("Appends", "appends/s"): rates[kind], **resources(store),
                                   **migrate(store, size)}
                for (name, unit), samples in measures[kind].items():
                    figures[f"{name}, {size:,} tenants", unit][kind] = samples
            before = size
    for (name, unit), by_kind in figures.items():
        yield Figure(name, unit, by_kind)
