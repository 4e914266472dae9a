"""One client reads archived streams and retries archived appends, at two sizes of the archive.

A stream is an airport's day, so it is as long at either size. Each trial is one statement that
makes 1,000 calls, for flights drawn from the whole archive.
"""

import time
from functools import partial
from typing import Iterator

from harness import HarnessError

from ..figures import Figure, at_most
from ..flights import CREDIT, Flights, flown
from ..session import Bench

CALLS = 1000
PICKS = f"""CREATE TABLE picks AS SELECT * FROM history ORDER BY append_id LIMIT {CALLS};
            GRANT SELECT ON picks TO PUBLIC"""
# Each counts the calls that gave the flight which was picked.
LOOKUPS = {
    "Read an archived stream": """
        SELECT count(*) FROM picks p, eventloom.read_stream(p.stream) e
        WHERE e.append_id = p.append_id::text""",
    "Retry an archived append": """
        SELECT count(*) FROM picks p, eventloom.append(
            p.stream, 'any', p.append_id, jsonb_build_object('type', p.type, 'data', p.data)) e
        WHERE e.was_idempotent_replay""",
}


def microseconds(store: Flights, statement: str) -> float:
    with store.database.connect(store.user) as conn:
        conn.execute("SET eventloom.tenant = tenant0; SET jit = off")
        conn.execute("SELECT eventloom.head_offset()")    # loads the library
        started = time.perf_counter()
        found = conn.execute(statement).fetchone()
        elapsed = time.perf_counter() - started
    if found != (CALLS,):
        raise HarnessError(f"{found} of {CALLS} calls found their flight")
    return elapsed / CALLS * 1e6


def run(bench: Bench) -> Iterator[Figure]:
    # A session keeps its last segment unpacked, so a smaller archive would gain too much from that.
    small = bench.scaled(20_000, minimum=CALLS)
    stores = {f"{events:,} events": flown(bench, events) for events in (10 * small, small)}
    for store in stores.values():
        store.database.execute(PICKS)
        store.archive()
    for title, statement in LOOKUPS.items():
        times = bench.interleave({size: partial(microseconds, store, statement)
                                  for size, store in stores.items()})
        yield Figure(title, "µs", times, [at_most(2, f"{small:,} events")], note=CREDIT)
    for store in stores.values():
        store.database.drop()
