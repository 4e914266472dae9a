"""The loads that scenarios put on a store.

Every store gets the same pgbench script around its own statement, and every load checks that the
work it reports was done.
"""

import functools
import json
from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, Mapping

from harness import HarnessError

from .pgbench import Run, pgbench
from .session import Bench
from .stores import Eventloom, ReadableStore, S, Store

CLIENTS = 16
STREAM_LENGTH = 20
PAGE = 1000
STARTING_EVENTS = 20_000

EVENT_TYPE = "ItemAdded"
PAYLOAD = {"order_id": "7f3c9a52-1d4e-4b8a-9c60-2e5f8d7a1b34", "sku": "KB-2041-GRAPHITE",
           "quantity": 2, "unit_price": 4950, "currency": "EUR", "warehouse": "rotterdam-2"}


def payload_variables(event_type: str, data: object, batch: int = 1) -> dict[str, object]:
    """The variables that carry a payload into Store.append()."""
    compact = functools.partial(json.dumps, separators=(",", ":"))
    return {"type": event_type, "data": compact(data),
            "events": compact([{"type": event_type, "data": data}] * batch)}


@dataclass(frozen=True)
class Appends:
    """Each client writes its own streams to STREAM_LENGTH events, always at the exact version.

    It visits the tenants in an order of its own. Stream names are scattered, as ids are.
    """

    clients: int = CLIENTS
    tenants: int = 1
    batch: int = 1
    transaction: str = "{append};"    # the SQL around the store's statement
    event: tuple[str, object] = (EVENT_TYPE, PAYLOAD)

    def script(self, store: Store) -> str:
        appends = max(1, STREAM_LENGTH // self.batch)
        return f"""
            \\set tenant permute(:n % {self.tenants}, {self.tenants}, :client_id)
            \\set turn :n / {self.tenants}
            \\set stream abs(hash(:first + :turn / {appends} * {self.clients} + :client_id, 0))
            \\set expected :turn % {appends} * {self.batch}
            \\set id :first + (:n * {self.clients} + :client_id) * {self.batch}
            \\set n :n + 1
            {self.transaction.replace("{append}", store.append(self.batch))}"""

    def run(self, store: Store, *, seconds: int = 0, transactions: int = 0) -> Run:
        variables = payload_variables(*self.event, self.batch)
        variables.update(n=0, first=store.loads * 10**10)
        store.loads += 1
        before = store.count()
        run = pgbench(store.database, store.user, self.script(store), self.clients,
                      seconds=seconds, transactions=transactions, variables=variables)
        written = store.count() - before
        if written != run.transactions * self.batch:
            raise HarnessError(f"{store.name} stored {written} events in {run.transactions} "
                               f"appends of {self.batch}")
        return run


def filled(bench: Bench, kind: type[S], events: int, tenants: int = 1,
           batch: int = STREAM_LENGTH) -> S:
    """A new store with at least this many events, in whole streams, put in by its own append."""
    store = kind(bench.server)
    store.create_tenants(f"tenant{number}" for number in range(tenants))
    clients = 4 if tenants * 4 * STREAM_LENGTH <= events else 1
    streams_each = -(-events // (STREAM_LENGTH * clients * tenants))
    store.configure("synchronous_commit", "off")
    Appends(clients, tenants, batch).run(
        store, transactions=streams_each * tenants * STREAM_LENGTH // batch)
    store.configure("synchronous_commit", "on")
    store.database.execute("VACUUM ANALYZE")
    return store


def history_view(events: int) -> str:
    """Creates the view `history`, a source for import_events: 100 streams open at any time."""
    return f"""CREATE VIEW history AS
        SELECT i AS position, '{EVENT_TYPE}' AS type, '{json.dumps(PAYLOAD)}'::jsonb AS data,
            'old-' || hashint8extended(i / {100 * STREAM_LENGTH} * 100 + i % 100, 0) AS stream,
            md5(i::text)::uuid AS event_id, now() AS recorded_at
        FROM generate_series(1::bigint, {events}) i"""


@functools.cache
def _starting_point(bench: Bench, kind: type[Store], tenants: int) -> Store:
    return filled(bench, kind, STARTING_EVENTS, tenants)


def fresh(bench: Bench, kind: type[Store] = Eventloom, tenants: int = 1) -> Store:
    """A store at the common starting size, large enough for the planner to choose its indexes."""
    return _starting_point(bench, kind, tenants).clone()


def append_trial(bench: Bench, kind: type[Store], load: Appends,
                 prepare: Callable[[Store], object] = lambda store: None) -> Callable[[], Run]:
    """A trial for Bench.interleave(): the load on a fresh store, after prepare(store)."""
    _starting_point(bench, kind, load.tenants)

    def trial() -> Run:
        store = fresh(bench, kind, load.tenants)
        prepare(store)
        run = load.run(store, seconds=bench.seconds)
        store.database.drop()
        return run

    return trial


def group_commit_trial(bench: Bench, load: Appends, mode: str) -> dict[str, Callable[[], Run]]:
    return {f"group_commit = {mode}": append_trial(
        bench, Eventloom, load, lambda store: store.configure("eventloom.group_commit", mode))}


def compare_appends(bench: Bench, kinds: Iterable[type[Store]], load: Appends,
                    more: Mapping[str, Callable[[], Run]] | None = None) -> dict[str, list[Run]]:
    trials = {kind.name: append_trial(bench, kind, load) for kind in kinds}
    return bench.interleave({**trials, **(more or {})})


def read_streams(bench: Bench, store: ReadableStore, events: int) -> Run:
    """Read whole streams at random from a store that filled() gave this many in one tenant."""
    choice = f"\\set stream abs(hash(random(0, {events // STREAM_LENGTH - 1}), 0))"
    return _read(bench, store, choice, store.read_stream(), STREAM_LENGTH)


def read_pages(bench: Bench, store: ReadableStore, events: int) -> Run:
    """Read pages of the log at random from such a store."""
    choice = f"\\set after random(0, {events - PAGE})"
    return _read(bench, store, choice, store.read_log(PAGE), PAGE)


def compare_reads(bench: Bench, prepare: Callable[[Store], object], names: tuple[str, str]
                  ) -> Iterator[tuple[str, str, dict[str, list[Run]]]]:
    """The title, unit and runs of both kinds of read: in a store after prepare(), and in a copy."""
    events = bench.scaled(100_000, minimum=10 * PAGE)
    original = filled(bench, Eventloom, events, batch=4)
    stores = {name: original.clone() for name in names}
    original.database.drop()
    prepare(stores[names[0]])
    for title, unit, read in ((f"Read a stream of {STREAM_LENGTH} events", "reads/s", read_streams),
                              (f"Read the log in pages of {PAGE:,}", "pages/s", read_pages)):
        yield title, unit, bench.interleave(
            {name: functools.partial(read, bench, store, events) for name, store in stores.items()})
    for store in stores.values():
        store.database.drop()


def _read(bench: Bench, store: Store, choice: str, query: str, rows: int) -> Run:
    # pgbench ignores rows, so a few untimed reads divide by zero unless they return all of them.
    pgbench(store.database, store.user,
            f"{choice}\nSELECT 1 / (count(*) = {rows})::int FROM ({query}) page;",
            clients=1, transactions=20, variables={"tenant": 0})
    return pgbench(store.database, store.user, f"{choice}\n{query};", CLIENTS,
                   seconds=bench.seconds, variables={"tenant": 0})
