"""Pages of the log, with and without the memory that read_log has the C library keep."""

import contextlib
from functools import partial
from typing import Iterator

from harness import Server, Variant, install

from ..figures import Figure, at_least
from ..pgbench import rates
from ..session import SETTINGS, Bench
from ..stores import Eventloom
from ..workloads import PAGE, filled, read_pages


def run(bench: Bench) -> Iterator[Figure]:
    events = bench.scaled(100_000, minimum=10 * PAGE)
    variant = install(Variant(cflags="-DEVENTLOOM_TEST_WITHOUT_KEPT_MEMORY"))
    with Server(variant, **SETTINGS) as server, contextlib.ExitStack() as stores:
        trials = {}
        for name, each in (("kept", bench.server), ("returned", server)):
            store = filled(Bench(each, bench.seconds, bench.repeats, bench.scale), Eventloom,
                           events, batch=4)
            stores.callback(store.database.drop)
            trials[name] = partial(read_pages, bench, store, events)
        yield Figure(f"Read the log in pages of {PAGE:,}, by what becomes of freed memory",
                     "pages/s", rates(bench.interleave(trials)), [at_least(1.05, "returned")])
