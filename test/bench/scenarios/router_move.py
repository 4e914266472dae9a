"""A tenant of 1 million events, or of 100,000, moves to a new database on another server.

An inline read model has a row for each event, and one client appends through the router all the
while. A move's time is that of the whole CALL. The bare subscription copies the same rows under the
same load, into the same tables of a database that exists already, until all tables are ready. The
pause is the client's: from the last append acknowledged by the source to the first by the target.
"""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Iterator, NamedTuple

from psycopg import sql

from harness import Database, HarnessError, Server, wait_until
from harness.fleet import Fleet, as_owner, target_server

from ..figures import Figure, at_least, at_most
from ..routed import new_fleet
from ..session import SETTINGS, Bench
from ..workloads import history_view

APPEND = """SELECT tenant_offset FROM eventloom_router.append('s', 'any', NULL, '{"type": "T"}')"""

READ_MODEL = as_owner("""
    CREATE TABLE items (tenant text, position bigint, stream text, sku text, quantity int,
                        PRIMARY KEY (tenant, position));
    SELECT eventloom.protect_table('items');
    CREATE FUNCTION add_item(e eventloom.envelope) RETURNS void BEGIN ATOMIC
        INSERT INTO items VALUES (e.tenant, e.tenant_offset, e.stream, e.data ->> 'sku',
                                  (e.data ->> 'quantity')::int);
    END;
    SELECT eventloom.create_projection('items', 1, 'add_item', 'inline')""")

PUBLISHED = ("eventloom.events", "eventloom.event_tags", "eventloom.imported_positions",
             "eventloom.snapshots", "eventloom.checkpoints", "items")

BARE = "bare subscription"


class Copy(NamedTuple):
    seconds: float
    events: int                 # at its start
    pause: float = 0            # milliseconds
    longest_append: float = 0   # milliseconds


@contextlib.contextmanager
def appending(fleet: Fleet, tenant: str) -> Iterator[dict[int, float]]:
    """Yields the time at which each offset was acknowledged, from before the block to after it."""
    acknowledged: dict[int, float] = {}
    stop = threading.Event()

    def write() -> None:
        with fleet.client(tenant) as conn:
            for expected in itertools.count(conn.execute(APPEND).fetchall()[0][0] + 1):
                is_last = stop.wait(0.005)
                if conn.execute(APPEND).fetchall() != [(expected,)]:
                    raise HarnessError("an append was lost or doubled")
                acknowledged[expected] = time.perf_counter()
                if is_last:
                    break

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            wait_until(lambda: acknowledged or writer.done(), "the first append")
            yield acknowledged
        finally:
            stop.set()
        writer.result()


def count(db: Database) -> int:
    """The events of the database's one tenant, each of which must have its row."""
    [(events, rows)] = db.execute(
        "SELECT (SELECT count(*) FROM eventloom.events), (SELECT count(*) FROM items)")
    if events != rows:
        raise HarnessError(f"{db.name} has {events} events and {rows} rows of the read model")
    return int(events)


def prepare(fleet: Fleet, tenant: str) -> tuple[Database, str, Server]:
    """The tenant's database and the other server, with no work left over from the last trial."""
    source = fleet.database_of(tenant)
    source.execute("VACUUM ANALYZE")
    for server in fleet.targets.values():
        server.postgres.execute("CHECKPOINT")
    [(name, other)] = [each for each in fleet.targets.items() if each[1] is not source.server]
    return source, name, other


def move(fleet: Fleet, tenant: str) -> Copy:
    source, server, _ = prepare(fleet, tenant)
    events = count(source)
    with appending(fleet, tenant) as acknowledged:
        start = time.perf_counter()
        fleet.admin.execute("CALL eventloom_router.move_tenant(%s, server => %s)", [tenant, server])
        seconds = time.perf_counter() - start
    if count(fleet.database_of(tenant)) != max(acknowledged):
        raise HarnessError("the target lacks events")
    last = count(source)
    fleet.admin.execute("CALL eventloom_router.delete_old_copies(%s)", [tenant])
    longest = max(later - earlier for earlier, later in itertools.pairwise(acknowledged.values()))
    return Copy(seconds, events, 1000 * (acknowledged[last + 1] - acknowledged[last]),
                1000 * longest)


def subscribe(fleet: Fleet, tenant: str) -> Copy:
    source, _, server = prepare(fleet, tenant)
    events = count(source)
    target = server.create_database()
    target.execute(f"SELECT eventloom.enable_multi_tenancy(); {READ_MODEL}")
    tables = ", ".join(f"{table} WHERE (tenant = '{tenant}')" for table in PUBLISHED)
    with appending(fleet, tenant), target.connect() as conn:
        start = time.perf_counter()
        source.execute(f"CREATE PUBLICATION bare FOR TABLE {tables}")
        conn.execute(sql.SQL("CREATE SUBSCRIPTION bare CONNECTION {} PUBLICATION bare")
                     .format(source.conninfo()))
        wait_until(lambda: not conn.execute(
            "SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r'").rowcount,
            "the subscription's tables", timeout=3600)
        seconds = time.perf_counter() - start
    if count(target) < events:
        raise HarnessError("the subscriber lacks events")
    target.execute("DROP SUBSCRIPTION bare")
    source.execute("DROP PUBLICATION bare")
    target.drop()
    return Copy(seconds, events)


def run(bench: Bench) -> Iterator[Figure]:
    events = bench.scaled(100_000, minimum=1000)
    sizes = {f"{size:,} events": size for size in (10 * events, events)}
    large, small = sizes
    with new_fleet(bench) as fleet, target_server(**SETTINGS) as other:
        fleet.add_server("other", other)
        fleet.router.execute("SELECT eventloom_router.migrate('items', %s)", [READ_MODEL])
        for size in sizes.values():
            fleet.provision_tenant(str(size), "target").execute(
                f"{history_view(size)}; SELECT eventloom.import_events('{size}', 'history')")
        copies = bench.interleave({
            **{name: partial(move, fleet, str(size)) for name, size in sizes.items()},
            BARE: partial(subscribe, fleet, str(sizes[large]))})

    def rates(name: str) -> list[float]:
        return [copy.events / copy.seconds for copy in copies[name]]

    def of_moves(field: str) -> dict[str, list[float]]:
        return {name: [getattr(copy, field) for copy in copies[name]] for name in sizes}

    yield Figure(f"Copying {large} and their rows", "events/s",
                 {"move_tenant": rates(large), BARE: rates(BARE)}, [at_least(0.7, BARE)])
    yield Figure("Write pause in a move", "ms", of_moves("pause"), [at_most(1.5, small)])
    yield Figure("Longest wait for an append during a move", "ms", of_moves("longest_append"))
    yield Figure("Length of a move", "s", of_moves("seconds"))
