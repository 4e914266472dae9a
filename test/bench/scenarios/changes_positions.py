"""The buffers that offset_at and a backward read of one event use, at two sizes of the log.

Each figure is the mean over nine places spread through the log. Every event has one of ten tags.
"""

from statistics import mean
from typing import Iterator

from harness import HarnessError

from ..figures import Figure, at_most
from ..session import Bench
from ..stores import Eventloom

LARGE, SMALL = "ten times the events", "the smaller log"

# Each must give the offset of the event that its arguments come from.
CALLS = {
    "offset_at": "SELECT eventloom.offset_at(%(recorded_at)s)",
    "The log's last event up to an offset": """
        SELECT tenant_offset
        FROM eventloom.read_log(max_count => 1, up_to => %(offset)s, backward => true)""",
    "A tag's last event up to an offset": """
        SELECT tenant_offset FROM eventloom.read_query(
            '[{"tags": ["kind:0"]}]', max_count => 1, up_to => %(offset)s + 9, backward => true)""",
}


def filled(bench: Bench, appends: int) -> Eventloom:
    """Appends of 100 events, of which the last has the tag kind:0."""
    store = Eventloom(bench.server)
    store.create_tenants(["tenant0"])
    store.database.execute("""
        SELECT count(*) FROM generate_series(1, %s) batch,
        eventloom.append(eventloom.set_tenant('tenant0'), 'order-' || batch, 0, NULL, (
            SELECT jsonb_agg(jsonb_build_object('type', 'Noted', 'tags', ARRAY['kind:' || n %% 10]))
            FROM generate_series(1, 100) n))""", [appends])
    store.database.execute("VACUUM ANALYZE")
    return store


def buffers(store: Eventloom, appends: int, call: str) -> float:
    counts = []
    with store.database.connect(store.user, options="-c eventloom.tenant=tenant0") as conn:
        for tenth in range(1, 10):
            offset = appends * tenth // 10 * 100
            [(recorded_at,)] = conn.execute(
                "SELECT recorded_at FROM eventloom.read_log(%s, 1)", [offset - 1]).fetchall()
            arguments = {"offset": offset, "recorded_at": recorded_at}
            # This also fills the caches, whose misses would count.
            if (found := conn.execute(call, arguments).fetchall()) != [(offset,)]:
                raise HarnessError(f"{call} gave {found} for offset {offset}")
            [([explained],)] = conn.execute(
                f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {call}", arguments).fetchall()
            plan = explained["Plan"]
            counts.append(plan["Shared Hit Blocks"] + plan["Shared Read Blocks"])
    return float(mean(counts))


def run(bench: Bench) -> Iterator[Figure]:
    small = bench.scaled(500, minimum=10)
    sizes = {LARGE: 10 * small, SMALL: small}
    stores = {name: filled(bench, appends) for name, appends in sizes.items()}
    for title, call in CALLS.items():
        yield Figure(title, "buffers",
                     {name: [buffers(stores[name], sizes[name], call)] for name in sizes},
                     [at_most(2, SMALL)], note=f"The smaller log has {100 * small:,} events.")
    for store in stores.values():
        store.database.drop()
