"""16 clients of one tenant each run BEGIN, an INSERT of their own, an append and COMMIT."""

from functools import partial
from typing import Iterator

from ..figures import Figure
from ..pgbench import rates
from ..session import Bench
from ..stores import ALL_STORES, Eventloom, Store
from ..workloads import Appends, append_trial

LOAD = Appends(transaction="""BEGIN;
                              INSERT INTO public.order_lines VALUES (:id, :stream, 2);
                              {append};
                              COMMIT;""")


def prepare(store: Store, group_commit: str = "auto") -> None:
    store.configure("eventloom.group_commit", group_commit)
    store.database.execute(f"""
        CREATE TABLE public.order_lines (id bigint PRIMARY KEY, order_id bigint, quantity int);
        GRANT INSERT ON public.order_lines TO {store.user}""")


def run(bench: Bench) -> Iterator[Figure]:
    trials = {kind.name: append_trial(bench, kind, LOAD, prepare) for kind in ALL_STORES}
    trials["group_commit = always"] = append_trial(
        bench, Eventloom, LOAD, partial(prepare, group_commit="always"))
    yield Figure("With an application row in the transaction", "transactions/s",
                 rates(bench.interleave(trials)))
