"""One client runs queries with and without a tag that tells little or nothing.

Every event has the tag "all", every tenth has "tenth", and one in 10,000 has the type Rare. The
absent tags are weighed on a query that returns the whole log.
"""

import json
import time
from functools import partial
from typing import Any, Iterator

from ..figures import Figure, at_most
from ..session import Bench
from ..stores import Eventloom

RARE = {"types": ["Rare"]}
COMMON = {"tags": ["all"]}
COMPARISONS: dict[str, tuple[Any, Any]] = {
    "A rare type with a tag on every event": ({**RARE, **COMMON}, RARE),
    "A rare type with a tag on every tenth event": ({**RARE, "tags": ["tenth"]}, RARE),
    "A rare tag with a tag on every event": ({"tags": ["all", "rare"]}, {"tags": ["rare"]}),
    "A tag on every event, with 999 absent ones": (
        [COMMON, *({"tags": [f"absent-{n}"]} for n in range(999))], COMMON),
}


def filled(bench: Bench, events: int) -> Eventloom:
    store = Eventloom(bench.server)
    store.create_tenants(["tenant0"])
    store.database.execute(f"""
        SELECT count(*) FROM generate_series(0, {events // 100 - 1}) batch,
        eventloom.append(eventloom.set_tenant('tenant0'), 'order-' || batch, 0, NULL, (
            SELECT jsonb_agg(jsonb_build_object(
                'type', CASE WHEN n % 10000 = 0 THEN 'Rare' ELSE 'Usual' END,
                'data', jsonb_build_object('n', n),
                'tags', array_remove(ARRAY['all', CASE WHEN n % 10 = 0 THEN 'tenth' END,
                                           CASE WHEN n % 1000 = 0 THEN 'rare' END], NULL)))
            FROM generate_series(batch * 100, batch * 100 + 99) n))""")
    store.database.execute("VACUUM ANALYZE")
    return store


def milliseconds(bench: Bench, store: Eventloom, query: Any) -> float:
    text = json.dumps(query)
    with store.database.connect(store.user, options="-c eventloom.tenant=tenant0") as conn:
        start = time.monotonic()
        runs = 0
        while (elapsed := time.monotonic() - start) < bench.seconds:
            conn.execute("SELECT count(*) FROM eventloom.read_query(%s)", [text])
            runs += 1
    return 1000 * elapsed / runs


def run(bench: Bench) -> Iterator[Figure]:
    store = filled(bench, bench.scaled(500_000, minimum=10_000))
    for name, (query, plain) in COMPARISONS.items():
        yield Figure(name, "ms", bench.interleave({
            "with": partial(milliseconds, bench, store, query),
            "without": partial(milliseconds, bench, store, plain)}), [at_most(2, "without")])
    store.database.drop()
