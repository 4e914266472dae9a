"""64 clients append one event at a time to one tenant."""

from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import p99s, rates
from ..session import Bench
from ..stores import FLOOR, Eventloom, Floor
from ..workloads import Appends, compare_appends


def run(bench: Bench) -> Iterator[Figure]:
    runs = compare_appends(bench, [Eventloom, Floor], Appends(clients=64))
    yield Figure("One tenant, 64 clients", "appends/s", rates(runs), [at_least(0.85, FLOOR)])
    yield Figure("One tenant, 64 clients, p99 latency", "ms", p99s(runs))
