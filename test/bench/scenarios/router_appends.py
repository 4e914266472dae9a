"""16 clients append to a shard's 100 tenants, through a router on another server or directly.

Every hop is a Unix socket, as in the other scenarios.
"""

from functools import partial
from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import rates
from ..routed import Routed, new_fleet
from ..session import Bench
from ..stores import Eventloom
from ..workloads import Appends

TENANTS = 100


def run(bench: Bench) -> Iterator[Figure]:
    with new_fleet(bench) as fleet:
        shard = fleet.add_shard("shard", "target")
        routed = Routed(fleet)
        routed.create_tenants(f"tenant{number}" for number in range(TENANTS))
        direct = Eventloom(shard.server)
        direct.database, direct.loads = shard, 1000
        trials = {name: partial(Appends(tenants=TENANTS).run, store, seconds=bench.seconds)
                  for name, store in (("routed", routed), ("direct", direct))}
        for warm_up in trials.values():
            warm_up()
        yield Figure("Routed appends", "appends/s", rates(bench.interleave(trials)),
                     [at_least(0.4, "direct")])
