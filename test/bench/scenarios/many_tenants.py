"""100,000 tenants are created in one statement. Then 16 clients append to all of them, or to 100.

Both stores hold as many events to begin with, and take one unmeasured trial first.
"""

import time
from functools import partial
from typing import Iterator

from ..figures import Figure, at_least, at_most
from ..pgbench import rates
from ..session import Bench
from ..stores import EVENTLOOM, FLOOR, Eventloom
from ..workloads import STREAM_LENGTH, Appends, filled

STATEMENTS = {
    EVENTLOOM: "SELECT count(eventloom.create_tenant('tenant' || n)) FROM generate_series(1, %s) n",
    FLOOR: "INSERT INTO plain SELECT 'tenant' || n, 'active' FROM generate_series(1, %s) n",
}


def create(bench: Bench, statement: str, tenants: int) -> float:
    database = Eventloom(bench.server).database
    database.execute("CREATE TABLE plain (LIKE eventloom.tenants INCLUDING ALL)")
    conn = database.connect()
    start = time.perf_counter()
    conn.execute(statement, [tenants])
    seconds = time.perf_counter() - start
    database.drop()
    return seconds


def run(bench: Bench) -> Iterator[Figure]:
    many = bench.scaled(100_000, minimum=200)
    yield Figure(f"Create {many:,} tenants", "s",
                 bench.interleave({name: partial(create, bench, statement, many)
                                   for name, statement in STATEMENTS.items()}),
                 [at_most(10, FLOOR)])

    stores = {tenants: filled(bench, Eventloom, many * STREAM_LENGTH, tenants)
              for tenants in (many, 100)}
    trials = {f"{tenants:,} tenants": partial(Appends(tenants=tenants).run, store,
                                              seconds=bench.seconds)
              for tenants, store in stores.items()}
    for warm_up in trials.values():
        warm_up()
    yield Figure("Append as tenants multiply", "appends/s", rates(bench.interleave(trials)),
                 [at_least(0.7, "100 tenants")])
    for store in stores.values():
        store.database.drop()
