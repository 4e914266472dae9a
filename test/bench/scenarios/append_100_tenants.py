"""16 clients append one event at a time, each to another of 100 tenants every time."""

from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import rates
from ..session import Bench
from ..stores import ALL_STORES, EMMETT, FLOOR, MESSAGE_DB
from ..workloads import Appends, compare_appends


def run(bench: Bench) -> Iterator[Figure]:
    runs = compare_appends(bench, ALL_STORES, Appends(tenants=100))
    yield Figure("100 tenants", "appends/s", rates(runs),
                 [at_least(1.4, MESSAGE_DB), at_least(1.4, EMMETT), at_least(0.85, FLOOR)],
                 charted=True)
