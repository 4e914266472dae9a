"""16 clients append to one tenant under a condition on one tag, or at an exact version.

Every stored event has its stream's tag. Each conditional append claims a new tag against the whole
log, as a registration with a unique address does, and so must search the tag index and add to it.
"""

from functools import partial
from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import Run, rates
from ..session import Bench
from ..stores import STREAM, TENANT, Eventloom
from ..workloads import STREAM_LENGTH, Appends, history_view


class Conditional(Eventloom):
    def append(self, batch: int, tenant: str = TENANT, stream: str = STREAM) -> str:
        tags = "ARRAY['key-' || hashint8extended(:id::bigint, 0)]"
        return f"""SELECT stream_version FROM eventloom.append_if({stream},
                       jsonb_build_object('query', jsonb_build_object('tags', {tags})),
                       lpad(:id::text, 32, '0'),
                       jsonb_build_object('type', :type::text, 'data', :data::jsonb,
                                          'tags', {tags}),
                       eventloom.set_tenant({tenant}))"""


def tagged(bench: Bench, kind: type[Eventloom], events: int) -> Eventloom:
    store = kind(bench.server)
    store.create_tenants(["tenant0"])
    store.database.execute(f"""{history_view(events)};
        CREATE VIEW tagged AS
        SELECT *, ARRAY['key-' || hashint8extended(position / {STREAM_LENGTH}, 1)] AS tags
        FROM history;
        SELECT eventloom.import_events('tenant0', 'tagged')""")
    store.database.execute("VACUUM ANALYZE")
    return store


def trial(bench: Bench, template: Eventloom) -> Run:
    store = template.clone()
    result = Appends().run(store, seconds=bench.seconds)
    store.database.drop()
    return result


def run(bench: Bench) -> Iterator[Figure]:
    small = bench.scaled(100_000, minimum=1000)
    stores = {"append_if": tagged(bench, Conditional, small),
              "append": tagged(bench, Eventloom, small),
              "large": tagged(bench, Conditional, 10 * small)}
    measured = rates(bench.interleave({name: partial(trial, bench, store)
                                       for name, store in stores.items()}))
    for store in stores.values():
        store.database.drop()
    yield Figure("A condition on one tag", "appends/s",
                 {name: measured[name] for name in ("append_if", "append")},
                 [at_least(0.6, "append")])
    yield Figure("A condition as the log grows", "appends/s",
                 {f"{10 * small:,} events": measured["large"],
                  f"{small:,} events": measured["append_if"]},
                 [at_least(0.8, f"{small:,} events")])
