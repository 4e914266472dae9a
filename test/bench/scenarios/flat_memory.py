"""How far a backend's private memory grows over 10 million events, and over 1 million.

One tenant is imported with import_events, projected, exported into a table and imported again.
"""

from typing import Iterator

from harness import HarnessError
from harness.memory import memory_growth

from ..figures import Figure, at_most
from ..session import Bench
from ..stores import Eventloom
from ..workloads import history_view

SETUP = """
    CREATE UNLOGGED TABLE records (record jsonb);
    CREATE FUNCTION inspect(e eventloom.envelope) RETURNS text
        LANGUAGE plpgsql AS 'BEGIN RETURN e.data ->> ''sku''; END';
    SELECT eventloom.create_projection('inspect', 1, 'inspect')"""
STEPS = {
    "import_events": "SELECT eventloom.import_events('tenant0', 'history')",
    "run_projections": "CALL eventloom.run_projections()",
    "export_tenant": "INSERT INTO records SELECT eventloom.export_tenant('tenant0')",
    "import_tenant": "SELECT eventloom.import_tenant('copy', 'records')",
}


def measure(bench: Bench, events: int) -> dict[str, float]:
    """Each step's growth in megabytes."""
    store = Eventloom(bench.server)
    store.create_tenants(["tenant0"])
    store.database.execute(f"{history_view(events)}; {SETUP}")
    measured = {}
    for step, statement in STEPS.items():
        with store.database.connect() as conn:
            growth = memory_growth(conn.info.backend_pid, lambda: conn.execute(statement))
            measured[step] = growth / 1e6
    if store.database.execute("SELECT tenant_offset FROM eventloom.checkpoints") != [(events,)] * 2:
        raise HarnessError("the projection, or its copy, did not reach the head")
    store.database.drop()
    return measured


def run(bench: Bench) -> Iterator[Figure]:
    small = bench.scaled(1_000_000, minimum=1000)
    sizes = {f"{events:,} events": measure(bench, events) for events in (10 * small, small)}
    for step in STEPS:
        yield Figure(f"Memory of {step}", "MB",
                     {size: [steps[step]] for size, steps in sizes.items()},
                     [at_most(1.5, f"{small:,} events")])
