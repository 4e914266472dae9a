"""16 clients append to and read from one tenant that holds 10 million events, or 1 million."""

from functools import partial
from typing import Callable, Iterator

from ..figures import Figure, at_least
from ..pgbench import Run, rates
from ..session import Bench
from ..stores import Eventloom
from ..workloads import PAGE, Appends, filled, read_pages, read_streams


def append(bench: Bench, store: Eventloom, events: int) -> Run:
    return Appends().run(store, seconds=bench.seconds)


LOADS: dict[tuple[str, str], Callable[[Bench, Eventloom, int], Run]] = {
    ("Read a stream", "reads/s"): read_streams,
    ("Read the log", "pages/s"): read_pages,
    ("Append", "appends/s"): append,
}


def run(bench: Bench) -> Iterator[Figure]:
    small = bench.scaled(1_000_000, minimum=10 * PAGE)
    stores = {events: filled(bench, Eventloom, events) for events in (10 * small, small)}
    bench.server.postgres.execute("CHECKPOINT")
    for (name, unit), load in LOADS.items():
        trials = {f"{events:,} events": partial(load, bench, store, events)
                  for events, store in stores.items()}
        for warm_up in trials.values():
            warm_up()
        yield Figure(f"{name} as the store grows", unit, rates(bench.interleave(trials)),
                     [at_least(0.8, f"{small:,} events")])
    for store in stores.values():
        store.database.drop()
