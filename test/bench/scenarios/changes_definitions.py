"""16 clients append and read beside 200 rules and 200 upcasters, all of other types.

Half of the upcasters have a function.
"""

from typing import Iterator

from ..figures import Figure, at_least
from ..pgbench import rates
from ..session import Bench
from ..stores import Eventloom, Store
from ..workloads import Appends, append_trial, compare_reads

MANY, NONE = "200 definitions", "none"


def define_others(store: Store) -> None:
    store.database.execute("""CREATE FUNCTION reshape(data jsonb) RETURNS jsonb
                              LANGUAGE sql IMMUTABLE RETURN data - 'a'""")
    store.database.execute("""
        SELECT eventloom.define_event_type('New' || n, '$.quantity > 0'),
               eventloom.create_upcaster('Old' || n, 'New' || n,
                                         CASE WHEN n <= 100 THEN 'reshape' END)
        FROM generate_series(1, 200) n""")


def run(bench: Bench) -> Iterator[Figure]:
    targets = [at_least(0.95, NONE)]
    runs = bench.interleave({MANY: append_trial(bench, Eventloom, Appends(), define_others),
                             NONE: append_trial(bench, Eventloom, Appends())})
    yield Figure("Appends beside definitions", "appends/s", rates(runs), targets)
    for title, unit, runs in compare_reads(bench, define_others, (MANY, NONE)):
        yield Figure(f"{title}, beside definitions", unit, rates(runs), targets)
