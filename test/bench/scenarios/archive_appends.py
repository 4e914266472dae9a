"""16 clients append a flight to a tenant that has an archive, or in which maintenance runs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Iterator

from psycopg.errors import QueryCanceled

from harness import HarnessError

from ..figures import Figure, at_least
from ..flights import CREDIT, FLOWN, Flights, flights, flown
from ..pgbench import Run, rates
from ..session import Bench
from ..workloads import Appends

PLAIN = "neither"
RULES = {"archiving": "SELECT eventloom.set_archiving('0')",
         "expiry": "SELECT eventloom.set_expiry('', max_age => '0')"}


def append(bench: Bench, store: Flights) -> Run:
    return Appends(event=(FLOWN, flights()[0])).run(store, seconds=bench.seconds)


def alone(bench: Bench, original: Flights) -> Run:
    store = original.clone()
    run = append(bench, store)
    store.database.drop()
    return run


def beside_maintenance(bench: Bench, original: Flights, rule: str, paces: list[float]) -> Run:
    """The rule covers new events too, so maintenance never runs out of work."""
    store = original.clone()
    store.database.execute(rule)
    stop = threading.Event()
    with store.database.connect() as conn, ThreadPoolExecutor(1) as pool:
        def maintain() -> None:
            while not stop.is_set():
                with suppress(QueryCanceled):
                    conn.execute("CALL eventloom.run_maintenance()")

        maintenance = pool.submit(maintain)
        try:
            run = append(bench, store)
        finally:
            stop.set()
            conn.cancel()
        maintenance.result()
    taken = store.count() - store.database.value("SELECT count(*) FROM eventloom.events")
    if taken == 0:
        raise HarnessError("maintenance took no event during the trial")
    paces.append(taken / bench.seconds)
    store.database.drop()
    return run


def run(bench: Bench) -> Iterator[Figure]:
    live = flown(bench, bench.scaled(100_000, minimum=2000))
    archived = live.clone()
    archived.archive(0.9)
    paces: dict[str, list[float]] = {name: [] for name in RULES}
    measured = rates(bench.interleave({
        PLAIN: partial(alone, bench, live),
        "archived": partial(alone, bench, archived),
        **{name: partial(beside_maintenance, bench, live, rule, paces[name])
           for name, rule in RULES.items()}}))
    for title, name, bound in (("with nine tenths of the log archived", "archived", 0.95),
                               ("while archiving runs", "archiving", 0.8),
                               ("while expiry runs", "expiry", 0.8)):
        yield Figure(f"Appends {title}", "appends/s",
                     {name: measured[name], PLAIN: measured[PLAIN]}, [at_least(bound, PLAIN)])
    yield Figure("Maintenance beside those appends", "events/s", paces, note=CREDIT)
    for store in (live, archived):
        store.database.drop()
