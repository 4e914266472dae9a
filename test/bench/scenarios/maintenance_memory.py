"""How far run_maintenance's private memory grows over 10 million flights, and over 1 million.

It removes the streams of some airports, archives the rest, and removes more from the archive.
"""

from typing import Iterator

from harness import HarnessError
from harness.memory import memory_growth

from ..figures import Figure, at_most
from ..flights import BY_AIRPORT_AND_DAY, CREDIT, Flights
from ..session import Bench

# Each step's rule, and what it must have made true.
STEPS = {
    "expiry": ("SELECT eventloom.set_expiry('D', max_age => '0')",
               "SELECT NOT EXISTS (SELECT FROM eventloom.events WHERE stream LIKE 'D%')"),
    "archiving": ("SELECT eventloom.set_archiving('0')",
                  "SELECT NOT EXISTS (SELECT FROM eventloom.events)"),
    "expiry in the archive": (
        "SELECT eventloom.set_expiry('S', max_age => '0')",
        "SELECT bool_and(stream NOT LIKE 'S%') FROM eventloom.archived_streams"),
}


def measure(bench: Bench, events: int) -> dict[str, float]:
    """Each step's growth in megabytes."""
    store = Flights(bench.server)
    store.create_tenants(["tenant0"])
    store.define_history(events, BY_AIRPORT_AND_DAY)
    store.database.execute("""
        CREATE VIEW source AS SELECT position, stream, type, data FROM history;
        SELECT eventloom.import_events('tenant0', 'source')""")
    measured = {}
    for step, (rule, is_done) in STEPS.items():
        store.database.execute(rule)
        with store.database.connect() as conn:
            growth = memory_growth(conn.info.backend_pid,
                                   lambda: conn.execute("CALL eventloom.run_maintenance()"))
            measured[step] = growth / 1e6
        if not store.database.value(is_done):
            raise HarnessError(f"{step} left events behind")
    store.database.drop()
    return measured


def run(bench: Bench) -> Iterator[Figure]:
    small = bench.scaled(1_000_000, minimum=1000)
    sizes = {f"{events:,} events": measure(bench, events) for events in (10 * small, small)}
    for step in STEPS:
        yield Figure(f"Memory of {step}", "MB",
                     {size: [steps[step]] for size, steps in sizes.items()},
                     [at_most(1.5, f"{small:,} events")], note=CREDIT)
