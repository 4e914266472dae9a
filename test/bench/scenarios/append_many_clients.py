"""64 clients, then 200, append one event at a time to one tenant."""

from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import p99s, rates
from ..session import Bench
from ..stores import FLOOR, Eventloom, Floor
from ..workloads import Appends, compare_appends


def run(bench: Bench) -> Iterator[Figure]:
    for clients, target in ((64, 0.75), (200, 0.6)):
        runs = compare_appends(bench, [Eventloom, Floor], Appends(clients=clients))
        name = f"One tenant, {clients} clients"
        yield Figure(name, "appends/s", rates(runs), [at_least(target, FLOOR)])
        yield Figure(f"{name}, p99 latency", "ms", p99s(runs))
