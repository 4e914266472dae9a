"""16 clients of one tenant each run BEGIN, an INSERT of their own, an append and COMMIT.

They pause for 0.5 ms after each statement, as across a network. In the last figure, one more
client pauses for a second between each of its appends and its COMMIT.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Callable, Iterator

from ..figures import Figure, at_least
from ..pgbench import Run, rates
from ..session import Bench
from ..stores import ALL_STORES, EMMETT, FLOOR, Eventloom, OnCommit, Store
from ..workloads import Appends, append_trial, fresh

STATEMENTS = ["BEGIN", "INSERT INTO public.order_lines VALUES (:id, :stream, 2)", "{append}",
              "COMMIT"]
LOAD = Appends(transaction="".join(f"{each};\n\\sleep 500 us\n" for each in STATEMENTS))

ALWAYS, AUTO = "append_on_commit, always", "append_on_commit, auto"
SLOW_APPEND = """SELECT eventloom.append_on_commit('slow', 'any', NULL, '{"type": "Slow"}',
                                                   eventloom.set_tenant('tenant0'))"""


class BesideSlowClient(OnCommit):
    def count(self) -> int:
        return int(self.database.value(f"SELECT count(*) FROM {self.table} WHERE stream <> 'slow'"))


def prepare(store: Store, group_commit: str = "auto") -> None:
    store.configure("eventloom.group_commit", group_commit)
    store.database.execute(f"""
        CREATE TABLE public.order_lines (id bigint PRIMARY KEY, order_id bigint, quantity int);
        GRANT INSERT ON public.order_lines TO {store.user}""")


def beside_slow_client(bench: Bench) -> Run:
    store = fresh(bench, BesideSlowClient)
    prepare(store)
    done = threading.Event()

    def dawdle() -> None:
        with store.database.connect(store.user) as conn:
            while not done.is_set():
                with conn.transaction():
                    conn.execute(SLOW_APPEND)
                    done.wait(1)

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(dawdle)
        try:
            measured = LOAD.run(store, seconds=bench.seconds)
        finally:
            done.set()
        slow.result()
    store.database.drop()
    return measured


def run(bench: Bench) -> Iterator[Figure]:
    def trial(kind: type[Store], group_commit: str = "auto") -> Callable[[], Run]:
        return append_trial(bench, kind, LOAD, partial(prepare, group_commit=group_commit))

    trials = {ALWAYS: trial(OnCommit, "always"), AUTO: trial(OnCommit),
              "append, auto": trial(Eventloom),
              **{kind.name: trial(kind) for kind in ALL_STORES if kind is not Eventloom}}
    targets = [at_least(0.9, FLOOR), at_least(1, EMMETT)]
    local = rates(bench.interleave(trials))
    yield Figure("In a transaction", "transactions/s", local, targets)
    yield Figure("In a transaction, with the default setting", "transactions/s",
                 {name: local[name] for name in (AUTO, FLOOR)}, [at_least(0.6, FLOOR)])
    with bench.slow_flushes(0.001):
        slow = rates(bench.interleave(trials))
    yield Figure("In a transaction, 1 ms added to each flush", "transactions/s", slow, targets)

    runs = bench.interleave({"beside it": lambda: beside_slow_client(bench),
                             "without it": trial(OnCommit)})
    yield Figure("A client that pauses before its COMMIT", "transactions/s", rates(runs),
                 [at_least(0.9, "without it")])
