"""The processor time of the launcher and a worker, once 5 projections have caught up with 10,000
tenants. It is read from /proc over 10 s a repeat.
"""

import time
from typing import Iterator

from harness import HarnessError, Server, wait_until

from ..figures import Figure, at_most
from ..session import SETTINGS, Bench, processor_seconds

SETUP = """
    SELECT eventloom.enable_multi_tenancy();
    SELECT count(eventloom.create_tenant(n::text)) FROM generate_series(1, {tenants}) n;
    SELECT count(*) FROM generate_series(1, {tenants}) n,
        eventloom.append(eventloom.set_tenant(n::text), 's', 0, NULL, '{{"type": "T"}}');
    CREATE FUNCTION ignore(e eventloom.envelope) RETURNS text RETURN e.type;
    SELECT eventloom.create_projection('p' || n, 1, 'ignore') FROM generate_series(1, 5) n"""
CAUGHT_UP = """SELECT FROM eventloom.checkpoints, pg_sleep(0.5)
               WHERE tenant_offset = 1 HAVING count(*) = %s"""
PROCESSES = "SELECT pid FROM pg_stat_activity WHERE backend_type LIKE 'eventloom%' ORDER BY 1"


def run(bench: Bench) -> Iterator[Figure]:
    tenants, seconds = bench.scaled(10_000), bench.scaled(10)
    with Server(**SETTINGS, shared_preload_libraries="eventloom") as server:
        database = server.create_database()
        database.execute(SETUP.format(tenants=tenants))
        conn = database.connect()
        wait_until(lambda: conn.execute(CAUGHT_UP, [5 * tenants]).rowcount, "the projections",
                   timeout=1800)
        pids = [pid for (pid,) in conn.execute(PROCESSES)]

        def trial() -> float:
            before = processor_seconds(pids)
            time.sleep(seconds)
            return 100 * (processor_seconds(pids) - before) / seconds

        samples = bench.interleave({"launcher and worker": trial})
        if len(pids) != 2 or pids != [pid for (pid,) in conn.execute(PROCESSES)]:
            raise HarnessError("the launcher and one worker did not run throughout")
    yield Figure(f"Idle worker, {tenants:,} tenants", "% of a core", samples, [at_most(2)])
