"""ALTER EXTENSION eventloom UPDATE from the last release, on 10 million events and on 10,000.

Each trial updates a copy of the store, in a session that has just connected, and commits.
"""

import dataclasses
import time
from functools import partial
from typing import Iterator

from harness import HarnessError, Server, release

from ..figures import Figure, at_most
from ..session import SETTINGS, Bench
from ..stores import Eventloom
from ..workloads import filled

VERSION = "SELECT extversion FROM pg_extension WHERE extname = 'eventloom'"


def milliseconds(template: Eventloom) -> float:
    database = template.clone().database
    conn = database.connect()
    start = time.perf_counter()
    conn.execute("ALTER EXTENSION eventloom UPDATE")
    seconds = time.perf_counter() - start
    if not template.database.value(VERSION) == release.VERSION != database.value(VERSION):
        raise HarnessError(f"the store was not updated from {release.VERSION}")
    database.drop()
    return 1000 * seconds


def run(bench: Bench) -> Iterator[Figure]:
    small = bench.scaled(10_000, minimum=100)
    large = bench.scaled(10_000_000, minimum=10 * small)
    with Server(release.install_release(), **SETTINGS) as server:
        # Later databases are copies of this one's template, so they have the release's schema.
        server.create_database().drop()
        release.install_checkout_over(server.installation)
        own = dataclasses.replace(bench, server=server)
        times = bench.interleave({
            f"{events:,} events": partial(milliseconds, filled(own, Eventloom, events))
            for events in (large, small)})
        if faults := server.take_faults():
            raise HarnessError("\n".join(faults))
    yield Figure(f"Update from {release.VERSION}", "ms", times,
                 [at_most(1.5, f"{small:,} events")])
