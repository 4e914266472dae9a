"""16 clients append to one tenant while another connection holds a snapshot, as pg_dump does.

Two stores take the same load for 30 s, one of them under the snapshot. Then both are measured, with
the snapshot still held. It holds back the removal of dead rows in its own database only.
"""

from functools import partial
from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import rates
from ..session import Bench
from ..workloads import Appends, fresh


def run(bench: Bench) -> Iterator[Figure]:
    age = bench.scaled(30)
    free, held = fresh(bench), fresh(bench)
    load = Appends()
    load.run(free, seconds=age)
    with held.database.connect() as holder:
        holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        holder.execute("SELECT count(*) FROM eventloom.events")
        load.run(held, seconds=age)
        runs = bench.interleave({"snapshot held": partial(load.run, held, seconds=bench.seconds),
                                 "no snapshot": partial(load.run, free, seconds=bench.seconds)})
    free.database.drop()
    held.database.drop()
    yield Figure(f"One tenant, a snapshot held for {age} s", "appends/s", rates(runs),
                 [at_least(0.8, "no snapshot")])
