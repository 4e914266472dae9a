"""16 clients append to one tenant while every WAL flush takes 1 ms longer, as on network disks."""

from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import p99s, rates
from ..session import Bench
from ..stores import ALL_STORES, EMMETT, FLOOR, MESSAGE_DB
from ..workloads import Appends, compare_appends, group_commit_trial


def run(bench: Bench) -> Iterator[Figure]:
    load = Appends()
    with bench.slow_flushes(0.001):
        runs = compare_appends(bench, ALL_STORES, load, group_commit_trial(bench, load, "off"))
    yield Figure("One tenant, 1 ms added to each flush", "appends/s", rates(runs),
                 [at_least(8, MESSAGE_DB), at_least(1, EMMETT), at_least(0.9, FLOOR)], charted=True)
    yield Figure("One tenant, 1 ms added to each flush, p99 latency", "ms", p99s(runs))
