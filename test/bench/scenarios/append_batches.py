"""16 clients append 10 events at a time to one tenant."""

from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import rates
from ..session import Bench
from ..stores import ALL_STORES, EMMETT, MESSAGE_DB
from ..workloads import Appends, compare_appends


def run(bench: Bench) -> Iterator[Figure]:
    runs = compare_appends(bench, ALL_STORES, Appends(batch=10))
    yield Figure("One tenant, 10 events an append", "appends/s", rates(runs),
                 [at_least(4, MESSAGE_DB), at_least(1, EMMETT)], charted=True,
                 note="Message DB has no batch call, so it makes 10 calls in one statement.")
