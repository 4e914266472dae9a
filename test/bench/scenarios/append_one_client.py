"""One client appends one event at a time.

Space is measured here because under contention PostgreSQL extends tables far ahead of their rows.
"""

from functools import partial
from typing import Iterator, NamedTuple

from ..figures import Figure
from ..pgbench import Run, p99s, rates
from ..session import Bench
from ..stores import ALL_STORES, Store
from ..workloads import Appends, fresh

BYTES = "SELECT pg_database_size(current_database()), (pg_current_wal_insert_lsn() - '0/0')::bigint"


class Trial(NamedTuple):
    run: Run
    disk: float
    wal: float


def trial(bench: Bench, kind: type[Store]) -> Trial:
    store = fresh(bench, kind)
    # The first change to each page after a checkpoint logs all of it, which would swamp the WAL.
    Appends(clients=1, batch=20).run(store, transactions=100)
    [(disk_before, wal_before)] = store.database.execute(BYTES)
    run = Appends(clients=1).run(store, seconds=bench.seconds)
    [(disk, wal)] = store.database.execute(BYTES)
    store.database.drop()
    events = run.transactions
    return Trial(run, (disk - disk_before) / events, (wal - wal_before) / events)


def run(bench: Bench) -> Iterator[Figure]:
    trials = bench.interleave({kind.name: partial(trial, bench, kind) for kind in ALL_STORES})
    runs = {name: [each.run for each in done] for name, done in trials.items()}
    yield Figure("One client", "appends/s", rates(runs))
    yield Figure("One client, p99 latency", "ms", p99s(runs))
    yield Figure("Disk, with indexes", "bytes/event",
                 {name: [each.disk for each in done] for name, done in trials.items()})
    yield Figure("WAL", "bytes/event",
                 {name: [each.wal for each in done] for name, done in trials.items()})
