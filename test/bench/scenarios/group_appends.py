"""16 clients append while five consumer groups are registered, each of which has claimed once."""

from typing import Iterator

from harness import HarnessError

from ..figures import Figure, at_least
from ..pgbench import rates
from ..session import Bench
from ..stores import Eventloom, Store
from ..workloads import Appends, append_trial

CLAIM_AND_ACKNOWLEDGE = """
    SELECT eventloom.ack_events(%s, 1, token, tenant => eventloom.set_tenant(tenant))
    FROM (SELECT DISTINCT tenant, token FROM eventloom.claim_events(%s, 1)) claim"""


def register_groups(store: Store) -> None:
    for name in (f"group{number}" for number in range(5)):
        store.database.execute("SELECT eventloom.create_projection(%s, 1, mode => 'group')", [name])
        if not store.database.execute(CLAIM_AND_ACKNOWLEDGE, [name, name], user=store.user):
            raise HarnessError(f"{name} claimed nothing")


def run(bench: Bench) -> Iterator[Figure]:
    for title, load in (("one tenant", Appends()), ("100 tenants", Appends(tenants=100))):
        runs = bench.interleave({"5 groups": append_trial(bench, Eventloom, load, register_groups),
                                 "no group": append_trial(bench, Eventloom, load)})
        yield Figure(f"Appends beside groups, {title}", "appends/s", rates(runs),
                     [at_least(0.95, "no group")])
