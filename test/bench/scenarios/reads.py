"""16 clients read whole streams, then pages of the log, at random from one tenant's events."""

from functools import partial
from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import rates
from ..session import Bench
from ..stores import EMMETT, MESSAGE_DB, Emmett, Eventloom, MessageDB, ReadableStore
from ..workloads import PAGE, STREAM_LENGTH, filled, read_pages, read_streams

KINDS: tuple[type[ReadableStore], ...] = (Eventloom, MessageDB, Emmett)


def run(bench: Bench) -> Iterator[Figure]:
    events = bench.scaled(100_000, minimum=10 * PAGE)
    # Several appends to each stream, so that its rows lie among those of others.
    stores = [filled(bench, kind, events, batch=4) for kind in KINDS]
    for store in stores:
        store.prepare_for_reads()

    runs = bench.interleave({s.name: partial(read_streams, bench, s, events) for s in stores})
    yield Figure(f"Read a stream of {STREAM_LENGTH} events", "reads/s", rates(runs),
                 [at_least(1.5, MESSAGE_DB), at_least(1.1, EMMETT)], charted=True)
    runs = bench.interleave({s.name: partial(read_pages, bench, s, events) for s in stores})
    yield Figure(f"Read the log in pages of {PAGE:,}", "pages/s", rates(runs),
                 [at_least(1.3, MESSAGE_DB)], charted=True,
                 note="Emmett ships no index for this, so it is given one on global_position and "
                      "its query is ordered by that alone.")
    for store in stores:
        store.database.drop()
