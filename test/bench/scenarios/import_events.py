"""import_events loads a table of history, against INSERT ... SELECT into the floor table.

The floor's versions and offsets are computed beforehand, and it stores no append ids either. JIT is
off: only the larger source's plan costs enough to load the compiler, which would pass for growth.
"""

import time
from functools import partial
from typing import Iterator, NamedTuple

from harness import HarnessError
from harness.memory import memory_growth

from ..figures import Figure, at_least, at_most
from ..session import Bench
from ..stores import EVENTLOOM, FLOOR, Eventloom, Floor, Store
from ..workloads import history_view

IMPORT = "SELECT eventloom.import_events('tenant0', 'source')"
INSERT = """INSERT INTO floor_events (tenant, stream, stream_version, tenant_offset, event_id, type,
                                      data, recorded_at)
            SELECT 'tenant0', stream, version, position, event_id, type, data, recorded_at
            FROM source ORDER BY position"""


class Trial(NamedTuple):
    rate: float
    megabytes: float


def with_source(store: Store, events: int) -> Store:
    store.create_tenants(["tenant0"])
    store.database.execute(f"""{history_view(events)};
        CREATE TABLE source AS
        SELECT *, rank() OVER (PARTITION BY stream ORDER BY position) AS version
        FROM history ORDER BY position;
        ALTER TABLE source ADD PRIMARY KEY (position)""")
    store.database.execute("VACUUM ANALYZE")
    return store


def trial(template: Store, statement: str, events: int) -> Trial:
    store = template.clone()
    conn = store.database.connect()
    conn.execute("SET jit = off")
    start = time.perf_counter()
    growth = memory_growth(conn.info.backend_pid, lambda: conn.execute(statement))
    seconds = time.perf_counter() - start
    if store.count() != events:
        raise HarnessError(f"{store.name} stored {store.count()} of {events} events")
    store.database.drop()
    return Trial(events / seconds, growth / 1e6)


def run(bench: Bench) -> Iterator[Figure]:
    events = bench.scaled(500_000, minimum=1000)
    ours = with_source(Eventloom(bench.server), events)
    floor = with_source(Floor(bench.server), events)
    large = with_source(Eventloom(bench.server), 4 * events)
    trials = bench.interleave({EVENTLOOM: partial(trial, ours, IMPORT, events),
                               FLOOR: partial(trial, floor, INSERT, events)})
    memory = {f"{4 * events:,} events": [trial(large, IMPORT, 4 * events).megabytes],
              f"{events:,} events": [each.megabytes for each in trials[EVENTLOOM]]}
    for store in (ours, floor, large):
        store.database.drop()
    yield Figure(f"Import of {events:,} events", "events/s",
                 {name: [each.rate for each in done] for name, done in trials.items()},
                 [at_least(0.7, FLOOR)])
    yield Figure("Import, growth of the backend", "MB", memory,
                 [at_most(1.5, f"{events:,} events")])
