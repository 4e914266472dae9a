"""16 clients append events whose type has a rule of three clauses."""

from typing import Iterator

from harness import raises_sqlstate

from ..figures import Figure, at_least
from ..pgbench import rates
from ..session import Bench
from ..stores import Eventloom, Store
from ..workloads import EVENT_TYPE, Appends, append_trial

RULE = 'exists($.sku) && $.quantity > 0 && $.currency.type() == "string"'


def define_rule(store: Store) -> None:
    store.database.execute("SELECT eventloom.define_event_type(%s, %s)", [EVENT_TYPE, RULE])
    with raises_sqlstate("LM010"):
        store.database.execute("""
            SELECT eventloom.append(eventloom.set_tenant('tenant0'), 'refused', 0, NULL,
                                    jsonb_build_object('type', %s::text))""", [EVENT_TYPE])


def run(bench: Bench) -> Iterator[Figure]:
    for title, load in (("one tenant", Appends()), ("100 tenants", Appends(tenants=100))):
        runs = bench.interleave({"a rule": append_trial(bench, Eventloom, load, define_rule),
                                 "no rule": append_trial(bench, Eventloom, load)})
        yield Figure(f"Appends with a rule, {title}", "appends/s", rates(runs),
                     [at_least(0.9, "no rule")])
