"""16 clients append one event at a time to their own streams in one tenant."""

from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import p99s, rates
from ..session import Bench
from ..stores import ALL_STORES, EMMETT, FLOOR, MESSAGE_DB
from ..workloads import Appends, compare_appends, group_commit_trial


def run(bench: Bench) -> Iterator[Figure]:
    load = Appends()
    runs = compare_appends(bench, ALL_STORES, load, group_commit_trial(bench, load, "off"))
    yield Figure("One tenant", "appends/s", rates(runs),
                 [at_least(3, MESSAGE_DB), at_least(1.1, EMMETT), at_least(0.85, FLOOR)],
                 charted=True)
    yield Figure("One tenant, p99 latency", "ms", p99s(runs))
