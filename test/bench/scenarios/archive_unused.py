"""16 clients use a store without rules or an archive, and one of 0.1.0, which had neither."""

import dataclasses
from functools import partial
from typing import Callable, Iterator

from harness import HarnessError, Server, release

from ..figures import Figure, at_least
from ..flights import CREDIT, FLOWN, Flights, flights, flown
from ..pgbench import Run, pgbench, rates
from ..session import SETTINGS, Bench
from ..workloads import CLIENTS, PAGE, STREAM_LENGTH, Appends, read_pages

# Consecutive flights share a stream, which pgbench can name by its number.
STREAMS = f"'order-' || (position - 1) / {STREAM_LENGTH}"


def read_streams(bench: Bench, store: Flights, events: int) -> Run:
    script = f"""\\set stream random(0, {events // STREAM_LENGTH - 1})
                 SELECT 1 / (count(*) = {STREAM_LENGTH})::int FROM ({store.read_stream()}) s;"""
    return pgbench(store.database, store.user, script, CLIENTS, seconds=bench.seconds,
                   variables={"tenant": 0})


def append(bench: Bench, original: Flights, events: int) -> Run:
    store = original.clone()
    run = Appends(event=(FLOWN, flights()[0])).run(store, seconds=bench.seconds)
    store.database.drop()
    return run


LOADS: dict[tuple[str, str], Callable[[Bench, Flights, int], Run]] = {
    ("Stream reads", "reads/s"): read_streams,
    ("Log reads", "pages/s"): read_pages,
    ("Appends", "appends/s"): append,
}


def run(bench: Bench) -> Iterator[Figure]:
    events = bench.scaled(20_000, minimum=2 * PAGE)
    # Both servers are new, as the benchmark's own has the advantage of a warm start.
    with Server(**SETTINGS) as new, Server(release.install_release(), **SETTINGS) as old:
        stores = {}
        for name, server in (("now", new), (release.VERSION, old)):
            own = dataclasses.replace(bench, server=server)
            own.warm_up()
            stores[name] = flown(own, events, STREAMS)
        for (title, unit), load in LOADS.items():
            runs = bench.interleave({name: partial(load, bench, store, events)
                                     for name, store in stores.items()})
            yield Figure(f"{title} with neither feature in use", unit, rates(runs),
                         [at_least(0.95, release.VERSION)], note=CREDIT)
        if faults := new.take_faults() + old.take_faults():
            raise HarnessError("\n".join(faults))
