"""16 clients read pages of the log, from random offsets, in the archive and in the live table."""

from functools import partial
from typing import Iterator

from harness import HarnessError

from ..figures import Figure, at_least, at_most
from ..flights import CREDIT, Flights, flown
from ..pgbench import rates
from ..session import Bench
from ..workloads import PAGE, read_pages

TENANTS = 20


def buffers_of_a_page(store: Flights) -> float:
    """The page straddles two segments. Another tenant's is read first, to load the catalogs."""
    with store.database.connect(store.user) as conn:
        for tenant in ("tenant1", "tenant0"):
            [([explained],)] = conn.execute(f"""EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON)
                SELECT * FROM eventloom.read_log({PAGE // 2}, {PAGE},
                                                 tenant => eventloom.set_tenant('{tenant}'))""")
    plan = explained["Plan"]
    if plan["Actual Rows"] != PAGE:
        raise HarnessError(f"a page had {plan['Actual Rows']} events")
    return float(plan["Shared Hit Blocks"] + plan["Shared Read Blocks"])


def run(bench: Bench) -> Iterator[Figure]:
    for tenants, title in ((1, "one tenant"), (TENANTS, f"{TENANTS} tenants interleaved")):
        each = bench.scaled(60_000 // tenants, minimum=2 * PAGE)
        live = flown(bench, each * tenants, tenants=tenants)
        stores = {"archived": live.clone(), "live": live}
        stores["archived"].archive()
        runs = bench.interleave({name: partial(read_pages, bench, store, each)
                                 for name, store in stores.items()})
        yield Figure(f"Pages of {PAGE:,}, {title}", "pages/s", rates(runs),
                     [at_least(0.7, "live")], note=CREDIT)
        if tenants > 1:
            yield Figure(f"Buffers of a page, {title}", "buffers",
                         {name: [buffers_of_a_page(store)] for name, store in stores.items()},
                         [at_most(1, "live")])
        for store in stores.values():
            store.database.drop()
