"""16 clients read events that an upcaster renames, every one of them."""

from typing import Iterator

from harness import HarnessError

from ..figures import Figure, at_least
from ..pgbench import rates
from ..session import Bench
from ..stores import Store
from ..workloads import EVENT_TYPE, compare_reads

NEW_TYPE = "LineAdded"    # as long as the old name, so that the results have one size
FIRST_TYPE = "SELECT type FROM eventloom.read_log(0, 1, tenant => eventloom.set_tenant('tenant0'))"


def rename(store: Store) -> None:
    store.database.execute("SELECT eventloom.create_upcaster(%s, %s)", [EVENT_TYPE, NEW_TYPE])
    if store.database.value(FIRST_TYPE) != NEW_TYPE:
        raise HarnessError("the upcaster does not apply")


def run(bench: Bench) -> Iterator[Figure]:
    for title, unit, runs in compare_reads(bench, rename, ("renamed", "as stored")):
        yield Figure(f"{title}, renamed", unit, rates(runs), [at_least(0.9, "as stored")])
